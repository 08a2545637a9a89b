"""Settings that fairseq would give to `eval` are refused when the checkpoint is read."""

import ast
import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import fairseq
import pytest
from fairseq.models import ARCH_CONFIG_REGISTRY
from omegaconf import OmegaConf
from training_rig import code_that_makes, edited

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.posterior.checkpoint import load_posterior
from fairseq_wumbr.posterior.stored_settings import (
    EVALUATED,
    EVALUATED_ENDING,
    check_settings,
    is_literal,
)

CODE = "print('ran') or [8]"


@pytest.mark.parametrize(
    "value",
    [
        *(None, 6, True, [8, 16], "", "True", "8,16", " (0.9, 0.98)", "-1e-3", "{'name': 'a'}"),
        "[(512, 3)] * 9 + 2 * [(1024, 3)]",
    ],
)
def test_literals(value):
    assert is_literal(value)


@pytest.mark.parametrize(
    "value",
    [
        *(CODE, "os", "().__class__", "[x for x in [1]]", "[f'{1}']", "{**{}}", "[1][0]", "[8"),
        *("9 ** 9 ** 9", "[0] * 10000 * 10000", "['a' * 10000] * 2", "(" * 5000, "[8]\0"),
        *(repr(CODE), r"['\x41']", "['${a}']", b"[8]", bytearray(b"[8]"), [b"[8]"]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_no_small_literal(value):
    assert not is_literal(value)


def with_attribute(name, value):
    table = OmegaConf.create({})
    vars(table)[name] = value
    return table


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"args": Namespace(decoder_layers=CODE)}, "args.decoder_layers is not"),
        ({"cfg": {"model": {"encoder": {"xformers_att_config": CODE}}}}, "encoder.xformers_att"),
        ({"cfg": {"model": Namespace(w2v_args=Namespace(conv_feature_layers=CODE))}}, "w2v_args"),
        ({"cfg": OmegaConf.create({"task": {"left_pad_source": CODE}})}, "cfg.task.left_pad"),
        ({"cfg": with_attribute("pretrained", CODE)}, "cfg.pretrained is not"),
        ({"cfg": {"model": {"downsample": "${a}"}, "a": CODE}}, "downsample is not"),
        ({"cfg": {"model": {"downsample": "torch.onnx"}}}, "downsample is not"),
        ({"cfg": {"model": {"dropout": "${eval:1}"}}}, "dropout has a ${...}"),
        ({"args": Namespace(lr="['$' '{eval:1}']")}, "args.lr has a ${...}"),
        ({"cfg": {"task": {"mbr_utility": "os:system"}}}, "mbr_utility is an option of decoding"),
        ({"cfg": f"model: {{decoder_layers: {CODE}}}"}, "cfg is not a table"),
        ({"cfg": {"decoder_layers": endless()}}, "has more than 1,000,000 entries"),
    ],
)
def test_a_setting_is_found_wherever_it_is(state, message):
    with pytest.raises(WumbrError, match=re.escape(message)):
        check_settings(state)


def test_harmless_settings_pass():
    settings = {"pretrained": "/models/bert.pt", "downsample": "max-pool", "note": CODE}
    check_settings({"cfg": {"model": settings | {"tpu": "${common.tpu}"}}})


def test_the_defaults_of_every_stock_architecture_pass():
    evaluated = set()
    for give_defaults in ARCH_CONFIG_REGISTRY.values():
        args = Namespace()
        with suppress(AttributeError):  # some need a flag, and have set the rest by then
            give_defaults(args)
        check_settings({"args": args})
        evaluated |= EVALUATED & vars(args).keys()
    assert len(evaluated) >= 10


def test_the_list_has_each_setting_that_this_fairseq_evaluates():
    evaluator = re.compile(r"eval|(\w+\.)?eval_(bool|str_list|str_dict)")
    found = set()
    for path in Path(fairseq.__path__[0]).rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "examples" in path.parts or not re.search(r"(?<![.\w])eval\(|eval_(str|bool)", source):
            continue
        for node in ast.walk(ast.parse(source)):
            is_call = isinstance(node, ast.Call) and node.args
            if is_call and evaluator.fullmatch(ast.unparse(node.func)):
                found.add(re.findall(r"\w+", ast.unparse(node.args[0]))[-1])
    # Arguments of the helpers and of argparse's converters, and a line of a data manifest.
    not_settings = {"x", "uf", "strip"}
    assert found - not_settings == EVALUATED | {EVALUATED_ENDING}


def test_reading_a_posterior_refuses_such_a_file(ivon_checkpoint, tmp_path):
    def poison(state):
        state["cfg"]["model"].adaptive_softmax_cutoff = code_that_makes(tmp_path / "ran")

    with pytest.raises(WumbrError, match=r"bad\.pt: its setting cfg\.model\.adaptive_softmax_cut"):
        load_posterior(edited(ivon_checkpoint, tmp_path / "bad.pt", poison))
