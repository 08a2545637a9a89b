"""What runs, what is skipped and what is redone, shown with small shell commands."""

import json
import os
import signal
import subprocess
import sys

import pytest
from pipeline_rig import EXAMPLES, wait_until

# isort: split
from local import make_slots, run_tasks
from tasks import Task, Workspace

from fairseq_wumbr.core.errors import WumbrError


def shell(name, script, **options):
    return Task(name, ["sh", "-c", script], ["out"], **options)


def chain(first="echo one > out"):
    return [
        shell("a", first),
        shell("b/x", "cat in/a/out in/a/out > out", inputs={"a": "a"}),
        shell("b/y", "echo alone > out"),
    ]


@pytest.fixture
def go(tmp_path, capsys):
    """Runs tasks as a new invocation would; returns the names of those that started."""

    def go(tasks, slots=({},), root=tmp_path / "work"):
        workspace = Workspace(root, tasks)
        workspace.point_at_results()
        capsys.readouterr()
        run_tasks(workspace, tasks, slots)
        lines = capsys.readouterr().out.splitlines()
        return [line.split()[1] for line in lines if line.startswith("started")]

    return go


def test_finished_tasks_are_skipped_even_after_a_move(go, tmp_path):
    assert go(chain()) == ["a", "b/x", "b/y"]
    moved = (tmp_path / "work").rename(tmp_path / "else where")
    assert go(chain(), root=moved) == []
    assert (moved / "b/x/out").read_text() == "one\none\n"


def test_a_change_redoes_what_depends_on_it_and_loses_nothing(go, tmp_path):
    go(chain())
    assert go(chain("echo two > out")) == ["a", "b/x"]
    assert (tmp_path / "work/b/x/out").read_text() == "two\ntwo\n"
    assert go(chain()) == []
    assert (tmp_path / "work/b/x/out").read_text() == "one\none\n"


def test_a_change_that_leaves_the_output_alone_goes_no_further(go):
    go(chain())
    assert go(chain("printf 'one\\n' > out")) == ["a"]


@pytest.mark.parametrize("damaged", ["out", "done.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 2)])
def test_a_lost_or_cut_file_is_not_done(go, tmp_path, damaged, damage):
    go(chain())
    damage(tmp_path / "work/b/x" / damaged)
    assert go(chain()) == ["b/x"]


def test_a_finished_folder_that_someone_changed_is_set_aside_whole(go, tmp_path):
    go(chain())
    (tmp_path / "work/b/y/out").write_text("edited by hand\n")
    (tmp_path / "work/b/y/notes").write_text("mine")
    assert go(chain()) == ["b/y"]
    assert (tmp_path / "work/b/y/out").read_text() == "alone\n"
    (aside,) = (tmp_path / "work/b").glob("y.*.old-*")
    assert [(aside / name).read_text() for name in ("out", "notes")] == ["edited by hand\n", "mine"]


@pytest.mark.parametrize(("resumes", "expected"), [(False, "more\n"), (True, "more\nmore\n")])
def test_a_killed_command_runs_again(go, tmp_path, resumes, expected):
    task = shell("a", "echo more >> out; test -e ../spare || kill -9 $$", resumes=resumes)
    with pytest.raises(WumbrError, match="a failed with status -9"):
        go([task])
    (tmp_path / "work/spare").touch()
    assert go([task]) == ["a"]
    assert (tmp_path / "work/a/out").read_text() == expected


def test_only_the_files_that_a_task_keeps_outlast_a_kill(go, tmp_path):
    script = "echo more | tee -a kept >> out; test -e ../spare || kill -9 $$"
    task, folder = shell("a", script, keeps=["kept"]), tmp_path / "work/a"
    with pytest.raises(WumbrError, match="a failed with status -9"):
        go([task])
    (tmp_path / "work/spare").touch()
    go([task])
    assert [(folder / name).read_text() for name in ("kept", "out")] == ["more\nmore\n", "more\n"]
    assert json.loads((folder / "done.json").read_text())["resumed"]


def test_a_failure_shows_its_last_words_and_leaves_no_stale_link(go, tmp_path):
    go(chain())
    with pytest.raises(WumbrError, match=r"see .*log.txt\n  no such flag"):
        go(chain("echo half > out; echo no such flag >&2; exit 2"))
    assert not (tmp_path / "work/b/x").exists()
    with pytest.raises(WumbrError, match="left an output unwritten"):
        go(chain("true"))


def test_a_folder_of_the_user_is_not_replaced(go, tmp_path):
    (tmp_path / "work/a").mkdir(parents=True)
    with pytest.raises(WumbrError, match="is in the way"):
        go(chain())


def test_each_gpu_has_one_task_at_a_time(go, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    # mkdir fails if another task holds the same GPU.
    script = "G=$CUDA_VISIBLE_DEVICES; mkdir ../$G && sleep 0.1 && rmdir ../$G && echo $G > out"
    tasks = [shell(f"t{number}", script) for number in range(5)]
    go(tasks, make_slots(None, None))
    assert {(tmp_path / "work" / task.name / "out").read_text() for task in tasks} == {"3\n", "5\n"}


def test_a_command_that_outlives_its_pipeline_is_waited_for(go, tmp_path):
    script = "echo start >> ../events; sleep 0.5; echo end >> ../events; touch out"
    task = shell("a", script)
    code = (
        "from pathlib import Path; from local import run_tasks; from tasks import Task, Workspace;"
        f"t = [{task!r}]; run_tasks(Workspace(Path({str(tmp_path / 'work')!r}), t), t, [{{}}])"
    )
    first = subprocess.Popen([sys.executable, "-c", code], cwd=EXAMPLES / "stages")
    wait_until((tmp_path / "work/events").exists, 30)
    first.send_signal(signal.SIGKILL)
    first.wait()
    go([task])
    assert (tmp_path / "work/events").read_text().split() == ["start", "end", "start", "end"]
