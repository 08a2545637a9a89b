"""Whatever a file holds, it is read or refused in words; and what was written is read back."""

import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.nbest import format_entry, parse_nbest
from fairseq_wumbr.formats.read_options import ReadOptions
from fairseq_wumbr.formats.reader import Input
from fairseq_wumbr.formats.rows import source_order

CELLS = [
    "",
    "a b",
    "0",
    "1",
    "-1.5",
    "2e-3",
    "u_1",
    "u-2",
    "(x1)",
    "id",
    "text",
    "0-0 1-1",
    "F0= -1",
]
CELLS += ['"', '"a"', "[", "]", "{", "}", '"a":', "<p>", "H-0", "P-0", "\r", "²", "nan", "1."]
CELL = st.sampled_from(CELLS)
TABLES = st.builds(
    lambda separator, rows: "\n".join(map(separator.join, rows)),
    st.sampled_from(["\t", " ||| ", ",", ";", "|", " "]),
    st.lists(st.lists(CELL, min_size=1, max_size=4), max_size=4),
)
KEY = st.sampled_from(["id", "text", "score", "hypotheses", "source", "a.b", "", "0"])
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | CELL,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEY, inner, max_size=3),
    max_leaves=8,
)
DOCUMENTS = st.builds(
    lambda values, indent: "\n".join(json.dumps(value, indent=indent) for value in values),
    st.lists(VALUE, max_size=3),
    st.sampled_from([None, 1]),
)
TEXT = st.text(st.sampled_from('ab ,;"|&#x7CD\t\r猫'), max_size=12)
LISTS = st.lists(st.lists(TEXT, min_size=1, max_size=3), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts") / "input"

    def read(content, **options):
        path.write_bytes(content.encode())
        records = Input.open(path, ReadOptions(**options)).records()
        return [[each.text for each in record.pool.hypotheses] for record in records]

    return read


@settings(max_examples=300)
@given(content=TABLES | DOCUMENTS, field=st.sampled_from([None, "2", "2:", "text", "."]))
def test_any_file_is_read_or_refused_in_words(read, content, field):
    with suppress(WumbrError):
        assert read(content, text_field=field)


@settings(max_examples=40)
@given(lists=LISTS, separator=st.sampled_from(",;"))
def test_csv_round_trip(read, lists, separator):
    content = io.StringIO()
    rows = [(f"s{number}", text) for number, texts in enumerate(lists) for text in texts]
    csv.writer(content, delimiter=separator).writerows([("id", "mt"), *rows])
    assert read(content.getvalue(), text_field="mt", id_field="id", separator=separator) == lists


@settings(max_examples=40)
@given(lists=LISTS, indent=st.sampled_from([None, 0, 2]), as_array=st.booleans())
def test_json_round_trip(read, lists, indent, as_array):
    records = [{"n": i + 1, "c": [{"t": text} for text in texts]} for i, texts in enumerate(lists)]
    values = [records[::-1]] if as_array else records[::-1]
    content = "\n".join(json.dumps(value, indent=indent) for value in values)
    assert read(content, text_field="c[].t", id_field="n") == lists


@given(st.lists(st.sampled_from(["|", "|||", " ", "\r", "&", "#x7C;", "#x26;", "1"])).map("".join))
def test_nbest_round_trip(text):
    line = format_entry(0, text, 1, 2)
    assert line.count("|||") == 3 and "\r" not in line
    (record,) = parse_nbest([line], "list")
    assert record.pool.hypotheses[0].text == text


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["r-10", "r-9", "r-11"], ["r-9", "r-10", "r-11"]),
        (["10.wav", "20.wav", "5.wav"], ["5.wav", "10.wav", "20.wav"]),
        (["d10-s1", "d9-s10", "d9-s2"], ["d9-s2", "d9-s10", "d10-s1"]),
        (["b1", "a2"], ["b1", "a2"]),
        (["7", "07"], ["7", "07"]),
        (["u03", "u01"], ["u01", "u02", "u03"]),
    ],
)
def test_the_order_of_names(names, expected):
    options = ReadOptions(keep_skipped=True)
    assert source_order(names, "file", options, are_utterances=False) == expected


def test_utterances_with_several_numbers_keep_their_order():
    names = ["1089-1", "121-2", "121-10"]
    assert source_order(names, "file", ReadOptions(), are_utterances=True) == names
