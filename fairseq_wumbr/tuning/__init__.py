"""Fits a rule on a dev set: its weights, what they gain on held-out folds, its confidence."""
