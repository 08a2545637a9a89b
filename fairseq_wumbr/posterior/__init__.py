"""The IVON optimizer, the Gaussian that it learns, and the members drawn from it."""
