"""Minimum Bayes risk (MBR) decoding: choosing one translation from a pool of hypotheses.

Start with `expected_utility.py`. It has the method from top to bottom, with the paper's Eq. 12 for
the expected utility and Eq. 13 to 16 for confidence. `reranker.py` runs it for every command and
for the Python API, and `settings.py` declares its options.

The other files add to plain MBR: scorers (`objective.py`), approximations, features and the rules
that weigh them, word confidence, and reading a decision back from a pool file.
"""
