import gzip
import json

import pytest
from harness import run


def line(number, signature="seed:1", total=12):
    fields = {"total": total, "hypotheses": [{"text": f"é {number}"}], "unknown": [number]}
    return json.dumps({"id": number, **fields, "signature": signature}) + "\n"


@pytest.fixture
def merge(tmp_path):
    shards = {
        "even": map(line, range(0, 12, 2)),
        "odd": map(line, range(11, 0, -2)),
        "front": map(line, range(6)),
        "reseeded": (line(number, "seed:2") for number in range(1, 12, 2)),
        "unsized": [line(0, total=None)],
        "empty": [],
    }
    for name, lines in shards.items():
        (tmp_path / name).write_text("".join(lines))
    return lambda *args: run("wumbr", "merge", *args, cwd=tmp_path, check=False)


def test_shards_join_in_numeric_order_and_unchanged(merge, tmp_path):
    expected = "".join(map(line, range(12)))
    assert merge("odd", "empty", "even").stdout == expected
    merge("even", "odd", "--output", "all.gz")
    assert gzip.decompress((tmp_path / "all.gz").read_bytes()).decode() == expected


def test_without_a_total_the_end_cannot_be_checked(merge):
    assert 'no record has a "total"' in merge("unsized").stderr


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ("even", "even, line 2: id 2 is here, but id 1 is missing"),
        ("front", "front, line 6: the input ends here, but id 6 is missing from a total of 12"),
        ("odd even odd", "odd, line 1: id 11 appears a second time"),
        ("even reseeded", "reseeded, line 1: seed is 2, but 1 in even, line 1"),
        ("empty", "no records in empty"),
    ],
)
def test_mistakes(merge, tmp_path, shards, message):
    result = merge(*shards.split(), "--output", "all")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: {message}") and result.stderr.count("\n") == 1
    assert not list(tmp_path.glob("*all*"))
