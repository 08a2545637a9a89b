import os
import subprocess
import sys

import pytest

from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError

WRITE = """
import sys
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input

refuse_replacing_input(sys.argv[1], "--output", ["-"])
with atomic_path(sys.argv[1]) as temporary:
    temporary.write_text("new")
"""


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_text("old")
    return tmp_path / "old"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode(old, mode):
    old.chmod(mode)
    with atomic_path(old) as temporary:
        temporary.write_text("new")
        assert temporary.stat().st_mode & 0o077 == 0
    assert (old.read_text(), old.stat().st_mode & 0o777) == ("new", mode)


def test_a_new_file_gets_the_usual_mode(old):
    with atomic_path(old.with_name("new")):
        pass
    assert old.with_name("new").stat().st_mode == old.stat().st_mode


@pytest.mark.parametrize(
    ("name", "message"), [("-", "standard output"), ("", "is empty"), ("new/", "a folder")]
)
def test_a_name_that_is_no_file_is_refused(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WumbrError, match=message), atomic_path(name):
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("/dev/stdout >> old", "redirected to"),
        ("old >> old", "redirected to"),
        ("/dev/fd/3 3>> old", "redirected to"),
        ("old < old", "--output old would replace an input (standard input)"),
    ],
)
def test_a_file_that_the_shell_opened_is_not_replaced(old, words, message):
    command = ["sh", "-c", f'"$0" -c "$1" {words}', sys.executable, WRITE]
    result = subprocess.run(command, cwd=old.parent, capture_output=True, text=True)
    assert message in result.stderr.splitlines()[-1]
    assert old.read_text() == "old"


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_known_under_another_name(old, link):
    other = old.with_name("other")
    link(old, other)
    for output, source in (old, other), (other, old):
        with pytest.raises(WumbrError, match="would replace an input"):
            refuse_replacing_input(output, "--output", [None, "absent", source])
    refuse_replacing_input(old, "--output", [None, "absent", __file__])


def test_two_writers_with_one_process_id_keep_their_own_files(old):
    with atomic_path(old) as first:
        first.write_text("first")
        with atomic_path(old) as second:
            second.write_text("second")
    assert old.read_text() == "first"
