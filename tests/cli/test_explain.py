"""`wumbr explain`, on the terminal and as a page."""

import html
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pytest
from rule_rig import write, write_rule
from rule_rig import wumbr as wumbr

MARKUP = "</textarea><script>alert(1)</script> &amp; \x1b[2J"


@pytest.fixture
def systems(wumbr):
    write("ours.txt", ["the cat sat", "one red bird", MARKUP])
    write("theirs.txt", ["the cat sat", "a blue fish", MARKUP])
    write("other.txt", ["a cat sat", "one blue fish", MARKUP])
    return "ours.txt theirs.txt other.txt --utility chrf"


def test_a_file_has_each_members_wins_and_the_least_confident_first(wumbr, systems):
    lines = wumbr(f"explain {systems}")
    assert [line.split() for line in lines[1:4]] == [
        ["ours.txt", "2", "67%", "0"],
        ["theirs.txt", "2", "67%", "0"],
        ["other.txt", "2", "67%", "1"],
    ]
    assert [line.split(":")[0] for line in lines if line[:3] == "id "] == ["id 1", "id 0", "id 2"]
    assert "\x1b" not in "".join(lines)


def test_a_sentence_shows_its_doubts_and_who_proposed_it(wumbr, systems):
    lines = wumbr(f"explain {systems} --id 0")
    assert lines[1:3] == ["  output  [the] cat sat", "  doubts  the 0.67 → a"]
    assert "1  the cat sat  (ours.txt, theirs.txt)" in lines
    assert wumbr(f"explain {systems} --id 0 --color always")[1].endswith(
        "\x1b[33mthe\x1b[0m cat sat"
    )
    with pytest.raises(SystemExit, match="--id 3 is not in the input, whose ids are 0 to 2"):
        wumbr(f"explain {systems} --id 3")


def test_contributions_are_weights_times_distances_from_the_mean(wumbr):
    write("list", ["a", "b b b", "c c"])
    write_rule("rule", {"length": 2, "rank": -0.5}, predictor={"length": 10})
    lines = wumbr("explain list -n 3 --rule rule --id 0")
    assert lines[0] == "id 0: predicted chrF 40.0"
    table = lines.index("   total  length   rank  copies")
    rows = [[float(cell) for cell in line.split()] for line in lines[table + 1 : table + 4]]
    assert rows == [[1, 2, 2, 0, 1], [2, -0.5, 0, -0.5, 1], [3, -1.5, -2, 0.5, 1]]


def test_the_page_needs_no_other_file_and_keeps_text_as_text(wumbr, systems):
    wumbr(f"explain {systems} --html page.html --source ours.txt")
    page = Path("page.html").read_text(encoding="utf-8")
    boxes = re.findall(r'<textarea data-id="(\d)"[^>]*>(.*?)</textarea>', page)
    outputs = wumbr(f"rerank {systems}")
    assert [(int(i), html.unescape(text)) for i, text in boxes] == [
        (i, outputs[i]) for i in (1, 0, 2)
    ]
    assert page.count("<script>") == 1
    assert not re.search(r"""(src|href)=["']|url\(""", page)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", f"the cat sat\ntwo lines\n{MARKUP}\n"), ("--worst 1", "1\ttwo lines\n")],
)
def test_a_browser_saves_the_edited_lines_in_source_order(
    wumbr, systems, tmp_path, flags, expected
):
    wumbr(f"explain {systems} --html page.html {flags}")
    edit = """<script>
        Blob = class { constructor(parts) { document.title = encodeURIComponent(parts[0]); } };
        document.querySelector("textarea").value = "two\\nlines";
        document.querySelector("button").click();
    </script>"""
    page = tmp_path / "page.html"
    page.write_text(page.read_text(encoding="utf-8") + edit, encoding="utf-8")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    flags += " --disable-component-update --disable-sync --disable-quic --no-first-run"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    saved = unquote(re.search("<title>(.*)</title>", dom)[1])
    assert saved == expected
