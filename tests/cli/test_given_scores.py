"""`wumbr tune` and `wumbr abstain` with the user's own scores, spans and documents."""

import json
import random
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from rule_rig import WORDS, read_json, read_records, write
from rule_rig import wumbr as wumbr
from scipy.stats import spearmanr

SYSTEMS = {"alpha": 0.25, "beta": 0.08, "gamma": 0.3}
FILES = " ".join(f"dev/{name}" for name in SYSTEMS)
SCORES = " ".join(f"--scores mqm/{name}" for name in SYSTEMS)
TUNE = f"tune {FILES} {SCORES} --output rule"


def rated(sentences, seed, rates=SYSTEMS):
    """Each system gets words wrong at its own rate, and a rater takes off 1 or 5 for each."""
    rng = random.Random(seed)
    for number in range(sentences):
        right, difficulty, outputs = rng.sample(WORDS, rng.randint(4, 25)), rng.uniform(0, 2), []
        for system, rate in rates.items():
            text, spans = "", []
            for word in right:
                if rng.random() < rate * difficulty:
                    word = f"{rng.choice(WORDS)}{rng.choice(WORDS)}"
                    spans.append([len(text), len(text) + len(word)])
                text += f"{word} "
            score = -sum(rng.choice((1, 1, 5)) for _ in spans)
            outputs.append({"system": system, "text": text.strip(), "score": score, "spans": spans})
        yield {"doc": f"doc{number // 4}", "outputs": outputs}


def write_set(records, texts="dev", scores="mqm"):
    """Returns the scores as [sentences, systems]."""
    records = list(records)
    for folder, key in ((texts, "text"), (scores, "score"), (f"{texts}-spans", "spans")):
        Path(folder).mkdir(exist_ok=True)
        for outputs in zip(*(record["outputs"] for record in records), strict=True):
            write(f"{folder}/{outputs[0]['system']}", [each[key] for each in outputs])
    write(f"{texts}.docs", [record["doc"] for record in records])
    write(f"{texts}.jsonl", map(json.dumps, records))
    return np.array([[each["score"] for each in record["outputs"]] for record in records], float)


def lines(path):
    return Path(path).read_text().splitlines()


def scores_of_outputs(pool, scores):
    records = read_records(pool)
    chosen = [[h["text"] for h in each["hypotheses"]].index(each["output"]) for each in records]
    return scores[range(len(records)), chosen]


def test_a_rule_beats_equal_systems_and_predicts_on_the_scores_scale(wumbr):
    equal = dict.fromkeys(SYSTEMS, 0.2)
    dev, test = write_set(rated(150, 0, equal)), write_set(rated(300, 1, equal), "test", "tested")
    printed = "\n".join(wumbr(TUNE))
    fit, best = read_json("rule")["fit"], list(SYSTEMS)[dev.mean(0).argmax()]
    baseline = f"the best single member, {best}"
    assert fit["fallback"] is None and fit["gains"][baseline]["scores"]["low"] > 0
    assert fit["scores"][baseline]["scores"] == round(dev.mean(0).max(), 2)
    assert f"over {baseline}" in printed and "length alone" in printed

    wumbr("rerank test/gamma test/alpha test/beta --rule rule --output pool")
    actual, records = scores_of_outputs("pool", test), read_records("pool")
    assert actual.mean() > test.mean(0).max() + 1
    predicted = [each["confidence"]["predicted"] for each in records]
    by_length = spearmanr([-len(each["output"]) for each in records], actual)[0]
    assert spearmanr(predicted, actual)[0] > by_length + 0.1
    assert fmean(predicted) == pytest.approx(actual.mean(), abs=1.5)
    assert wumbr("explain pool --id 0")[0].startswith("id 0: predicted score -")


def test_a_rule_that_does_not_beat_the_best_member_is_that_member(wumbr):
    write_set(rated(80, 0, {"alpha": 0.3, "beta": 0.0, "gamma": 0.3}))
    wumbr(TUNE)
    assert "the rule stays with the best single member, beta" in wumbr.messages
    assert wumbr(f"rerank {FILES} --rule rule") == lines("dev/beta")


def test_files_json_and_columns_give_one_rule_and_penalties_are_declared(wumbr):
    write_set(rated(60, 0))
    spans = [f"--spans=dev-spans/{name}" for name in SYSTEMS]
    wumbr(f"{TUNE} --documents dev.docs", *spans)
    expected = read_json("rule")
    assert expected["fit"]["documents"] == 15 and expected["members"] == list(SYSTEMS)

    layout = "--text-field outputs[].text --member-field outputs[].system"
    labels = "--scores-field outputs[].score --spans-field outputs[].spans --document-field doc"
    wumbr(f"tune dev.jsonl {layout} {labels} --output json")
    rows = [
        f"{id}\t{record['doc']}\t{each['system']}\t{each['text']}\t{-each['score']}\t{each['spans']}"
        for id, record in enumerate(read_records("dev.jsonl"))
        for each in record["outputs"]
    ]
    write("dev.tsv", ["id\tdoc\tsystem\tmt\tpenalty\terrors", *rows])
    columns = (
        "tune dev.tsv --id-field id --text-field mt --member-field system --document-field doc"
    )
    columns += " --scores-field penalty --spans-field errors"
    wumbr(f"{columns} --lower-is-better --output columns")
    for name in ("json", "columns"):
        for key in ("weights", "confidence", "members", "span_threshold"):
            assert read_json(name)[key] == expected[key]

    with pytest.raises(SystemExit, match="give --lower-is-better"):
        wumbr(f"{columns} --output undeclared")
    wumbr(f"{columns} --force --output undeclared")
    assert read_json("undeclared")["weights"] != expected["weights"]

    # The rule finds its systems by name, in whatever order a file lists them.
    records = read_records("dev.jsonl")
    write("other", [json.dumps({"outputs": each["outputs"][::-1]}) for each in records])
    wumbr(f"rerank other {layout} --rule json --output reversed")
    wumbr(f"rerank {FILES} --rule rule --output pool")
    assert [each["confidence"]["predicted"] for each in read_records("reversed")] == pytest.approx(
        [each["confidence"]["predicted"] for each in read_records("pool")]
    )
    write("other", [json.dumps(records[0]).replace("beta", "delta")])
    with pytest.raises(
        SystemExit, match="fitted on the systems alpha, beta, gamma, and not on del"
    ):
        wumbr(f"rerank other {layout} --rule json")


def test_a_member_that_was_scored_only_on_easy_sentences_is_not_the_best(wumbr):
    scores = write_set(rated(120, 0))
    easy = scores.sum(1) >= np.quantile(scores.sum(1), 0.8)
    assert scores[easy, 0].mean() > scores[:, 1].mean()
    blanks = ["", "None", "nan", "NA"]
    write("mqm/alpha", [s if easy[i] else blanks[i % 4] for i, s in enumerate(scores[:, 0])])
    assert f"{240 + easy.sum()} of 360 hypotheses have a score" in "\n".join(wumbr(TUNE))
    assert read_json("rule")["fit"]["length_baseline"] == "the best single member, beta"


def test_scores_for_one_system_alone_still_fit_the_prediction(wumbr):
    write_set(rated(100, 0))
    write("mqm/beta", [""] * 100), write("mqm/gamma", [""] * 100)
    wumbr(TUNE)
    assert "under 20 sentences have two scored hypotheses" in wumbr.messages
    assert wumbr(f"rerank {FILES} --rule rule") == lines("dev/alpha")
    assert read_json("rule")["fit"]["confidence_spearman"] > 0.6


def test_the_unit_of_the_scores_changes_no_choice(wumbr):
    scores = write_set(rated(80, 0, dict.fromkeys(SYSTEMS, 0.2)))
    wumbr(TUNE)
    expected = wumbr(f"rerank {FILES} --rule rule")
    for name, column in zip(SYSTEMS, scores.T, strict=True):
        write(f"mqm/{name}", 1 + column / 128)
    wumbr(TUNE)
    assert wumbr(f"rerank {FILES} --rule rule") == expected != lines("dev/alpha")


def rewrite(names, change):
    for name in names:
        write(f"mqm/{name}", change(lines(f"mqm/{name}")))


def shuffled(values):
    return random.Random(len(set(values))).sample(values, len(values))


@pytest.mark.parametrize(
    ("names", "change", "message"),
    [
        (["beta"], lambda own: own[:-1], r"mqm/beta has 339 line\(s\), but there are 340 hyp"),
        (["beta"], lambda own: [*own, 1], "mqm/beta has 341 line"),
        (["beta"], lambda own: ["-0,5", *own[1:]], "mqm/beta, line 1: expected one score"),
        (["beta"], lambda own: [*own[:-1], "inf"], "mqm/beta, line 340: expected one score"),
        (["beta"], lambda own: ["\r".join(own)], "mqm/beta has lines that end in a bare carriage"),
        (SYSTEMS, lambda own: [""] * 340, "every score is missing"),
        (SYSTEMS, lambda own: [3] * 340, "every score is 3"),
        (["alpha"], lambda own: [*own[1:], ""], r"mqm/alpha seem to stand 1 line\(s\) too high"),
        (SYSTEMS, lambda own: ["", "", *own[:-2]], r"all files .* 2 line\(s\) too low"),
        (["gamma"], shuffled, "mqm/gamma seems to be in another order"),
        (SYSTEMS, shuffled, "as if they were shuffled"),
    ],
)
def test_scores_that_cannot_fit_stop_with_the_cause(wumbr, names, change, message):
    write_set(rated(340, 0))
    rewrite(names, change)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        wumbr(TUNE)
    assert not Path("rule").exists()


def test_scores_listed_system_by_system_do_not_fit_lists(wumbr):
    scores = write_set(rated(100, 0))
    write("lists", [each["text"] for r in read_records("dev.jsonl") for each in r["outputs"]])
    write("scores", scores.T.ravel())
    tune = "tune lists -n 3 --scores scores --output rule"
    with pytest.raises(SystemExit, match="every sentence's first hypothesis, then every second"):
        wumbr(tune)
    wumbr(f"{tune} --force")
    write("scores", scores.ravel())
    wumbr(tune)
    assert read_json("rule")["fit"]["gains"]["the top of the list"]["scores"]["low"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to fit to"),
        ("--scores mqm/alpha", "names 1 file.*there are 3"),
        ("--scores mqm/beta --scores mqm/alpha --scores mqm/gamma", "by its name mqm/alpha does"),
        (f"{SCORES} -r dev/beta", "--reference has no effect"),
        (f"{SCORES} --scores-field 2", "not both"),
        ("--scores-field 2", "is for columns, JSON or a pool file"),
        ("-r dev/beta --lower-is-better", "needs --scores"),
        (f"{SCORES} --documents short", r"short has 2 name\(s\), but there are 30"),
        (f"{SCORES} --spans far --spans far --spans far", "end after their hypothesis"),
        (f"{SCORES} --spans dev.docs --spans far --spans far", "line 1: expected a JSON list"),
    ],
)
def test_a_mistake_in_the_flags_gets_one_message(wumbr, flags, message):
    write_set(rated(30, 0))
    write("short", "ab"), write("far", ["[[0, 900]]"] * 30)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        wumbr(f"tune {FILES} {flags} --output rule")
    assert not Path("rule").exists()


def test_a_fitted_span_threshold_reaches_the_pool_file_and_the_page(wumbr):
    write_set(rated(60, 0))
    wumbr(TUNE, *(f"--spans=dev-spans/{name}" for name in SYSTEMS))
    rule = read_json("rule")
    assert rule["fit"]["spans"]["held_out_f1"] > rule["fit"]["spans"]["default_f1"]

    def spans(flags):
        wumbr(f"rerank {flags} --word-confidence --output marked")
        return [each["spans"] for each in read_records("marked")]

    wumbr(f"rerank {FILES} --rule rule --output pool")
    fitted = spans(f"{FILES} --rule rule")
    assert fitted == spans("pool") == spans(f"pool --span-threshold {rule['span_threshold']}")
    assert fitted != spans("pool --span-threshold 0.4")
    wumbr("explain pool --html page")
    marks = [span for own in fitted for span in own if "missing" not in span]
    assert Path("page").read_text().count('<mark title="risk') == len(marks) > 0


def test_abstention_takes_scores_of_outputs_of_hypotheses_or_of_members(wumbr):
    write_set(rated(60, 0))
    test = write_set(rated(400, 1), "test", "tested")
    wumbr(TUNE)
    wumbr("rerank test/alpha test/beta test/gamma --rule rule --output pool")
    actual, records = scores_of_outputs("pool", test), read_records("pool")
    write("outputs", actual), write("hypotheses", test.ravel()), write("penalties", -actual)
    for record, scores in zip(records, test, strict=True):
        record["mqm"] = list(scores)
    write("labelled", map(json.dumps, records))

    def curves(flags):
        return json.loads(wumbr(f"abstain curve {flags} --json")[0])["curves"]

    found = curves("pool --scores outputs")
    predicted = np.array([each["confidence"]["predicted"] for each in records])
    assert found["predicted"]["quality"][49] == pytest.approx(
        actual[np.argsort(-predicted)[:200]].mean(), abs=0.02
    )
    assert found["predicted"]["area"] > found["length"]["area"] > found["random"]["area"]
    for flags in (
        "pool --scores hypotheses",
        "pool --scores tested/gamma --scores tested/alpha --scores tested/beta",
        "pool --scores penalties --lower-is-better",
        "labelled --scores-field mqm",
    ):
        assert curves(flags) == found

    assert actual.mean() < -2
    wumbr("abstain fit pool --scores outputs --min-quality -2 --output threshold")
    answered = [bool(line) for line in wumbr("rerank pool --abstain threshold")]
    assert read_json("threshold")["fit"]["dev_quality"] == pytest.approx(actual[answered].mean())
    assert actual[answered].mean() > -2

    write("some", [score if number % 4 else "" for number, score in enumerate(actual)])
    assert curves("pool --scores some")["oracle"]["quality"][-1] == pytest.approx(
        np.delete(actual, slice(None, None, 4)).mean()
    )
    write("shifted", np.roll(actual, 1)), write("short", actual[1:])
    for flags, message in (
        ("curve pool --scores shifted", "1 line.* too low"),
        ("curve pool --scores short", "399 line.*400 outputs and 1,200 hypotheses"),
        ("fit pool --scores outputs --min-quality 2 --output t", "must lie between"),
    ):
        with pytest.raises(SystemExit, match=message):
            wumbr(f"abstain {flags}")


def test_without_scores_a_combination_abstains_by_its_mismatch(wumbr):
    scores = write_set(rated(100, 0))
    wumbr(f"rerank {FILES} --output pool")
    wumbr("abstain fit pool --coverage 0.5 --output threshold")
    assert read_json("threshold")["score"] == "mismatch"
    answered = np.array([bool(line) for line in wumbr(f"rerank {FILES} --abstain threshold")])
    actual = scores_of_outputs("pool", scores)
    assert answered.sum() == 50 and actual[answered].mean() > actual[~answered].mean() + 1
