"""A long source's translation is whole, or the job stops."""

import shutil

import pytest
from decoding_rig import generate as generate_in_process
from fairseq.models.transformer import TransformerModel
from training_rig import edited

from fairseq_wumbr import Translator, WumbrError

SHORT, LONG = "w1 w2", "w1 w2 w3 " * 40
GREEDY = "--mbr-aggregation seq --mbr-utility none --beam 1"


@pytest.fixture(scope="module")
def endless(adam_checkpoint, tmp_path_factory):
    """A model that never ends a sentence by itself, and has positions for 230 tokens."""

    def change(state):
        state["cfg"]["model"].max_target_positions = 230
        weights = state["model"]
        # Every step gives the longest embedding, whose token therefore has the highest logit.
        table = weights["decoder.embed_tokens.weight"]
        table[9] *= 10
        weights["decoder.layers.0.final_layer_norm.weight"].zero_()
        weights["decoder.layers.0.final_layer_norm.bias"].copy_(table[9] / 10)

    return edited(adam_checkpoint, tmp_path_factory.mktemp("endless") / "model.pt", change)


@pytest.fixture
def generate(corpus, endless, tmp_path):
    def run(flags, sources):
        data = shutil.copytree(corpus, tmp_path / "data", dirs_exist_ok=True)
        for side in ("src", "tgt"):
            (data / f"test.src-tgt.{side}").write_text("".join(f"{line}\n" for line in sources))
        return generate_in_process(data, endless, flags, tmp_path / "pool.jsonl")

    return run


@pytest.mark.parametrize("decoder", ["auto", pytest.param("stock", marks=pytest.mark.slow)])
def test_a_long_source_goes_past_the_default_limit(generate, decoder):
    sources = [SHORT, "w1 " * 60]
    run = generate(f"{GREEDY} --max-len-b 200 --mbr-decoder {decoder}", sources)
    assert [len(text.split()) for text in run.outputs] == [200, 229]
    assert run.outputs[1] == generate("--beam 1 --max-len-b 400", sources).outputs[1]


def test_a_command_stops_at_a_cut_translation_or_skips_it(generate):
    flags = f"{GREEDY} --max-len-b 210"
    with pytest.raises(WumbrError, match=r"line 2 is so long .* at 210 tokens; .* --max-len-b, or"):
        generate(flags, [SHORT, LONG])
    run = generate(f"{flags} --skip-invalid-size-inputs-valid-test", [SHORT, LONG])
    assert [bool(text) for text in run.outputs] == [True, False]
    assert [record.get("skipped", False) for record in run.records] == [False, True]
    assert len(generate(f"{GREEDY} --max-len-b 20", [LONG]).outputs[0].split()) == 20


def test_python_stops_at_the_models_limit(endless, corpus):
    message = r"\[1\] is so long that .* at 229 tokens, which is the model's limit"
    translator = Translator(endless, corpus, beam=1, flags=["--mbr-utility=none", "--cpu"])
    with pytest.raises(WumbrError, match=f"sources{message}"):
        translator.translate([SHORT, LONG])
    hub = TransformerModel.from_pretrained(str(endless.parent), endless.name, str(corpus))
    with pytest.raises(WumbrError, match=f"sentences{message}"):
        hub.translate([SHORT, LONG], beam=1, mbr_aggregation="seq", mbr_utility="none")
