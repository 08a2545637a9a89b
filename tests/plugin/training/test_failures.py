"""A run that cannot go on ends in one line, and leaves its last checkpoint whole."""

import os
import shutil
import signal

import pytest
from training_rig import IVON, train

from fairseq_wumbr.plugin.training.saving import save_whole


def test_a_loss_that_is_not_a_number(corpus, tmp_path):
    message = rf"^error: training diverged in update \d .*--lr.* in {tmp_path}/crash\.pt$"
    with pytest.raises(SystemExit, match=message):
        train(corpus, tmp_path, "--optimizer ivon --lr 1e30 --clip-radius inf --max-update 9")
    assert os.listdir(tmp_path) == ["crash.pt"]


def test_a_model_that_is_too_large_for_the_memory(corpus, tmp_path):
    with pytest.raises(SystemExit, match=r"^error: out of memory; lower --max-tokens"):
        train(corpus, tmp_path, f"{IVON} --encoder-ffn-embed-dim {10**16}")


def test_a_save_dir_that_cannot_be_written(corpus, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    with pytest.raises(SystemExit, match=r"^error: cannot write to --save-dir \S*/file/run: Not a"):
        train(corpus, tmp_path / "file/run", IVON)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("name", ["checkpoint_best.pt", "checkpoint_last.pt"])  # written, copied
def test_a_full_disk(corpus, ivon_checkpoint, tmp_path, name):
    last = shutil.copy(ivon_checkpoint, tmp_path)
    (tmp_path / f"{name}.tmp").symlink_to("/dev/full")
    flags = f"{IVON} --max-update 21 --reset-meters"
    with pytest.raises(SystemExit, match=rf"^error: cannot write \S*/{name}: No space left"):
        train(corpus, tmp_path, flags)
    assert not [each for each in os.listdir(tmp_path) if each.endswith(".tmp")]
    assert (tmp_path / last).read_bytes() == ivon_checkpoint.read_bytes()


class SignalsWhenSaved:
    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        signal.raise_signal(self.number)
        return list, ()


@pytest.mark.parametrize(
    ("number", "handler", "status"),
    [
        (signal.SIGHUP, signal.SIG_DFL, -signal.SIGHUP),
        (signal.SIGTERM, signal.SIG_DFL, -signal.SIGTERM),
        (signal.SIGHUP, signal.SIG_IGN, 0),  # under nohup
    ],
)
def test_a_signal_during_a_save_leaves_no_temporary_file(tmp_path, number, handler, status):
    path = tmp_path / "checkpoint_last.pt"
    path.write_text("old")
    child = os.fork()  # a new interpreter would take seconds to import fairseq
    if child == 0:
        try:
            signal.signal(number, handler)
            save_whole(SignalsWhenSaved(number), str(path))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
    assert os.listdir(tmp_path) == [path.name]
    assert (path.read_bytes() == b"old") == (status != 0)
