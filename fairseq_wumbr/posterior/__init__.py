"""The IVON optimizer, the Gaussian that it learns, and the members drawn from it.

Start with `ivon.py`, which has the update's equations, and `gaussian.py`, which draws weights from
the result. `defaults.py` chooses the hyperparameters. Nothing here depends on fairseq.
"""
