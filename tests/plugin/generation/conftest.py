import functools
import itertools

import pytest
from decoding_rig import generate as generate_in_process
from task_rig import train_recipe, write_data
from training_rig import (  # noqa: F401
    IVON,
    MODEL,
    adam_checkpoint,
    corpus,
    ivon_checkpoint,
    logs,
    train,
)


@pytest.fixture(scope="session")
def second_checkpoint(corpus, tmp_path_factory):  # noqa: F811
    """IVON with another seed and one more decoder layer."""
    model = MODEL.replace("--decoder-layers 1", "--decoder-layers 2")
    flags = f"{IVON} --beta2 0.98 --max-update 20 --seed 2"
    return train(corpus, tmp_path_factory.mktemp("second"), flags, model)


@pytest.fixture(scope="session")
def task_data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="session")
def trained(task_data, tmp_path_factory):
    """From the name of a recipe in `task_rig` to its IVON checkpoint."""
    return functools.cache(lambda name: train_recipe(name, task_data, tmp_path_factory.mktemp("t")))


@pytest.fixture
def generate(corpus, ivon_checkpoint, tmp_path):  # noqa: F811
    """`fairseq-generate` on the test set, by default with the IVON checkpoint."""
    numbers = itertools.count()

    def run(flags, paths=ivon_checkpoint):
        return generate_in_process(corpus, paths, flags, tmp_path / f"pool{next(numbers)}.jsonl")

    return run
