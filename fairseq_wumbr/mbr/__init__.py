"""Pools, estimators, confidence and abstention: matrices in, choices out."""
