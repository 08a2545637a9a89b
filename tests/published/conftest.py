import functools

import pytest
from command_rig import wumbr
from published_rig import FAMILIES, publish

# Short outputs keep the tests quick. These are in transformers' terms.
SHORT = {"max_length": 14}


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """From a family's name to the folder of its tiny model, as transformers saves it."""

    @functools.cache
    def folder(family):
        changes = SHORT | ({"min_length": 6} if "min_length" in FAMILIES[family].config else {})
        return publish(family, tmp_path_factory.mktemp(family), **changes)

    return folder


@pytest.fixture(scope="session")
def imported(published, tmp_path_factory):
    """From a family's name to the folder that `wumbr import` makes of it."""

    @functools.cache
    def folder(family):
        output = tmp_path_factory.mktemp(f"imported-{family}")
        assert not wumbr("import", published(family), "--output", output).error
        return output

    return folder
