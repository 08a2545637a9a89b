"""The demo without a network, the examples that build on it, and the download of Multi30k."""

import gzip
import re
import sys

import pytest
from harness import ROOT, run

FETCH = ROOT / "examples" / "stages" / "fetch_multi30k.py"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder that the demo ran in, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    command = sys.executable, ROOT / "examples/demo/run.py", "--offline"
    done = run(*command, "--updates", 20, "--sentences", 3, env={"MULTI30K": ""}, cwd=folder)
    return folder, done.stdout


def test_offline_the_demo_says_so_and_prints_its_table(demo):
    _, printed = demo
    assert "GENERATED corpus" in printed and "predicted chrF" in printed
    rows = re.findall(r"^(\w+ \w+).*?(?: +\d+\.\d){3}$", printed, re.MULTILINE)
    assert rows == ["beam search", "the paper", "the tuned"]
    assert re.search(r"^  output .*\[\[.+\]\]", printed, re.MULTILINE)


def test_the_python_examples_in_the_docs_run(demo, monkeypatch, capsys):
    monkeypatch.chdir(demo[0])
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    examples = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert len(examples) >= 4
    for example in examples:
        exec(example, {})
    assert "A dog runs on the beach." in capsys.readouterr().out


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
