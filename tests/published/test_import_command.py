"""What `wumbr import` reads, writes and refuses."""

import json
import os
import shutil
import sys

import pytest
import torch
from command_rig import wumbr
from harness import run
from published_rig import Original
from safetensors.torch import load_file, save_file

from fairseq_wumbr.published.imported_model import find_imported_model


@pytest.fixture
def copy_of(published, tmp_path):
    """A copy of a family's folder. Each keyword updates the JSON file of that name."""

    def copy(family, **updates):
        folder = shutil.copytree(published(family), tmp_path / "copy")
        for name, changes in updates.items():
            path = folder / f"{name}.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return folder

    return copy


def refusal(folder, *flags):
    """The error of importing `folder`, which must leave nothing behind."""
    before = set(folder.parent.iterdir())
    error = wumbr("import", folder, "--output", folder.parent / "new", *flags).error
    assert error and set(folder.parent.iterdir()) == before
    return error


def reimported(folder, *flags):
    assert not wumbr("import", folder, "--output", folder.parent / "new", *flags).error
    return folder.parent / "new"


def weights(folder):
    return torch.load(folder / "model.pt", mmap=True)["model"]


def take_weights(folder):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def write_shards(folder, tensors, file, save):
    stem, extension = file.split(".")
    shards = {name: f"{stem}-{place % 2}.{extension}" for place, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save(
            {name: each for name, each in tensors.items() if shards[name] == shard}, folder / shard
        )
    (folder / f"{file}.index.json").write_text(json.dumps({"weight_map": shards}))


@pytest.mark.parametrize("form", ["safetensors shards", "bin shards", "old bin in half precision"])
def test_each_form_of_the_weights(form, copy_of, imported):
    folder = copy_of("bart")
    tensors, expected = take_weights(folder), weights(imported("bart"))
    if form == "safetensors shards":
        write_shards(folder, tensors, "model.safetensors", save_file)
    elif form == "bin shards":
        write_shards(folder, tensors, "pytorch_model.bin", torch.save)
    else:  # as bart-large has them: without "model.", and with a copy of the table for each use
        old = {name.removeprefix("model."): each.half() for name, each in tensors.items()}
        for side in ("encoder", "decoder"):
            old[f"{side}.embed_tokens.weight"] = old["shared.weight"].clone()
            old[f"{side}.version"] = torch.tensor([2.0])
        torch.save(old, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
        expected = {name: each.half().float() for name, each in expected.items()}
    found = weights(reimported(folder))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    tables = [each for name, each in found.items() if "embed_tokens" in name or "output" in name]
    assert len(tables) == 3 and len({each.data_ptr() for each in tables}) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "model_type 't5'"),
        ({"model_type": "marian"}, "model_type 'marian'"),
        ({"model_type": "nllb-moe"}, "model_type 'nllb-moe'"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "its own code"),
        ({"architectures": ["BartForSequenceClassification"]}, "write no text"),
        ({"quantization_config": {"load_in_8bit": True}}, "quantised weights"),
        ({"activation_function": "silu"}, "activation_function 'silu'"),
        ({"pad_token_id": 0}, "pad_token_id 0"),
        ({"d_model": "wide"}, "d_model"),
    ],
    ids=str,
)
def test_another_architecture_is_refused_by_its_config_alone(changes, message, published, tmp_path):
    config = json.loads((published("bart") / "config.json").read_text())
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config | changes))
    assert message in refusal(tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("bart", "repetition_penalty", 1.2),
        ("bart", "bad_words_ids", [[7]]),
        ("bart", "do_sample", True),
        ("bart", "decoder_start_token_id", 0),
        ("nllb", "forced_bos_token_id", 7),
        ("fsmt", "eos_token_id", [2, 9]),
    ],
)
def test_a_setting_that_we_cannot_honour(family, name, value, copy_of, imported):
    folder = copy_of(family, generation_config={name: value})
    assert f"add --drop-setting {name}" in refusal(folder)
    kept = find_imported_model([reimported(folder, "--drop-setting", name)]).settings
    assert kept.generation == find_imported_model([imported(family)]).settings.generation


def test_an_older_model_has_its_settings_in_its_config(copy_of):
    old = {"force_bos_token_to_be_generated": True, "max_length": 62, "min_length": 11}
    folder = copy_of("bart", config=old)
    (folder / "generation_config.json").unlink()
    settings = find_imported_model([reimported(folder)]).settings
    assert settings.forced_first == "<s>"
    assert (settings.generation.min_len, settings.generation.max_len_b) == (10, 60)


@pytest.mark.parametrize(
    ("family", "setting"), [("mbart", "decoder_start_token_id"), ("mbart50", "forced_bos_token_id")]
)
def test_a_model_may_name_its_target_language(family, setting, copy_of, published):
    tokens = json.loads((published(family) / "tokenizer.json").read_text())["added_tokens"]
    (tag,) = (each["id"] for each in tokens if each["content"] == "ro_RO")
    model = find_imported_model([reimported(copy_of(family, generation_config={setting: tag}))])
    assert model.languages("en_XX", None) == ("en_XX", "ro_RO")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors["final_logits_bias"].add_(1), "final_logits_bias"),
        (lambda tensors: tensors.pop("model.decoder.layers.1.fc1.bias"), "layers.1.fc1.bias"),
        (lambda tensors: tensors.update(adapter=torch.ones(2)), "the weight adapter"),
        (
            lambda tensors: tensors.update({"lm_head.weight": -tensors["model.shared.weight"]}),
            "tie_word_embeddings",
        ),
    ],
)
def test_weights_that_fairseq_cannot_express(change, message, copy_of):
    folder = copy_of("mbart")
    tensors = take_weights(folder)
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    assert message in refusal(folder)


def test_positions_that_are_no_longer_sinusoids(copy_of):
    folder = copy_of("fsmt")
    tensors = take_weights(folder)
    tensors["model.decoder.embed_positions.weight"][5] += 0.1
    save_file(tensors, folder / "model.safetensors")
    assert "changed the fixed sinusoids" in refusal(folder)


def test_a_pickle_is_not_run(copy_of, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copy_of("bart")
    torch.save(take_weights(folder) | {"extra": MakesFolder()}, folder / "pytorch_model.bin")
    assert "pytorch_model.bin" in refusal(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{}/outside.safetensors"])
def test_a_shard_must_lie_beside_its_index(shard, copy_of, tmp_path):
    folder = copy_of("bart")
    tensors = take_weights(folder)
    save_file(tensors, tmp_path / "outside.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, shard.format(tmp_path))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "is not a file beside it" in refusal(folder)


@pytest.mark.parametrize(
    ("family", "file"),
    [
        ("bart", "config.json"),
        ("bart", "tokenizer.json"),
        ("bart", "model.safetensors"),
        ("m2m100", "sentencepiece.bpe.model"),
        ("fsmt", "vocab-tgt.json"),
    ],
)
def test_a_file_that_is_cut_short_is_named(family, file, copy_of):
    path = copy_of(family) / file
    path.write_bytes(path.read_bytes()[:101])
    assert f"cannot read {file}" in refusal(path.parent)


def test_a_tokenizer_that_does_not_fit(copy_of):
    folder = copy_of("nllb", config={"vocab_size": 30})
    assert "its config.json only 30" in refusal(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    assert "the tokenizer BertTokenizer" in refusal(folder)


def test_no_folder_is_overwritten(published, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    assert "exists already" in wumbr("import", published("bart"), "--output", tmp_path).error
    assert [each.name for each in tmp_path.iterdir()] == ["notes.txt"]
    assert "is not a folder" in refusal(tmp_path / "missing")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "working directory" in wumbr("import", published("bart"), "--output", ".").error


STOCK = """
import sys
from fairseq.models.transformer import TransformerModel
folder = sys.argv[1]
files = {"gpt2_encoder_json": f"{folder}/encoder.json", "gpt2_vocab_bpe": f"{folder}/vocab.bpe"}
hub = TransformerModel.from_pretrained(folder, bpe="gpt2", **files)
print(hub.encode(sys.argv[2]).tolist(), len(hub.generate(hub.encode("a dog"), beam=2, max_len_b=4)))
assert not {"fairseq_wumbr", "transformers"} & sys.modules.keys()
"""


def test_stock_fairseq_loads_the_folder_without_us_or_transformers(published, imported):
    ids = Original(published("bart")).ids("the café")[1:]  # fairseq's plain task adds no <s>
    assert run(sys.executable, "-c", STOCK, imported("bart"), "the café").stdout.endswith(
        f"{ids} 2\n"
    )
