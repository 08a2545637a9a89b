"""Our options through `from_pretrained(...).translate(...)`."""

import sys

import pytest
from fairseq.models.transformer import TransformerModel
from harness import run
from training_rig import code_that_makes, edited

from fairseq_wumbr import WumbrError


def load(checkpoint, data, **options):
    return TransformerModel.from_pretrained(
        str(checkpoint.parent), checkpoint.name, str(data), **options
    )


@pytest.fixture(scope="module")
def hub(ivon_checkpoint, corpus):
    return load(ivon_checkpoint, corpus, max_len_b=12)


@pytest.fixture(scope="module")
def lines(corpus):
    return (corpus / "test.src-tgt.src").read_text().splitlines()


def test_options_count_in_either_call(hub, lines, generate, ivon_checkpoint, corpus):
    flags = "--mbr-aggregation seq --posterior-samples 2 --mbr-utility chrf --seed 4"
    expected = generate(f"{flags} --sampling --beam 5 --nbest 5").outputs
    ours = {"mbr_aggregation": "seq", "posterior_samples": 2, "mbr_utility": "chrf", "seed": 4}
    plain = hub.translate(lines)
    assert hub.translate(lines, sampling=True, **ours) == expected != plain
    assert hub.translate(lines) == plain
    loaded = load(ivon_checkpoint, corpus, max_len_b=12, **ours)
    assert loaded.translate(lines, sampling=True) == expected
    assert loaded.translate(lines[0], sampling=True) == expected[0]
    assert loaded.translate(lines, mbr_aggregation=None) == plain
    (best,) = loaded.generate(loaded.encode(lines[0]), sampling=True)
    assert (best["decision"].output, len(best["decision"].pool.hypotheses)) == (expected[0], 10)


def test_allowed_tokens(hub, lines):
    def allowed(sentence, tokens):
        return [4 + sentence, 5 + sentence, hub.tgt_dict.eos()]

    options = {"beam": 2, "prefix_allowed_tokens_fn": allowed}
    by_score = {"mbr_aggregation": "seq", "posterior_samples": 0, "mbr_utility": "none"}
    assert hub.translate(lines, **options, **by_score) == hub.translate(lines, **options)
    for number, text in enumerate(hub.translate(lines, **options, mbr_aggregation="seq")):
        assert text and set(text.split()) <= {f"w{number}", f"w{number + 1}"}


def test_a_multilingual_model_gets_its_tags_and_prints_none(trained, task_data):
    hub = load(trained("m2m"), task_data, source_lang="src", target_lang="same", max_len_b=8)
    options = {"mbr_aggregation": "tok", "beam": 2}
    (best,) = hub.generate(hub.encode("w1 w2 w3"), **options)
    assert hub.translate("w1 w2 w3", **options) == best["decision"].output != ""
    # The tag was searched, and has a probability.
    assert best["decision"].pool.hypotheses[0].logprob < best["positional_scores"].sum() - 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mbr_utility": "chrf"}, "mbr_utility has no effect without mbr_aggregation"),
        ({"mbr_aggregation": "all"}, "invalid choice: 'all'"),
        ({"mbr_aggregation": "seq", "mbr_utilty": "chrf"}, "mbr_utilty is no option"),
        ({"mbr_aggregation": "seq", "mbr_output": "pool"}, "mbr_output is no option"),
    ],
)
def test_no_option_is_ignored(hub, options, message):
    with pytest.raises(WumbrError, match=message):
        hub.translate("w1", **options)


@pytest.mark.parametrize("options", [{}, {"mbr_aggregation": "seq"}])
def test_a_checkpoint_runs_no_code(ivon_checkpoint, corpus, tmp_path, options):
    def poison(state):
        state["cfg"]["model"].adaptive_softmax_cutoff = code_that_makes(tmp_path / "ran")

    with pytest.raises(WumbrError, match=r"bad\.pt: its setting cfg\.model\.adaptive"):
        load(edited(ivon_checkpoint, tmp_path / "bad.pt", poison), corpus, **options)
    assert not (tmp_path / "ran").exists()


def test_an_unusable_checkpoint_is_named(ivon_checkpoint, corpus, tmp_path):
    (cut := tmp_path / "cut.pt").write_bytes(ivon_checkpoint.read_bytes()[:9999])
    bias = "decoder.layers.0.fc1.bias"
    short = edited(ivon_checkpoint, tmp_path / "short.pt", lambda state: state["model"].pop(bias))
    for path, message in ((cut, " is cut short"), (short, ": its weights do not fit")):
        with pytest.raises(WumbrError, match=f"{path}{message}"):
            load(path, corpus, mbr_aggregation="seq")


WITHOUT_THE_PLUGIN = """
import sys
from fairseq.models.transformer import TransformerModel
load, options = TransformerModel.from_pretrained, {"mbr_aggregation": "seq", "max_len_b": 3}
if sys.argv.pop() == "early":
    hub = load(*sys.argv[1:], **options)
    print(*hub.generate(hub.encode("w1"))[0])
else:
    load(*sys.argv[1:]).translate("w1", **options)
"""


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("early", "decision"),
        pytest.param("late", "import fairseq_wumbr before from_pretrained", marks=pytest.mark.slow),
    ],
)
def test_our_keywords_load_the_plugin(ivon_checkpoint, corpus, when, expected):
    words = ivon_checkpoint.parent, ivon_checkpoint.name, corpus, when
    done = run(sys.executable, "-c", WITHOUT_THE_PLUGIN, *words, check=False)
    assert expected in done.stdout + done.stderr.splitlines()[-1]
