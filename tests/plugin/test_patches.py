"""The table of patches names tests that exist, and a wrapper reaches each kind of owner."""

from pathlib import Path
from types import SimpleNamespace

from fairseq_wumbr.plugin.patches import AT_IMPORT, Patch, in_an_ivon_run, install

TESTS = Path(__file__).parents[1]


def test_each_patch_names_a_test_that_exists():
    for patch in [*AT_IMPORT, *in_an_ivon_run(SimpleNamespace(task=None))]:
        file, _, name = patch.test.partition("::")
        assert f"def {name or 'test_'}" in (TESTS / file).read_text(), patch.test


def test_one_object_is_wrapped_alone_and_only_once():
    class Task:
        def step(self, number):
            return number + 1

    task = Task()
    double = Patch(task, "step", wrapper=lambda step, number: 2 * step(number), why="", test="")
    install([double, double])
    assert (task.step(1), Task().step(1)) == (4, 2)
