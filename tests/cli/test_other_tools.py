"""Other tools' layouts are read rightly, or refused with the flags that describe them."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from command_rig import read_records, write, wumbr
from manual_rig import DOCS, blocks, follow

from fairseq_wumbr.formats.reader import Input

# Each source's list, from the best model score down. MBR picks the second of each.
LISTS = [
    ['Trains stop, "rarely".', "The night train stops here.", "The night train halts here."],
    ["Snow fell.", "It snowed on the old bridge.", "It snowed on the bridge."],
    ["Shut it, please.", "Please close the garden gate.", "Please close the gate."],
]
for texts in LISTS:
    texts.append(texts[1].replace(".", "!"))
WINNERS = [texts[1] for texts in LISTS]
BEST_SCORED = [texts[0] for texts in LISTS]
SOURCES = ["Der Nachtzug hält hier.", "Es schneite auf die Brücke.", "Bitte schließ das Tor."]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cost(i, k):
    return round(0.5 + k + i / 7, 3)


def filled(template, i, k):
    values = {"i": i, "j": i + 1, "k": k, "r": k + 1, "c": cost(i, k), "s": -cost(i, k)}
    return template.format(t=LISTS[i][k], src=SOURCES[i], **values)


def one_file(template, *header):
    lines = [filled(template, i, k) for i in range(3) for k in range(4)]
    return [write("it's here", [*header, *lines])]


def counted(template):
    return [*one_file(template), "-n", 4]


def members(template):
    return [write(f"m{k}", [filled(template, i, k) for i in range(3)]) for k in range(4)]


def table(delimiter, **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, **options)
    writer.writerow(["seg_id", "src", "mt", "score"])
    writer.writerows([i, SOURCES[i], LISTS[i][k], -cost(i, k)] for i in range(3) for k in range(4))
    Path("table").write_bytes(text.getvalue().encode("utf-8-sig"))
    return ["table"]


def json_lines(record, order=range(3)):
    return [write("records", [record(i, LISTS[i]) for i in order])]


def document(value, indent=2):
    return [write("document", [json.dumps(value, indent=indent)])]


def batch(i, texts):
    choices = [
        {"index": k, "message": {"role": "assistant", "content": t}} for k, t in enumerate(texts)
    ]
    body = {"model": "a big model", "choices": choices}
    return {"id": f"batch_req_{i}", "custom_id": f"job-{i + 8}", "response": {"body": body}}


def sockeye(i, texts):
    scores = [[cost(i, k)] for k in range(4)]
    best = {"text": SOURCES[i], "translation": texts[0], "score": cost(i, 0)}
    return {"sentence_id": i + 1, **best, "translations": texts, "scores": scores}


def vllm(i, texts):
    outputs = [{"text": t, "cumulative_logprob": -cost(i, k)} for k, t in enumerate(texts)]
    return {"prompt": f"Put this into English, and say no more: {SOURCES[i]}", "outputs": outputs}


def samples(name):
    """One request for each hypothesis, answered in another order."""
    places = [divmod(5 * number % 12, 4) for number in range(12)]
    ids = {(i, k): name.format(i=i, k=k, n=4 * i + k) for i, k in places}
    return [write("batch", [{**batch(i, [LISTS[i][k]]), "custom_id": ids[i, k]} for i, k in ids])]


def conversations(k):
    turns = [[("user", SOURCES[i]), ("assistant", LISTS[i][k])] for i in range(3)]
    rows = [{"messages": [{"role": who, "content": t} for who, t in each]} for each in turns]
    return write(f"m{k}", rows)


def predictions(k):
    rows = [{"prompt": SOURCES[i], "predict": LISTS[i][k], "label": "A label"} for i in range(3)]
    return write(f"m{k}", rows)


SPACED = "--separator space --text-field"
NAMED = "--id-field seg_id --text-field mt --score-field score --source-field src"
CHOICES = "--id-field custom_id --text-field response.body.choices[].message.content"
# How to write each layout, what its refusal must name, and the flags that read it.
LAYOUTS = {
    "ctranslate2": (lambda: counted("{s} ||| {t}"), "scores", "--text-field 2 --score-field 1"),
    "sockeye": (
        lambda: members("{c}\t{t}"),
        "scores",
        "--text-field 2 --score-field 1 --better-scores lower",
    ),
    "opennmt": (lambda: counted("{t}\t{s}"), "scores", "--text-field 1 --score-field 2"),
    "score, space": (lambda: counted("{s} {t}"), "scores before", f"{SPACED} 2: --score-field 1"),
    "tensor": (lambda: members("tensor({s}) {t}"), "scores", f"{SPACED} 2: --score-field 1"),
    "space, score": (lambda: counted("{t} ({s})"), "scores after", f"{SPACED} 1:-2"),
    "score=": (lambda: members("{t} score={s}"), "scores", f"{SPACED} 1:-2 --score-field -1"),
    "named score": (lambda: counted("{t} (score: {s})"), "scores", f"{SPACED} 1:-3"),
    "score, comma": (lambda: counted("{s}, {t}"), "scores", f"{SPACED} 2:"),
    "marian": (lambda: members("{t} ||| 0-0 1-{r}"), "alignments", "--text-field 1"),
    "joshua": (
        lambda: one_file("{i} ||| {t} ||| {src} ||| lm_0={s} ||| {s}"),
        "extra field",
        "--id-field 1 --text-field 2 --score-field 5",
    ),
    "two fields": (lambda: one_file("{i} ||| {t}"), "|||", "--id-field 1 --text-field 2"),
    "grep ^H": (lambda: one_file("{j}\t{s}\t{t}"), "tabs", "--id-field 1 --text-field 3"),
    "paste": (lambda: counted("{src}\t{t}"), "tabs", "--text-field 2"),
    "arrow": (lambda: counted("{src} => {t}"), "arrow", "--separator => --text-field 2"),
    "csv": (lambda: table(","), "--separator ','", f"--separator , {NAMED}"),
    "excel": (lambda: table(";", quoting=csv.QUOTE_ALL), "columns", f"--separator ; {NAMED}"),
    "pandas tsv": (lambda: table("\t"), "columns", NAMED),
    "quoted tsv": (lambda: table("\t", quoting=csv.QUOTE_ALL), "columns", NAMED),
    "bars": (lambda: members("LJ050-000{i}|{t}"), "columns", "--separator | --text-field 2"),
    "grep -n": (lambda: members("{j}:{t}"), "columns", "--separator : --text-field 2:"),
    "espnet": (lambda: members("talk7_{j} {t}"), "ids", f"{SPACED} 2: --id-field 1"),
    "short ids": (lambda: members("utt{j} {t}"), "ids", f"{SPACED} 2:"),
    "librispeech": (lambda: members("84-12112{i}-000{i} {t}"), "ids", f"{SPACED} 2:"),
    "wav": (lambda: members("clip{j}.wav: {t}"), "ids", f"{SPACED} 2: --id-field 1"),
    "kaldi n-best": (
        lambda: one_file("utt{j}-{r} {t}"),
        "ids",
        f"{SPACED} 2: --id-field 1 --ranked-ids",
    ),
    "sclite": (lambda: members("{t} (spk{i}-00{j})"), "ids after", f"{SPACED} 1:-2 --id-field -1"),
    "whisper": (lambda: members("[00:0{i}.000 --> 00:0{j}.000] {t}"), "time codes", f"{SPACED} 4:"),
    "srun": (lambda: counted("0: {t}"), "'0: ", f"{SPACED} 2:"),
    "label": (lambda: counted("Translation: {t}"), "label", f"{SPACED} 2:"),
    "sockeye json": (
        lambda: json_lines(sockeye),
        "translations",
        "--text-field translations --score-field scores --better-scores lower",
    ),
    "batch": (lambda: json_lines(batch, [2, 0, 1]), "custom_id", CHOICES),
    "a request each": (lambda: [*samples("job-{n}"), "-n", 4], "custom_id", CHOICES),
    "named samples": (lambda: samples("src{i}_sample{k}"), "custom_id", f"{CHOICES} --ranked-ids"),
    "two numbers": (lambda: [*samples("doc{i}try{k}"), "-n", 4], "custom_id", CHOICES),
    "chat": (
        lambda: list(map(conversations, range(4))),
        "messages",
        "--text-field messages.-1.content",
    ),
    "jq strings": (
        lambda: [write("f", [json.dumps(t) for ts in LISTS for t in ts]), "-n", 4],
        "JSON",
        "--text-field .",
    ),
    "vllm": (lambda: json_lines(vllm), "outputs", "--text-field outputs[].text"),
    "llama-factory": (lambda: list(map(predictions, range(4))), "predict", "--text-field predict"),
    "lists": (lambda: json_lines(lambda i, texts: texts), "JSON", "--text-field ."),
    "strings": (
        lambda: json_lines(lambda i, t: {"id": i, "hypotheses": t}),
        "JSON",
        "--text-field hypotheses",
    ),
    "array": (lambda: document(LISTS), "JSON", "--text-field ."),
    "array on a line": (lambda: document(LISTS, None), "JSON", "--text-field ."),
    "objects": (
        lambda: document([vllm(i, LISTS[i]) for i in range(3)]),
        "outputs",
        "--text-field outputs[].text",
    ),
    "by id": (
        lambda: document(dict(zip("abc", LISTS, strict=True))),
        "JSON",
        "--records-field . --text-field .",
    ),
    "under a key": (
        lambda: document({"model": "m", "results": LISTS}),
        "results",
        "--records-field results --text-field .",
    ),
    "jq": (
        lambda: json_lines(lambda i, ts: json.dumps(vllm(i, ts), indent=1)),
        "JSON",
        "--text-field outputs[].text",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_refusal_names_the_cause_and_the_flags_read_the_file(name):
    make, cause, flags = LAYOUTS[name]
    args = make()
    refusal = wumbr("rerank", *args)
    assert refusal.stdout == "" and cause in refusal.error.split("To take")[0]
    assert wumbr("rerank", *args, *flags.split()).lines == WINNERS
    if "--score-field" in flags:
        assert wumbr("rerank", *args, *flags.split(), "--utility", "none").lines == BEST_SCORED


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ('<seg id="{j}">{t}</seg>', "SGML"),
        ("<hyp>{t}</hyp>", "tags"),
        ("['{t}']", "Python"),
        ("({i}, '{t}')", "Python"),
        ("CompletionOutput(index={k}, text='{t}')", "Python"),
        ("BEST TRANSLATION: {t} [111] [total={s}]", "Moses's verbose log"),
        ("[2031-01-02 03:04:05] Best translation {i} : {t}", "message of a log"),
        ("PRED {j}: {t}", "OpenNMT"),
        ("{t} |0-{r}|", "segment marks"),
        ("{t}\r{t}", "carriage return"),
        ("H-{i}  {s}  {t}", "lost its tabs"),
        ("3: H-{i}\t{s}\t{t}", "prefix '3: '"),
        ("[gpu7] D-{i}\t{s}\t{t}", r"prefix '\[gpu7\] '"),
        ("run.log:D-{i} {s} {t}", "prefix 'run.log:' and has lost its tabs"),
    ],
)
def test_what_no_field_can_read_is_named_and_may_still_be_text(template, cause):
    args = counted(template)
    assert re.search(cause, wumbr("rerank", args[0]).error)
    printed = wumbr("rerank", *args, "--format", "text", "--print", "hypotheses")
    assert printed.stdout.encode() == Path(args[0]).read_bytes()


@pytest.mark.parametrize(
    "template",
    [
        "{i} ||| {t} ||| {s}",
        "{i} ||| {t} ||| {c}",
        "{i} ||| {t} ||| 0.5 {c}",
        "{i} ||| {t} |0-{r}|  ||| lm: {s} ||| {s}",
    ],
)
def test_nbest_dialects_are_read_and_costs_count_downwards(template):
    assert wumbr("rerank", *one_file(template)).lines == WINNERS
    assert wumbr("rerank", *one_file(template), "--utility", "none").lines == BEST_SCORED


@pytest.mark.parametrize(
    ("given", "expected"), [(["1 0.5", "0.25 2"], [-1.5, -2.25]), (["2", "1"], [2, 1])]
)
def test_an_ensembles_scores_add_up_and_only_rising_ones_are_costs(given, expected):
    write("list", [f"0 ||| a ||| {each}" for each in given])
    wumbr("rerank", "list", "--output", "pool")
    assert [each["score"] for each in read_records("pool")[0]["hypotheses"]] == expected


def test_scores_that_may_be_costs_are_not_guessed():
    write("list", ["0 ||| a ||| 2.5", "0 ||| b ||| 1.5", "0 ||| c ||| 3.5"])
    unsure = wumbr("rerank", "list", "--utility", "none")
    assert unsure.error and "--better-scores" in unsure.warnings[0]
    fields = ["--text-field", 2, "--id-field", 1, "--score-field", 3]
    assert "may be a cost" in wumbr("rerank", "list", *fields).error
    for flags in ([], fields):
        for better, winner in (("lower", "b"), ("higher", "c")):
            chosen = wumbr("rerank", "list", *flags, "--utility", "none", "--better-scores", better)
            assert chosen.lines == [winner]


@pytest.mark.parametrize(
    "lines",
    [
        ["2031 ||| Menu ||| Prices", "2031 | Menu | Prices", "2031 | Menus", "Menu"],
        ["7 ||| Menu ||| 12", "Menu", "The menu", "A menu"],
        ["-0.5 is the change.", "-0.5 was the change.", "-0.5 is a change.", "-0.6 is it."],
        ["1,000 people came.", "2,000 people came.", "3,000 came.", "4,000 people left."],
        ["COVID-19 spreads.", "Covid-19 spreads.", "COVID-19 spread.", "COVID19 spreads."],
        ["1. Boil it.", "1. Boil them.", "1. Cook it.", "1. Heat it."],
        ["<unk>", "<unk> <unk>", "<unk> a <unk>", "<unk> b <unk>"],
        [f"w{i} w7 w3 w2 w9 and then a long tail of usual words" for i in range(4)],
        ["1 dog runs.", "2 dogs run.", "1 dog ran.", "1 dog is running."],
        ["[1] See the note.", "[1] See a note.", "[Music] Hello.", "[Music] Hi."],
        ["[1]", "A note.", "The note.", "One note."],
        ["see page 1", "see page 2", "see page 3", "see page 4"],
        ["It rose by 1.5.", "It rose by 2.5.", "It fell by 3.5.", "It rose by 4.5."],
        ["w1 w7 w3", "w2 w7 w3", "w3 w7 w4", "w4 w8 w3"],
        ["1 7 3", "2 7 3", "3 7 4", "4 8 3"],
        ["12:30 is late.", "12:30 was late.", "13:30 is late.", "12:30 is too late."],
        ["2.5% left.", "2.5% went.", "2.5% have left.", "2.6% left."],
        ['"Go!"', '"Leave!"', '"Get out!"', '"Out."'],
        ["Note: go.", "Note: leave.", "Note: get out.", "Note: out."],
        ["Yes, sir.", "Yes, madam.", "No, sir.", "Yes, Sir."],
        ['"Go," he said.', '"Go!"', '"Leave," he said.', '"Go."'],
        ["{name} is here.", "{name} came.", "{user} is here.", "<b>Ann</b> is here."],
        ["a\tb", "a b", "a c", "a b c\t"],
        ["10:30 Breakfast.", "11:45 Coffee.", "12:15 Lunch.", "19:00 Dinner."],
        ["1. Boil it.", "2. Add salt.", "3. Stir well.", "4. Serve."],
        ["2 Eier", "200 Gramm Mehl", "1 Prise Salz", "3 Äpfel"],
        ["The answer is 3.5", "The answer is 4.25", "The answer is 7.0", "The answer is 0.5"],
        ['{"name"} is here.', "Ann is here.", "Ann came.", "She came."],
        ["Wrap it in <seg> tags.", '<seg id="1">', "<?xml is how it starts.", "Wrap it."],
        ['The key "hypotheses": holds them.', "It holds them.", "A key holds them.", "It does."],
        ["00:01:02,000 --> 00:01:04,000 is a time code.", "It is one.", "It is.", "It was."],
        ["Now 5, was <s>10</s>", "<s>10</s> now 5", "Use the <pad> token.", "Mail me @@"],
        ["Ġorġ mar id-dar.", "Ġanni wasal il-Ġimgħa.", "Huwa mar.", "en_US is a locale."],
        ["The answer is 0.125", "The answer is -3.5", "The answer is 1.500", "It is -12.25"],
        ["Q1. Who is it?", "Q2. Why?", "Speaker1: Hello.", "PS5 controller"],
        ["<i>Home.</i>", "<i>At last.</i>", "<i>Who is there?</i>", "<b>Me.</b>"],
        ["File → Save", "File → Open", "Edit → Undo", "def f() -> int: pass"],
        ["[2031-03-01 10:15:22] Anna: Hi.", "Yes,sir", "Fill in the <blank>", "a <|b|> c"],
        ["<think> is a tag.", "Sales ▁▂▃ rose.", "tonight ##winning", "Set it to en_US"],
        ["Take vitamin D-3 -2.5 mg.", "Take it.", "Take that.", "Take this."],
    ],
    ids=lambda lines: lines[0],
)
def test_sentences_may_hold_numbers_brackets_and_bars(lines):
    result = wumbr("rerank", write("text", lines), "-n", 4, "--print", "hypotheses")
    assert (result.lines, result.warnings) == (lines, [])


@pytest.mark.parametrize("separator", ["|", "|||", ":"])
def test_a_text_that_holds_the_separator_keeps_its_spaces(separator):
    text = f"a {separator} b{separator}c"
    flags = ["--separator", separator, "--text-field", "2:"]
    assert wumbr("rerank", write("file", [f"7 {separator} {text}"]), *flags).lines == [text]


KALDI = ["--separator", "space", "--id-field", 1, "--text-field", "2:"]


def test_names_are_matched_across_files_and_kept():
    write("a", ["zoo one", "ant two", "bee three"])
    write("b", ["bee 3", "zoo", "ant 2"])
    pools = ["one", "", "two", "2", "three", "3"]
    assert wumbr("rerank", "a", "b", *KALDI, "--print", "hypotheses").lines == pools
    for name in "ab":
        wumbr("rerank", name, *KALDI, "--output", f"{name}.pool")
    joined = wumbr("rerank", "a.pool", "b.pool", "--print", "hypotheses", "--output", "both")
    assert joined.lines == pools
    assert [(each["id"], each["original_id"]) for each in read_records("both")] == [
        (0, "zoo"),
        (1, "ant"),
        (2, "bee"),
    ]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (["ant x", "cow y"], "a, line 2: the id bee is not in b"),
        (["ant x"], "a, line 2: the file goes on with the id bee"),
        (["cow z", "bee y", "ant x"], "b, line 1: the file goes on with the id cow"),
    ],
)
def test_files_need_the_same_names(other, message):
    files = write("a", ["ant x", "bee y"]), write("b", other)
    assert message in wumbr("rerank", *files, *KALDI).error


def test_a_request_that_failed_or_is_absent_shifts_no_line():
    failed = {"custom_id": "job-1", "response": None, "error": {"message": "too long"}}
    done = [batch(-8, LISTS[0]), batch(-6, LISTS[2])]
    for records, cause in ((done, "job-1 is missing"), ([failed, *done], "line 1: the record has")):
        refusal = wumbr("rerank", write("batch", records), *CHOICES.split())
        assert cause in refusal.error and "--keep-skipped" in refusal.error
        kept = wumbr("rerank", "batch", "--keep-skipped", *CHOICES.split())
        assert kept.lines == [WINNERS[0], "", WINNERS[2]]
    rows = write("samples", ["0\ta", "1\tb", "3\td", "4\te", "5\tf"])
    flags = ["--id-field", 1, "--text-field", 2, "-n", 2, "--keep-skipped"]
    assert "the id 2 has no text, so its list is short" in wumbr("rerank", rows, *flags).error


def test_log_probabilities_and_sources_reach_the_pool_file():
    fields = "--text-field outputs[].text --logprob-field outputs[].cumulative_logprob"
    wumbr("rerank", *json_lines(vllm), "--output", "pool", *fields.split())
    assert read_records("pool")[1]["hypotheses"][2]["logprob"] == -cost(1, 2)
    wumbr("rerank", *table(","), "--output", "pool", "--separator", ",", *NAMED.split())
    assert [each["source"] for each in read_records("pool")] == SOURCES
    wumbr(
        "rerank", *counted("{s}\t{t}"), "--text-field", 2, "--logprob-field", 1, "--output", "pool"
    )
    assert read_records("pool")[1]["hypotheses"][2]["logprob"] == -cost(1, 2)


def test_a_structured_file_beside_the_hypotheses_is_converted():
    args = [*counted("{t}"), "--output", "pool", "--source"]
    refusal = wumbr("rerank", *args, write("source", [f"u{i}\t{s}" for i, s in enumerate(SOURCES)]))
    assert "convert it first with `wumbr rerank FILE --output POOL`" in refusal.error
    assert wumbr("rerank", "source", "--text-field", 2, "--output", "source.jsonl").lines == SOURCES
    assert wumbr("rerank", *args, "source.jsonl").lines == WINNERS
    assert [each["source"] for each in read_records("pool")] == SOURCES
    assert wumbr("rerank", *args, "source", "--format", "text").lines == WINNERS
    assert "tabs" in wumbr("rerank", *counted("{t}"), "--pseudo-references", "source").error


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (["1\ta", "2\tb\tc"], "--text-field 2", "line 2: this line has 3 column.*--text-field 2:"),
        (["1\ta", "a message"], "--text-field 2:", "line 2: this line has only 1 column"),
        (["1\ta"], "--text-field 3", "line 1: this line has only 2 column"),
        (["x\ta"], "--text-field 2 --score-field 1", "line 1: --score-field finds 'x'"),
        (["id\ttext", "0\ta"], "--text-field 2", "line 1: this looks like a header"),
        (["id\ttext", "0\ta"], "--text-field mt", "line 1: --text-field mt is not the name"),
        (["id\ttext", "0\ta"] * 2, "--text-field text", "line 3: the header appears a second"),
        (["0\ta", "2\tb"], "--text-field 2 --id-field 1", "the id 1 is missing"),
        (["0\ta", "0\tb", "0\tc"], "--text-field 2 -n 2", "line 3: .* -n 2 does not fit"),
        (["0\ta"] * 10_001, "--text-field 2 --id-field 1", "line 10001: .*limit of 10,000"),
        (["INFO:root:done", "u1 a"], "--text-field 2: --separator space", "line 1: this is a mes"),
        (["u1 a", "u2\xa0b c"], "--text-field 2: --id-field 1 --separator space", "line 2: the id"),
        (["Results,", "id,mt", "0,a", "1,b"], "-n 2", "columns under a header"),
        (["a,nan"], "--text-field 1 --score-field 2 --separator ,", "file, line 1: .*'nan'"),
        (["0\tx\ta", "0\ty\tb"], "--id-field 1 --source-field 2 --text-field 3", "another source"),
        (["D-0\t-1\ta", "D-1\t-1\tb", "| Translated 2 sentences"], "", "give --log-base e"),
        (["0 a"], "--text-field 2", "give --separator"),
        (['0,"a'], "--text-field 2 --separator ,", "line 1: not valid CSV"),
        ([{"a": "x"}, {"b": "x"}], "--text-field a", "line 2: .*its keys are b"),
        ([{"a": "x"}, '{"a": "x'], "--text-field a", "line 2: not valid JSON"),
        (["[", '"a",', "b", "]"], "--text-field . --format json", "line 3: not valid JSON"),
        ([{"a": [["x"], ["y"]]}], "--text-field a", "must lead to a string"),
        ([{"a": ["x", "y"], "s": -1}], "--text-field a --score-field s", "each of the 2 text"),
        (['{"a": "\\ud800"}'], "--text-field a", "half of a character"),
        (["```", {"a": "x"}, {"a": "y"}, "```"], "--text-field a", "line 1: not valid JSON"),
        (["{", '\\"' * 100_000], "-n 2", "line 2: a text of 200,000 characters"),
        (["a"], "--id-field 1", "--id-field needs --text-field"),
        (["a"], "--text-field 1 --format text", "no effect with --format text"),
        (["a"], "--better-scores lower", "--better-scores is for"),
        (["a", "b", "", "c", "d", ""], "-n 2", "line 3: the line '' stands between lists of 2"),
        (["a", "b", "---", "c", "d", "---"], "-n 3", "line 3: .* give -n 2"),
        (["# Line 1", "a", "b", "# Line 2", "c", "d"], "-n 2", "line 1: .* stands between lists"),
        (["hypothesis", "a b", "a c", "a d"], "-n 2", "line 1: 'hypothesis' looks like a header"),
        (["a", "2031-01-02 03:04:05 | INFO | loading"], "-n 2", "line 2: .*message of a log"),
        (["<think>", "Hm.", "</think>", "a"], "-n 2", "line 1: a model's reasoning is spread"),
        (["u1\ta", "u1\tb", "u3\tc"], "--id-field 1 --text-field 2", "the id u2 is missing"),
        (["a", "b"], "", "nothing to choose from; give -n"),
        (["0 ||| a ||| F0= -1 ||| -1"], "-n 1", "--format text"),
        (["1 ||| a ||| -1 ||| -1"], "", "id 0 is missing; ids count from 0"),
        (["0 ||| a ||| -1 ||| -1", "0 ||| b ||| -1"], "", "line 2: expected"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_mistakes(lines, flags, message):
    error = wumbr("rerank", write("file", lines), *flags.split()).error
    assert re.fullmatch(f"error: .*{message}.*", error)


@pytest.mark.parametrize("extra", [1, 2, 3])
def test_empty_lines_after_the_last_list_are_ignored(extra):
    def padded(name, lines):
        return write(name, [*lines, *[""] * extra])

    every = [text for texts in LISTS for text in texts]
    assert wumbr("rerank", padded("lists", every), "-n", 4).lines == WINNERS
    files = members("{t}")
    padded(files[2], [texts[2] for texts in LISTS])
    assert wumbr("rerank", *files, "--source", padded("source", SOURCES)).lines == WINNERS
    assert (
        wumbr("rerank", *files, "--pseudo-references", write("pseudo", [*every, ""])).lines
        == WINNERS
    )
    clean = wumbr("evaluate", write("out", WINNERS), "-r", write("ref", BEST_SCORED), "--json")
    padded("out", WINNERS)
    assert wumbr("evaluate", "out", "-r", "ref", "--json").lines == clean.lines
    write("out", WINNERS), padded("ref", BEST_SCORED)
    assert wumbr("evaluate", "out", "-r", "ref", "--json").lines == clean.lines


OLD_MESSAGES = ["| [de] dictionary: 9 types", "| loading model(s) from m.pt"]
OLD_ENTRIES = ["S-0\tx", "H-0\t-0.5\ta", "P-0\t-1.0 -0.5", "H-0\t-0.7\tb", "P-0\t-1.0 -1.0"]


@pytest.mark.parametrize(
    ("lines", "flags", "logprob"),
    [
        (OLD_MESSAGES + OLD_ENTRIES, [], -1.5),
        ([*OLD_ENTRIES, "| Translated 1 sentences (2 tokens)"], [], -1.5),
        (OLD_ENTRIES, ["--log-base", "e"], -1.5),
        (OLD_ENTRIES, ["--log-base", "2"], -1.0397),
    ],
)
def test_old_logs_are_in_base_e(lines, flags, logprob):
    wumbr("rerank", write("log", lines), "--output", "pool", *flags)
    assert read_records("pool")[0]["hypotheses"][0]["logprob"] == pytest.approx(logprob, abs=1e-4)


def test_the_base_of_a_log_without_messages_is_not_guessed():
    assert (
        "give --log-base e" in wumbr("rerank", write("log", OLD_ENTRIES), "--weighting=model").error
    )
    assert wumbr("rerank", "log", "--output", "pool").lines == ["a"]
    assert "logprob" not in read_records("pool")[0]["hypotheses"][0]


def scores(result):
    (row,) = json.loads("".join(result.lines))["systems"]
    return row["scores"]


def test_evaluate_reads_systems_and_references_in_any_layout():
    second = [texts[2] for texts in LISTS]
    files = write("out", WINNERS), write("one", [texts[3] for texts in LISTS]), write("two", second)
    single = scores(wumbr("evaluate", files[0], "-r", "two", "--json"))
    both = scores(wumbr("evaluate", "out", "-r", "one", "-r", "two", "--json"))
    assert single != both

    write("tsv", map("\t".join, zip([texts[3] for texts in LISTS], second, strict=True)))
    assert scores(wumbr("evaluate", "out", "-r", "tsv", "--json", "--reference-field=1,2")) == both
    wumbr("rerank", "two", "--output", "pool")
    assert scores(wumbr("evaluate", "out", "-r", "pool", "--json")) == single
    write("log", [f"D-{i}\t-1\t{WINNERS[i]}" for i in (2, 0, 1)])
    assert scores(wumbr("evaluate", "log", "-r", "two", "--json")) == single
    write("json", [{"predict": a, "label": b} for a, b in zip(WINNERS, second, strict=True)])
    fields = "--text-field=predict", "--reference-field=label"
    assert scores(wumbr("evaluate", "json", "-r", "json", "--json", *fields)) == single

    names = ["zoo_1", "ant_1", "bee_1"]
    write("hyp", [f"{names[i]} {WINNERS[i]}" for i in (0, 1, 2)])
    write("ref", [f"{second[i]} ({names[i]})" for i in (2, 0, 1)])
    fields = (
        *KALDI,
        "--reference-separator=space",
        "--reference-field=1:-2",
        "--reference-id-field=-1",
    )
    assert scores(wumbr("evaluate", "hyp", "-r", "ref", "--json", *fields)) == single
    write("ref", [f"{second[i]} ({names[i]})" for i in (2, 0)])
    error = wumbr("evaluate", "hyp", "-r", "ref", *fields).error
    assert "the id ant_1 is in hyp, but not in ref" in error


def test_evaluate_checks_what_it_scores():
    write("out", WINNERS)
    assert wumbr("evaluate", "out", "-r", "out").warnings == []
    gap = wumbr("evaluate", "out", "-r", "out", "-r", write("gap", ["a", "", "b"]))
    assert "gap: 1 reference(s) are empty, the first for sentence 2" in gap.warnings[0]
    assert (
        "several texts"
        in wumbr("evaluate", *json_lines(vllm), "-r", "out", "--text-field=outputs[].text").error
    )
    tabs = write("tabs", [f"{text}\tx" for text in WINNERS])
    verbatim = scores(wumbr("evaluate", tabs, "-r", tabs, "--format", "text", "--json"))
    assert verbatim["chrf"]["score"] == pytest.approx(100)


@pytest.mark.parametrize("command", [["evaluate"], ["abstain", "curve"]])
def test_references_can_stand_as_text_beside_a_pool_file(command):
    wumbr("rerank", *counted("{t}"), "--output", "pool")
    tabs = write("tabs", [text.replace(" ", "\t", 1) for text in WINNERS])
    assert "give --reference-format text" in wumbr(*command, "pool", "-r", tabs).error
    result = wumbr(*command, "pool", "-r", tabs, "--reference-format", "text")
    assert result.lines[1].split()[-1] == "100.00"


@pytest.mark.parametrize(
    ("args", "lines", "message"),
    [
        ("evaluate out -r file --reference-field 1", ["a"], "give --reference-separator with"),
        ("evaluate out -r file --reference-field mt", ["a\tb"], "--reference-field mt is not"),
        ("evaluate out -r file --reference-field b", [{"a": "x"}], "no --reference-field b"),
        ("evaluate out -r file", ['{"id": 0, "hypoth'], "give --reference-format text"),
        ("merge file", ["a"], "another format"),
        ("evaluate file -r file", ["H-0\t-1\ta", "P-0\t-1"], ""),
        ("evaluate file -r file", ["a b ."] * 100, "100 lines end in a period.*--tokenize none"),
    ],
)
def test_no_message_names_an_option_that_the_command_lacks(args, lines, message, caplog):
    write("out", ["a"]), write("file", lines)
    result = wumbr(*args.split())
    said = result.error + result.stderr
    assert re.search(message, said)
    assert not re.search("--(format|text-field|separator|keep-skipped|log-base)", said)
    assert caplog.records == []  # sacreBLEU's own warning would name its `force`


def test_real_text_is_never_refused(data_dir):
    folders = ("multi30k", "iwslt14", "wmt14", "wmt22", "tatoeba")
    paths = [path for name in folders for path in (data_dir / name).rglob("*.*")]
    assert {Input.open(path).format for path in [*paths, data_dir / "samples1024.txt"]} == {"text"}


def test_the_manuals_example():
    page = DOCS / "inputs.md"
    for step in follow(page, "."):
        assert step.printed == step.shown, step.command
    assert f"{wumbr('rerank', 'out.txt', '-n', 3).error}\n" in blocks(page, "text")
