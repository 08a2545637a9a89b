"""The demo without a network, and the download of Multi30k from a local mirror."""

import gzip
import re
import sys

from harness import ROOT, run

FETCH = ROOT / "examples" / "stages" / "fetch_multi30k.py"


def test_offline_the_demo_says_so_and_prints_its_table(tmp_path):
    flags = "--offline", "--updates", 20, "--sentences", 3, "--out", tmp_path
    printed = run(
        sys.executable, ROOT / "examples/demo/run.py", *flags, env={"MULTI30K": ""}
    ).stdout
    assert "GENERATED corpus" in printed and "confidence" in printed
    rows = re.findall(r"^(\w+).*?(?: +\d+\.\d){3}$", printed, re.MULTILINE)
    assert rows == ["one", "beam", "plain", "seq", "tok"]


def test_multi30k_is_kept_only_with_the_right_checksum(data_dir, tmp_path):
    mirror = tmp_path / "mirror"
    mirror.mkdir()
    for path in (data_dir / "multi30k").iterdir():
        (mirror / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    run(sys.executable, FETCH, tmp_path / "good", "--mirror", mirror.as_uri())
    assert (tmp_path / "good/val.en").read_bytes() == (data_dir / "multi30k/val.en").read_bytes()

    (mirror / "train.de.gz").write_bytes(gzip.compress(b"Hallo\n"))
    done = run(sys.executable, FETCH, tmp_path / "bad", "--mirror", mirror.as_uri(), check=False)
    assert done.returncode == 1 and "train.de.gz has the wrong checksum" in done.stderr
    assert not list((tmp_path / "bad").iterdir())
