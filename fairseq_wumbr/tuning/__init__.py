"""Fits a decision rule and its predicted score on a dev set. Start at `fitting.py`."""
