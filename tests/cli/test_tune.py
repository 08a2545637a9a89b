"""`wumbr tune`, and `wumbr rerank` with the rule that it wrote."""

import json
import random
import sys
from pathlib import Path

import pytest
import sacrebleu
from rule_rig import noisy_lists, read_json, read_records, write, write_nbest, write_rule
from rule_rig import wumbr as wumbr
from scipy.stats import spearmanr

TUNE = "tune dev --reference dev.ref --output rule"


def bleu(outputs, references):
    return sacrebleu.corpus_bleu(outputs, [references]).score


def words(lines):
    return sum(len(line.split()) for line in lines)


def tops(name):
    return [line.split(" ||| ")[1] for line in Path(name).read_text().splitlines()[::6]]


def test_a_rule_finds_the_useful_score_and_gains_on_other_sentences(wumbr):
    dev, test = write_nbest("dev"), write_nbest("test", seed=1)
    printed = "\n".join(wumbr(TUNE))
    rule = read_json("rule")
    assert rule["weights"]["Good0"] > 2 * max(abs(rule["weights"][f"Noise0_{i}"]) for i in (0, 1))
    outputs = wumbr("rerank test --rule rule --output pool")
    assert bleu(outputs, test) > bleu(wumbr("rerank test"), test) > bleu(tops("test"), test)

    # What it reports of the dev set is sacreBLEU's score of what `wumbr rerank` prints.
    ours = wumbr("rerank dev --rule rule")
    systems = {"the top of the list": tops("dev"), "plain MBR": wumbr("rerank dev")}
    for name, lines in (systems | {"the rule, on all of the dev set": ours}).items():
        scores = rule["fit"]["scores"][name]
        assert scores["bleu"] == round(bleu(lines, dev), 2)
        assert scores["chrf"] == round(sacrebleu.corpus_chrf(lines, [dev]).score, 2)
        assert scores["length_to_references"] == round(words(lines) / words(dev), 3)
    gain = rule["fit"]["gains"]["plain MBR"]["bleu"]
    assert 0 < gain["low"] < gain["value"] < gain["high"]
    assert "{value:+.2f} [{low:+.2f}, {high:+.2f}]".format(**gain) in printed

    predicted = [record["confidence"]["predicted"] for record in read_records("pool")]
    actual = [sacrebleu.sentence_chrf(o, [r]).score for o, r in zip(outputs, test, strict=True)]
    assert spearmanr(predicted, actual)[0] > 0.7
    assert sum(predicted) / 120 == pytest.approx(sum(actual) / 120, abs=2)

    wumbr("abstain fit pool --score predicted --coverage 0.5 --output threshold")
    answers = wumbr("rerank test --rule rule --abstain threshold --json summary")
    assert [bool(line) for line in answers] == [p >= sorted(predicted)[60] for p in predicted]
    summary = read_json("summary")
    assert (summary["sentences"], summary["abstained"]) == (120, answers.count(""))
    assert summary["confidence"]["predicted"] == pytest.approx(sum(predicted) / 120)
    curves = json.loads(wumbr("abstain curve pool -r test.ref --json")[0])["curves"]
    assert curves["predicted"]["area"] > curves["random"]["area"]
    with pytest.raises(SystemExit, match=r"rule was .* and is now not set"):
        wumbr("rerank test --abstain threshold")

    first = Path("rule").read_bytes()
    wumbr(f"{TUNE} --threads 2")
    assert Path("rule").read_bytes() == first


def test_the_length_is_the_baselines_unless_it_is_fitted(wumbr):
    write_nbest("dev")
    baselines = {"": tops("dev"), "--search sampling": wumbr("rerank dev")}
    for flags, baseline in baselines.items():
        # Under whole numbers alone, many sentences would change their winner at one weight.
        wumbr(f"{TUNE} --features Good0,chrf {flags}")
        assert words(wumbr("rerank dev --rule rule")) == pytest.approx(words(baseline), abs=2)
    wumbr(f"{TUNE} --length fit")  # every hypothesis is shorter than its reference
    assert words(wumbr("rerank dev --rule rule")) > 1.02 * words(baselines[""])


def test_features_that_are_noise_leave_the_baseline(wumbr):
    rng, lists = random.Random(0), list(noisy_lists(60, 0))
    write("dev", [text for _, copies in lists for text, _ in copies])
    write("dev.ref", [reference for reference, _ in lists])
    files = [write(f"f{k}", [rng.random() for _ in range(360)]) for k in range(12)]
    flags = [f"--feature-file={name}={name}" for name in files]
    wumbr(f"{TUNE} -n 6 --features bleu,{','.join(files)}", *flags)
    assert "no gain can be shown, so the rule stays with plain MBR" in wumbr.messages
    assert read_json("rule")["weights"] == {"bleu": 1}


@pytest.mark.parametrize("sentences", [1, 8])
def test_a_tiny_dev_set_gives_a_baseline_and_a_warning(wumbr, sentences):
    write_nbest("dev", sentences)
    wumbr(TUNE)
    assert f"{sentences} sentence(s) are too few" in wumbr.messages
    assert wumbr("rerank dev --rule rule") in (tops("dev"), wumbr("rerank dev"))


def test_a_file_of_numbers_and_a_function_are_the_same_feature(wumbr, monkeypatch):
    lists = list(noisy_lists(60, 0))
    table = {text: -errors for _, copies in lists for text, errors in copies}
    texts = [text for _, copies in lists for text, _ in copies]
    write("dev", texts)
    write("dev.ref", [reference for reference, _ in lists])
    Path("qe").write_bytes(("\ufeff" + "\r\n".join(str(table[text]) for text in texts)).encode())
    write("tabled.py", [f"def qe(candidates, source): return [{table}[c] for c in candidates]"])
    wumbr(f"{TUNE} -n 6 --features qe --feature-file qe=qe")
    by_file, weights = (
        wumbr("rerank dev -n 6 --rule rule --feature-file qe=qe"),
        read_json("rule")["weights"],
    )
    with pytest.raises(SystemExit, match="rule needs a finite value of the feature qe"):
        wumbr("rerank dev -n 6 --rule rule")
    wumbr(f"{TUNE} -n 6 --features tabled:qe")
    assert read_json("rule")["weights"]["tabled:qe"] == weights["qe"] > 0
    del sys.modules["tabled"]
    with pytest.raises(
        SystemExit, match="rule would import and call the Python function tabled:qe"
    ):
        wumbr("rerank dev -n 6 --rule rule")
    assert "tabled" not in sys.modules
    assert wumbr("rerank dev -n 6 --rule rule --features tabled:qe") == by_file


def test_a_combination_learns_which_system_to_trust(wumbr):
    lists = list(noisy_lists(80, 0))
    write("dev.ref", [reference for reference, _ in lists])
    good = [min(copies, key=lambda copy: copy[1])[0] for _, copies in lists]
    bad = [max(copies, key=lambda copy: copy[1])[0] for _, copies in lists]
    files = [write("bad", bad), write("good", good), write("twin", bad)]
    assert wumbr("rerank", *files) == bad
    wumbr("tune --reference dev.ref --output rule --length fit", *files)
    assert wumbr("rerank --rule rule", *files) == good
    assert wumbr("rerank --rule rule good twin bad") == good
    Path("test").mkdir()
    others = [write("test/good.txt", good), write("test/bad.txt", bad), write("test/twin.txt", bad)]
    assert wumbr("rerank --rule rule", *others) == good
    renamed = [write("x", bad), write("y", good), write("z", bad)]
    with pytest.raises(SystemExit, match="systems bad, good, twin, but the files' names give x, y"):
        wumbr("rerank --rule rule", *renamed)
    assert wumbr("rerank --rule rule --force", *renamed) == good
    with pytest.raises(SystemExit, match="M was 3 and is now 2"):
        wumbr("rerank bad good --rule rule --force")


def test_a_rule_sets_the_settings_that_it_was_fitted_with(wumbr):
    write_nbest("dev", 30)
    wumbr(f"{TUNE} --utility chrf --tokenize char --metric bleu:2,chrf++:1")
    assert read_json("rule")["fit"]["aim"] == {"bleu": 0.6667, "chrf++": 0.3333}
    outputs = wumbr("rerank dev --rule rule")
    assert "utility:chrf|tok:char" in wumbr.messages
    assert wumbr("rerank dev --rule rule --utility chrf --tokenize char") == outputs
    with pytest.raises(SystemExit, match="fitted with --tokenize char, and not 13a"):
        wumbr("rerank dev --rule rule --tokenize 13a")


def test_a_short_list_passes_but_a_narrower_search_does_not(wumbr):
    write_nbest("dev", 30)
    wumbr(TUNE)
    write("ragged", Path("dev").read_text().splitlines()[2:])
    assert len(wumbr("rerank ragged --rule rule")) == 30
    for size in (4, 7):
        write_nbest("other", 30, size=size)
        with pytest.raises(SystemExit, match=f"N was 6 and is now {size}"):
            wumbr("rerank other --rule rule")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune dev --reference short --output out", "short has 2 line"),
        ("tune dev --reference dev.ref --output dev.ref", "would replace an input"),
        ("tune dev --reference dev.ref --output out --metric labse", "--metric takes"),
        ("tune dev --reference dev.ref --output out --metric comet", "needs the source"),
        ("tune dev --reference dev.ref --output out --utility none", "cannot be none"),
        ("tune dev --reference dev.ref --output out --features blue", "feature blue .* Good0"),
        ("tune dev --reference dev.ref --output out --features logprob", "feature logprob"),
        ("tune dev --reference dev.ref --output out --features bleu,bleu", "each feature once"),
        ("tune dev --reference dev.ref --output out --feature-file short", "takes NAME=FILE"),
        ("tune dev --reference dev.ref --output out --feature-file a=short", "ends after 2 line"),
        ("tune dev --reference dev.ref --output out --feature-file a=long", "long, line 19"),
        ("tune dev --reference dev.ref --output out --feature-file a=dev.ref", "ref, line 1: exp"),
        ("tune dev --reference dev.ref --output out --feature-file length=long", "built-in"),
        ("rerank dev --feature-file a=fitting", "no rule uses"),
        ("rerank dev --word-confidence", "needs --output"),
        ("rerank dev --rule dev", "dev, line 1: not a rule file"),
        ("rerank dev --rule newer", "version 2 is newer"),
        ("rerank dev --rule nan", "weight of bleu must be a finite number"),
        ("rerank dev --rule forced --output out", "decode with --mbr-features ensemble_logprob"),
        ("rerank dev --rule beam --search sampling", "search was beam and is now sampling"),
        ("rerank dev --rule beam --output beam", "would replace an input"),
        ("rerank dev --rule ratio", "feature ratio needs the source"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_file(wumbr, command, message):
    write_nbest("dev", 3)
    write("short", [1, 2])
    write("long", range(19))
    write("fitting", range(18))
    write_rule("newer", {"bleu": 1}, version=2)
    write_rule("nan", {"bleu": float("nan")})
    write_rule("forced", {"ensemble_logprob": 1})
    write_rule("beam", {"bleu": 1}, "M:1|N:6|search:beam")
    write_rule("ratio", {"bleu": 1}, predictor={"ratio": 1})
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        wumbr(command)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_moses_scores_gain_on_a_real_list(wumbr, data_dir):
    dev = data_dir / "nbest/moses_scorer.nbest"
    wumbr("tune --output rule --lowercase", dev, "--reference", dev.with_suffix(".ref"))
    rule = read_json("rule")
    assert {"lm_0", "lm_1", "tm_4", "d_6"} < rule["weights"].keys()
    assert rule["fit"]["gains"]["the top of the list"]["chrf"]["low"] > 0


@pytest.mark.parametrize(
    ("origin", "flags", "expected"),
    [
        ("aggregation:tok", "", {"chrf", "logprob", "length"}),
        ("aggregation:tok", "--metric bleu", {"bleu", "chrf", "logprob", "score", "length"}),
        ("input:fairseq", "", {"bleu", "chrf", "logprob", "score", "length"}),
    ],
)
def test_the_default_features_suit_the_input_and_the_aim(wumbr, origin, flags, expected):
    lists, rng = list(noisy_lists(120, 0)), random.Random(0)
    records = []
    for number, (_, copies) in enumerate(lists):
        hypotheses = [{"text": text, "logprob": -n, "score": -rng.random()} for text, n in copies]
        signature = f"{origin}|search:sampling|v:1"
        records.append(json.dumps({"id": number, "hypotheses": hypotheses, "signature": signature}))
    write("dev", records)
    write("dev.ref", [reference for reference, _ in lists])
    wumbr(f"{TUNE} {flags}")
    rule = read_json("rule")
    assert set(rule["weights"]) - {"repeats"} == expected
    assert "score" in rule["confidence"]["weights"]


def test_references_may_be_columns_that_are_matched_by_id(wumbr):
    references = write_nbest("dev")
    others = [" ".join(reversed(line.split())) for line in references]
    write("other.ref", others)
    wumbr(f"{TUNE} --reference other.ref")
    expected = read_json("rule")["weights"]

    rows = [f"s{i}\t{a}\t{b}" for i, (a, b) in enumerate(zip(references, others, strict=True))]
    write("refs.tsv", rows)
    wumbr("tune dev --reference refs.tsv --reference-field 2,3 --output columns")
    assert read_json("columns")["weights"] == expected

    entries = (line.split(" ||| ") for line in Path("dev").read_text().splitlines())
    write("dev.tsv", [f"s{entry[0]}\t{entry[1]}" for entry in entries])
    write("reversed.tsv", rows[::-1])
    tune = "tune dev.tsv --id-field 1 --text-field 2 --reference-field 2"
    wumbr(f"{tune} --reference refs.tsv --output by_position")
    wumbr(f"{tune} --reference reversed.tsv --reference-id-field 1 --output by_id")
    assert read_json("by_id") == read_json("by_position")

    with pytest.raises(SystemExit, match="give --reference-field"):
        wumbr("tune dev --reference refs.tsv --output rule")
    with pytest.raises(SystemExit, match="--reference-id-field needs --reference-field"):
        wumbr(f"{TUNE} --reference-id-field 1")


def test_a_second_rule_weighs_a_scorer_among_the_best_of_a_first(wumbr, monkeypatch):
    references = write_nbest("dev")
    write("sources", references)  # so that a scorer can see what is right
    Path("peek.py").write_text(
        "def shared(candidates, source):\n"
        "    assert len(candidates) <= 3\n"
        "    return [len(set(each.split()) & set(source.split())) for each in candidates]\n"
    )
    monkeypatch.syspath_prepend(".")
    write_rule("first", {"score": 1.0})
    write("best", wumbr("rerank dev --rule first --nbest 3 --print nbest"))
    flags = "--source sources --features score,length,peek:shared"
    wumbr(f"tune best --reference dev.ref {flags} --output second")
    first, second = (
        wumbr("rerank dev --rule first"),
        wumbr("rerank best --source sources --rule second --features peek:shared"),
    )
    assert bleu(second, references) > bleu(first, references) + 1
    # The first rule is the second's baseline, in its choices and so in its length.
    baseline = read_json("second")["fit"]["scores"]["the top of the list"]
    assert baseline["bleu"] == round(bleu(first, references), 2)
    assert words(second) == pytest.approx(words(first), rel=0.01)


def edit_list(name, change):
    """`change` gets each line's number and its fields."""
    rows = [line.split(" ||| ") for line in Path(name).read_text().splitlines()]
    write(name, [" ||| ".join(change(number, row)) for number, row in enumerate(rows)])


@pytest.mark.parametrize("outlier", [-1000, -1e30])
def test_one_far_outlier_leaves_the_rule_about_the_same(wumbr, outlier):
    write_nbest("dev")
    wumbr(TUNE)
    clean = read_json("rule")
    spoiled = f"Good0= {outlier} Noise0= 0.5 0.5"
    edit_list("dev", lambda number, row: [*row[:2], spoiled, row[3]] if number == 100 else row)
    wumbr(TUNE)
    assert read_json("rule")["fit"]["fallback"] is None
    assert read_json("rule")["weights"]["Good0"] == pytest.approx(
        clean["weights"]["Good0"], rel=0.1
    )


def test_empty_top_hypotheses_do_not_set_the_length(wumbr):
    references = write_nbest("dev")
    expected = words(tops("dev"))
    edit_list("dev", lambda number, row: [row[0], "", *row[2:]] if number % 18 == 0 else row)
    wumbr(TUNE)
    outputs = wumbr("rerank dev --rule rule")
    assert all(outputs) and words(outputs) == pytest.approx(expected, rel=0.02)
    assert bleu(outputs, references) > bleu(wumbr("rerank dev"), references)


def test_no_metric_of_the_aim_falls_significantly(wumbr):
    """One rival has each word misspelled, which chrF forgives. The other has half of them right."""
    lines, references = [], [reference for reference, _ in noisy_lists(60, 0)]
    for number, reference in enumerate(references):
        own = reference.split()
        half, misspelled = own[:4] + ["x"] * (len(own) - 4), [f"{word}x" for word in own]
        for rank, text in enumerate((half, misspelled)):
            lines.append(f"{number} ||| {' '.join(text)} ||| Second0= {rank} ||| {-rank}")
    write("dev", lines), write("dev.ref", references)
    wumbr(f"{TUNE} --features Second0 --metric bleu:1,chrf:9")
    gains = read_json("rule")["fit"]["gains"]["the top of the list"]
    assert gains["aim"]["low"] > 0 > gains["bleu"]["high"]
    assert wumbr("rerank dev --rule rule") == [line.split(" ||| ")[1] for line in lines[::2]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"settings": {"estimator": "x"}}, 'rule: the setting "estimator" must be pooled or'),
        ({"settings": {"utility": "os:system"}}, "rule would import and call .* os:system"),
        ({"predictor": {"bleu": 1e308, "chrf": -1e308}}, 'rule: the weights under "confidence"'),
    ],
)
def test_a_bad_rule_is_blamed_on_its_file(wumbr, fields, message):
    write_nbest("dev", 3)
    with pytest.raises(SystemExit, match=f"^error: {message}"):
        wumbr("rerank dev --rule", write_rule("rule", {"bleu": 1}, **fields))
