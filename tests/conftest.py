import os
from pathlib import Path

import pytest
from hypothesis import settings

# The models here are tiny, and the suite runs one worker for each core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public corpora and system outputs, which cannot be shipped with the code."""
    folder = os.environ.get("WUMBR_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real data: set WUMBR_DATA (see docs/architecture.md)")
    return Path(folder).resolve()
