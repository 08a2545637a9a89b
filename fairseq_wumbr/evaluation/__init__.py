"""Corpus scores, significance and quality against coverage."""
