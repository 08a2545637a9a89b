"""Tiny files in the layouts of fairseq's own releases of NLLB-200 and mBART-50."""

import math
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from command_rig import write, wumbr
from decoding_rig import run_generate
from fairseq.models.transformer import TransformerModel
from task_rig import LAYERS, MANY, RECIPES
from training_rig import IVON, edited, train

from fairseq_wumbr import Translator, WumbrError
from fairseq_wumbr.core.cleaning import model_tokens
from fairseq_wumbr.posterior.checkpoint import read_checkpoint
from fairseq_wumbr.posterior.shadow_weights import drop_shadows

TASK = "--task translation_multi_simple_epoch --encoder-langtok src --decoder-langtok"
SEARCH = "-s src -t same --beam 3 --max-len-b 8 --cpu"
DATA_TAGS = ["<MINED_DATA>", "<MMT_BT_DATA>", "<SMT_BT_DATA>"]
# Some of what only fairseq's branch `nllb` knows, and how that branch trained.
NLLB_SETTINGS = {
    "add_data_source_prefix_tags": True,
    "add_ssl_task_tokens": False,
    "finetune_dict_specs": None,
    "enable_m2m_validation": True,
    "moe_freq": 0,
    "encoder_moe_freq": 0,
    "alternate_decoder_ffn_embed_dim": 0,
    "use_stable_embedding": False,
    "checkpoint_activations": True,
    "ddp_backend": "fully_sharded",
    "memory_efficient_fp16": True,
    "data": "/their/data_bin/shard000:/their/data_bin/shard001",
}


def published(checkpoint):
    """The state of `checkpoint` in half precision, without anything that our training adds."""
    state = read_checkpoint(checkpoint)
    return {
        "args": None,
        "cfg": state["cfg"] | {"optimizer": {"_name": "adam", "fp16_adam_stats": True}},
        "model": {name: value.half() for name, value in drop_shadows(state["model"]).items()},
        "optimizer_history": [state["optimizer_history"][-1] | {"optimizer_name": "FP16Optimizer"}],
        "extra_state": {"train_iterator": {"epoch": 3, "iterations_in_epoch": 0}},
    }


@pytest.fixture(scope="module")
def nllb(trained, task_data, tmp_path_factory):
    """A folder with the release's checkpoint and dictionary, which holds no tags."""
    state, folder = published(trained("m2m")), tmp_path_factory.mktemp("nllb")
    for name, table in state["model"].items():
        if "embed_tokens" in name or "output_projection" in name:
            state["model"][name] = torch.cat([table, -table[4:7]])
    for group in ("task", "model"):
        vars(state["cfg"][group]).update(NLLB_SETTINGS)
    state["cfg"]["common"]["use_tutel_moe"] = False
    state["cfg"]["common_eval"]["is_moe"] = False
    torch.save(state, folder / "checkpoint.pt")
    shutil.copy(task_data / "dict.src.txt", folder / "dictionary.txt")
    return folder


@pytest.fixture
def decode(task_data, tmp_path):
    def run(path, flags):
        words = f"{task_data} --path {path} --dataset-impl mmap --num-workers 0 {SEARCH} {flags}"
        return run_generate(words.split(), tmp_path / "pool.jsonl")

    return run


def stock_scores(run):
    return [float(score) * math.log(2) for score, _ in run.lines("H")]


@pytest.fixture
def nllb_scores(nllb, decode, tmp_path):
    """Those of stock fairseq's search, given a dictionary that spells out every tag."""
    tags = ["__src__", "__rev__", "__same__", *DATA_TAGS]
    whole = tmp_path / "whole.txt"
    whole.write_text((nllb / "dictionary.txt").read_text() + "".join(f"{t} 1\n" for t in tags))
    flags = f"{TASK} --lang-pairs src-same --fixed-dictionary {whole} --nbest 3"
    return stock_scores(decode(nllb / "checkpoint.pt", flags))


@pytest.mark.parametrize(
    "flags",
    [
        "",
        # As the branch `nllb` takes them.
        "--langs src,rev,same --lang-pairs src-same --add-data-source-prefix-tags"
        " --fixed-dictionary {}/dictionary.txt",
    ],
)
def test_nllb_decodes(nllb, decode, nllb_scores, logs, flags):
    run = decode(nllb / "checkpoint.pt", f"{TASK} --mbr-aggregation seq {flags.format(nllb)}")
    np.testing.assert_allclose(np.ravel(run.hypotheses("score")), nllb_scores, atol=1e-4)
    assert "decoding with the fast decoder" in logs.text


def test_nllb_decodes_from_python(nllb, nllb_scores, task_data):
    sources = (task_data / "test.txt").read_text().splitlines()
    results = Translator(nllb, flags=SEARCH.split()).translate(sources)
    scores = [each.score for result in results for each in result.pool.hypotheses]
    np.testing.assert_allclose(scores, nllb_scores, atol=1e-4)

    dictionary = str(nllb / "dictionary.txt")
    hub = TransformerModel.from_pretrained(
        str(nllb),
        "checkpoint.pt",
        fixed_dictionary=dictionary,
        source_lang="src",
        target_lang="same",
    )
    assert hub.tgt_dict.symbols[-4:] == ["__same__", *DATA_TAGS]


def test_data_tags_are_not_text():
    assert model_tokens(["<b>", "__deu_Latn__", *DATA_TAGS], [1] * 5) == {1, 2, 3, 4}


@pytest.mark.parametrize(
    ("langs", "message"),
    [
        ("rev,same,src", "in another order; give --langs src,rev,same"),
        ("src,same", "dictionary of 30 symbols, .* has 29; .* --langs"),
        ("src,rev,same,a,b,c", "dictionary of 30 symbols, .* has 33; .* --langs"),
    ],
)
def test_other_languages_than_nllbs_are_refused(nllb, decode, langs, message):
    flags = f"{TASK} --mbr-aggregation seq --fixed-dictionary {nllb}/dictionary.txt --langs {langs}"
    with pytest.raises(WumbrError, match=message):
        decode(nllb / "checkpoint.pt", flags)


def test_a_mixture_of_experts_is_refused(nllb, decode, tmp_path):
    gate = {"decoder.layers.0.moe_layer.gate.wg.weight": torch.zeros(128, 16)}
    path = edited(nllb / "checkpoint.pt", tmp_path / "moe.pt", lambda s: s["model"].update(gate))
    with pytest.raises(WumbrError, match=r"moe\.pt is a mixture of experts"):
        decode(path, f"{TASK} --mbr-aggregation seq")


def test_nllb_can_be_fine_tuned(nllb, task_data, decode, tmp_path):
    model = f"{RECIPES['m2m'].both} {RECIPES['m2m'].training} {LAYERS}"
    flags = f"{IVON} --finetune-from-model {nllb}/checkpoint.pt --max-update 1 --disable-validation"
    with pytest.raises(SystemExit, match="add --add-data-source-prefix-tags"):
        train(task_data, tmp_path, flags, model)
    model += " --add-data-source-prefix-tags"
    with pytest.raises(SystemExit, match="another order; give --langs src,rev,same"):
        train(task_data, tmp_path, flags, model.replace("src,rev,same", "rev,same,src"))
    run = decode(train(task_data, tmp_path, flags, model), f"{TASK} --mbr-aggregation seq")
    assert len(run.outputs) == 6


def mbart50(trained, path, arch):
    """Its settings are one flat `args`. Its table keeps the row of <mask>, unlike its task."""
    state = published(trained("mbart"))
    settings = vars(state.pop("cfg")["model"]) | {
        "arch": arch,
        "task": "translation_multi_simple_epoch",
        "encoder_langtok": "src",
        "decoder_langtok": True,
        "langs": None,
        "lang_dict": "/their/ML50_langs.txt",
        "optimizer": "adam",
    }
    for name in ("_name", "no_scale_embedding"):  # the architecture must supply the second
        del settings[name]
    torch.save(state | {"args": Namespace(**settings)}, path)
    return path


def test_mbart50_decodes_as_mbart_large(trained, decode, tmp_path, logs):
    flags = f"{MANY} --encoder-langtok src --decoder-langtok"
    stock = decode(mbart50(trained, tmp_path / "nn.pt", "mbart_large"), f"{flags} --nbest 3")
    path = mbart50(trained, tmp_path / "1n.pt", "denoising_large")
    run = decode(path, f"{flags} --mbr-aggregation seq")
    np.testing.assert_allclose(np.ravel(run.hypotheses("score")), stock_scores(stock), atol=1e-4)
    assert "decoding with the fast decoder" in logs.text


def test_a_resumed_job_must_keep_its_target_language(nllb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("in", [*["w1 w2"] * 33, "w1 " * 2000])
    flags = "in -s src --max-len-b 4 --beam 2 --output pool --resume"
    job = "translate", nllb, *flags.split()
    assert "line 34" in wumbr(*job, "-t", "same").error
    assert "--target-lang was" in wumbr(*job, "-t", "rev", "--keep-skipped").error


def test_languages_come_from_the_pairs_if_training_listed_none(nllb, tmp_path):
    def with_settings(name, **settings):
        def change(state):
            vars(state["cfg"]["task"]).update(settings)

        path = edited(nllb / "checkpoint.pt", tmp_path / name, change)
        return Translator(path, nllb, flags=SEARCH.split()).translate(["w1 w2"])[0].pool

    listed = with_settings("listed.pt", langs=["rev", "same", "src"])
    assert with_settings("pairs.pt", langs=None, lang_pairs="src-rev,src-same") == listed
