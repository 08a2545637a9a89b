"""A checkpoint that fairseq is given runs no code, and one that it cannot use gets one line."""

import inspect
import sys
from argparse import Namespace
from collections import OrderedDict
from contextlib import suppress
from types import ModuleType

import pytest
import torch
from decoding_rig import generate
from fairseq import checkpoint_utils, utils
from training_rig import IVON, code_that_makes, edited, train

from fairseq_wumbr import Translator
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.loading import admit_checkpoint
from fairseq_wumbr.posterior.checkpoint import read_checkpoint
from fairseq_wumbr.posterior.shadow_weights import drop_shadows


def load(*paths):
    """What decoding does, without the second that hydra takes over its flags."""
    for path in paths:
        admit_checkpoint(str(path))
    return checkpoint_utils.load_model_ensemble([str(path) for path in paths])[0]


def with_settings(**settings):
    return lambda state: vars(state["cfg"]["model"]).update(settings)


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def poisoned(ivon_checkpoint, tmp_path, marker):
    poison = with_settings(adaptive_softmax_cutoff=code_that_makes(marker))
    return edited(ivon_checkpoint, tmp_path / "bad.pt", poison)


def test_stock_fairseq_runs_the_poisoned_setting(poisoned, marker):
    state = inspect.unwrap(checkpoint_utils.load_checkpoint_to_cpu)(str(poisoned))
    stock = inspect.unwrap(checkpoint_utils.load_model_ensemble_and_task)
    with suppress(Exception):  # afterwards, the weights do not fit
        stock([str(poisoned)], state=state)
    assert marker.exists()


@pytest.mark.parametrize("route", ["generate", "Translator", "fine-tune", "resume", "no MBR"])
def test_no_route_runs_it(corpus, poisoned, marker, tmp_path, route):
    routes = {
        "generate": lambda: generate(corpus, poisoned, "--mbr-aggregation seq", tmp_path / "pool"),
        "Translator": lambda: Translator(poisoned, corpus),
        "fine-tune": lambda: train(corpus, tmp_path, f"{IVON} --finetune-from-model {poisoned}"),
        "resume": lambda: train(corpus, tmp_path, f"{IVON} --restore-file {poisoned}"),
        "no MBR": lambda: checkpoint_utils.load_model_ensemble([str(poisoned)]),
    }
    with pytest.raises((WumbrError, SystemExit), match=r"bad\.pt: its setting cfg\.model\.adapt"):
        routes[route]()
    assert not marker.exists()


def test_a_checkpoint_that_another_one_names_is_checked_too(
    ivon_checkpoint, poisoned, marker, tmp_path
):
    nest = with_settings(
        _name="fconv_self_att", pretrained="True", pretrained_checkpoint=str(poisoned)
    )
    with pytest.raises(WumbrError, match=r"bad\.pt: its setting cfg\.model\.adaptive"):
        load(edited(ivon_checkpoint, tmp_path / "outer.pt", nest))
    assert not marker.exists()


def test_code_that_gets_to_eval_under_another_name_is_not_run(ivon_checkpoint, marker, tmp_path):
    """As in a third party's architecture, whose setting `cutoffs` we cannot know."""

    def give_defaults(args):
        args.adaptive_softmax_cutoff = args.cutoffs

    rename = with_settings(_name="theirs", cutoffs=code_that_makes(marker))
    path = edited(ivon_checkpoint, tmp_path / "bad.pt", rename)
    models = sys.modules["fairseq.models"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(models.ARCH_MODEL_REGISTRY, "theirs", models.MODEL_REGISTRY["transformer"])
        patch.setitem(models.ARCH_CONFIG_REGISTRY, "theirs", give_defaults)
        with pytest.raises(WumbrError, match=r"bad\.pt: one of its settings, .__import__"):
            load(path)
    assert not marker.exists()
    assert utils.eval_str_list("[2 ** 3]", int) == [8]  # the user's own flags are as free as before


def test_a_model_that_is_described_by_literals_loads(corpus, tmp_path):
    model = (
        "--arch fconv --encoder-layers [(8,3)]*2 --decoder-layers [(8,3)]+[(16,1)]"
        " --decoder-attention [True,False] --encoder-embed-dim 8 --decoder-embed-dim 8"
        " --decoder-out-embed-dim 8 --source-lang src --target-lang tgt --batch-size 8"
    )
    (loaded,) = load(train(corpus, tmp_path, f"{IVON} --max-update 1", model))
    assert len(loaded.encoder.convolutions) == 2
    assert [each is not None for each in loaded.decoder.attention] == [True, False]


def as_another_projects(state):
    weights = state["model"]
    state.clear()
    state.update(model=weights, step=7)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (as_another_projects, "is not a fairseq checkpoint: it has no 'cfg'"),
        (lambda state: state.pop("optimizer_history"), "it has no 'optimizer_history'"),
        (lambda state: state.pop("extra_state"), "it has no 'extra_state'"),
        (lambda state: state["cfg"].pop("model"), "missing or malformed entry"),
        (with_settings(_name="mamba"), "its architecture, 'mamba', is unknown"),
        (lambda state: state["model"].pop("decoder.layers.0.fc1.bias"), "Missing key.*fc1.bias"),
        (with_settings(decoder_ffn_embed_dim=8), "do not fit .*size mismatch for decoder"),
        (with_settings(encoder_embed_path="absent.vec"), "absent.vec.*--model-overrides"),
        (with_settings(decoder_ffn_embed_dim=10**16), "not enough memory for its model"),
    ],
)
def test_an_unusable_checkpoint_is_named_in_one_line(ivon_checkpoint, tmp_path, edit, message):
    with pytest.raises(WumbrError, match=rf"^\S*/bad\.pt[^\n]*{message}[^\n]*$"):
        load(ivon_checkpoint, edited(ivon_checkpoint, tmp_path / "bad.pt", edit))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (as_another_projects, "is not a fairseq checkpoint"),
        (lambda state: state["model"].pop("decoder.layers.0.fc1.bias"), "Missing key.*fc1.bias"),
        (lambda state: state["model"].pop("encoder.layers.0.fc1.bias"), "do not fit.*fc1.bias"),
    ],
)
def test_fine_tuning_names_it_too(corpus, adam_checkpoint, tmp_path, edit, message):
    path = edited(adam_checkpoint, tmp_path / "bad.pt", edit)
    with pytest.raises(SystemExit, match=f"^error: {path}.*{message}"):
        train(corpus, tmp_path, f"{IVON} --finetune-from-model {path} --max-update 1")


def weights_of_2019(weights):
    """Attention had one matrix for queries, keys and values, and the encoder a list of norms."""
    old = OrderedDict()
    for name, value in drop_shadows(weights).items():
        if ".q_proj." in name:
            parts = [weights[name.replace("q_proj", f"{each}_proj")] for each in "qkv"]
            old[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
        elif name.startswith("encoder.layers") and "layer_norm" in name:
            name = name.replace("self_attn_layer_norm", "layer_norms.0")
            old[name.replace("final_layer_norm", "layer_norms.1")] = value
        elif not any(part in name for part in ("k_proj", "v_proj", "output_projection")):
            old[name] = value
    return old


@pytest.fixture
def checkpoint_of_2019(adam_checkpoint, tmp_path):
    """The model of `adam_checkpoint`, laid out as in a file that fairseq 0.6.2 wrote."""
    module, meters = ModuleType("fairseq.meters"), OrderedDict()
    for name, fields in {
        "AverageMeter": {"val": 2.1, "avg": 2.1, "sum": torch.tensor(110.5), "count": 53},
        "TimeMeter": {"init": 0, "start": 1.5e9, "n": 0},
        "StopwatchMeter": {"sum": 8.5, "n": 282, "start_time": None},
    }.items():
        setattr(module, name, type(name, (), {"__module__": module.__name__}))
        meters[name] = getattr(module, name)()
        vars(meters[name]).update(fields)

    sizes = {"layers": 1, "embed_dim": 16, "ffn_embed_dim": 32, "attention_heads": 2}
    args = Namespace(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **{"arch": "transformer_wmt_en_de_big", "share_all_embeddings": True, "relu_dropout": 0.0},
        **{"task": "translation", "data": ["/their/data"], "raw_text": False, "user_dir": None},
        **{"left_pad_source": True, "max_sentences": 32, "ddp_backend": "c10d", "min_lr": 1e-9},
        **{"optimizer": "adam", "adam_betas": "(0.9, 0.98)", "lr_scheduler": "inverse_sqrt"},
        **{"criterion": "cross_entropy", "adaptive_softmax_cutoff": None, "lr": [0.005]},
    )
    history = {"criterion_name": "CrossEntropyCriterion", "optimizer_name": "FP16Optimizer"}
    state = {
        "args": args,
        "model": weights_of_2019(read_checkpoint(adam_checkpoint)["model"]),
        "optimizer_history": [history | {"lr_scheduler_state": {"best": 2.1}, "num_updates": 282}],
        "extra_state": {
            "train_iterator": {"epoch": 6, "iterations_in_epoch": 47},
            "train_meters": meters,
        },
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        torch.save(state, tmp_path / "model1.pt", _use_new_zipfile_serialization=False)
    assert b"fairseq.meters\nStopwatchMeter" in (tmp_path / "model1.pt").read_bytes()
    return tmp_path / "model1.pt"


def test_a_checkpoint_of_2019_can_be_fine_tuned(corpus, checkpoint_of_2019, tmp_path):
    flags = f"{IVON} --finetune-from-model {checkpoint_of_2019} --max-update 1"
    assert train(corpus, tmp_path, flags).exists()


def save_again(path):
    """As a script does that trusts the file, under a fairseq whose meters have moved."""
    state = checkpoint_utils._upgrade_state_dict(torch.load(path, weights_only=False))
    torch.save(state, path)
    assert b"fairseq.logging.meters\nStopwatchMeter" in path.read_bytes()


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_checkpoint_of_2019_decodes_as_the_same_weights_do_today(
    corpus, checkpoint_of_2019, adam_checkpoint, tmp_path, is_saved_again
):
    if is_saved_again:
        save_again(checkpoint_of_2019)
    # No method of fairseq's meters can run, since the file does not get those classes.
    meters = read_checkpoint(checkpoint_of_2019)["extra_state"]["train_meters"]
    assert {type(meter) for meter in meters.values()} == {Namespace}
    paths = [checkpoint_of_2019, adam_checkpoint]
    run = generate(corpus, paths, "--mbr-aggregation seq --beam 3", tmp_path / "pool.jsonl")
    for key in ("text", "logprob"):
        assert run.hypotheses(key, member=0) == run.hypotheses(key, member=1)
    assert [len(texts) for texts in run.hypotheses(member=0)] == [3] * 8
