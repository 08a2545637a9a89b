"""While decoding, metrics see the words of any script, and none of the model's own tokens."""

import json
import re
import shutil

import pytest
import torch
from decoding_rig import generate
from training_rig import WORDS

from fairseq_wumbr import WumbrError
from fairseq_wumbr.core.signature import parse_signature

SAMPLING = "--mbr-aggregation seq --sampling --beam 6 --nbest 6 --remove-bpe sentencepiece"


def respelled(corpus, checkpoint, folder, symbols):
    """The same data and model, with these symbols in place of its words."""
    data, new = shutil.copytree(corpus, folder / "data"), dict(zip(WORDS, symbols, strict=True))
    for path in [*data.glob("dict.*.txt"), *data.glob("test.src-tgt.*")]:
        text = re.sub(r"w\d+", lambda word: new[word[0]], path.read_text())
        path.write_text(text, encoding="utf-8")
    state = torch.load(checkpoint, weights_only=False)
    state.pop("wumbr_dictionaries", None)
    torch.save(state, folder / "model.pt")
    return data, folder / "model.pt"


def tokenizers(run):
    return {parse_signature(record["signature"])["tok"] for record in run.records}


@pytest.mark.parametrize(("first", "tokenizer"), [(0x4E00, "zh"), (0x0E01, "char")])
def test_the_dictionary_chooses_the_tokenizer(corpus, adam_checkpoint, tmp_path, first, tokenizer):
    letters = [chr(first + place) for place in range(len(WORDS))]
    model = respelled(corpus, adam_checkpoint, tmp_path, letters)

    def decode(flags):
        return generate(*model, f"{SAMPLING} {flags}", tmp_path / f"pool{flags}")

    default, shard = decode(""), decode("--num-shards 8 --shard-id 3")
    assert default.records == decode(f"--mbr-tokenize {tokenizer}").records
    assert default.outputs != decode("--mbr-tokenize 13a --seed 1").outputs
    assert tokenizers(default) == tokenizers(shard) == {tokenizer}


def test_a_mixed_dictionary_goes_by_the_languages_or_stops(corpus, adam_checkpoint, tmp_path):
    letters = [chr(0x4E00 + place) if place % 3 else f"x{place}" for place in range(len(WORDS))]
    data, model = respelled(corpus, adam_checkpoint, tmp_path, letters)
    with pytest.raises(WumbrError, match="give --mbr-tokenize zh"):
        generate(data, model, SAMPLING, tmp_path / "pool")
    for languages, expected in (
        ({"src": "en", "tgt": "zh"}, "zh"),
        ({"src": "zh", "tgt": "en"}, "13a"),
    ):
        for path in [*data.glob("dict.[st]*.txt"), *data.glob("test.src-tgt.*")]:
            name = re.sub("src|tgt", lambda side, to=languages: to[side[0]], path.name)
            shutil.copy(path, data / name)
        flags = f"{SAMPLING} -s {languages['src']} -t {languages['tgt']}"
        assert tokenizers(generate(data, model, flags, tmp_path / "pool")) == {expected}


def test_fillers_and_language_tags_are_dropped_before_gpt2_decodes(
    corpus, adam_checkpoint, tmp_path
):
    ids = [*map(str, range(len(WORDS) - 3)), "madeupword0000", "madeupword0001", "__de__"]
    model = respelled(corpus, adam_checkpoint, tmp_path, ids)
    encoder = {f"Ġ{chr(0x61 + place % 26)}{place}": place for place in range(len(WORDS))}
    (tmp_path / "encoder.json").write_text(json.dumps(encoder))
    (tmp_path / "vocab.bpe").write_text("#version\n")
    bpe = f"--bpe gpt2 --gpt2-encoder-json {tmp_path}/encoder.json"
    bpe += f" --gpt2-vocab-bpe {tmp_path}/vocab.bpe"
    # fairseq itself decodes each source and reference too, and would fail on these symbols.
    for path in model[0].glob("test.src-tgt.*"):
        path.write_text(re.sub(r"madeupword\d+|__de__", "0", path.read_text()))
    flags = "--mbr-aggregation seq --sampling --beam 20 --nbest 20 --mbr-nbest 20 --unkpen 99"
    stock = generate(*model, "--sampling --beam 20 --nbest 20", tmp_path / "none")
    assert "madeupword" in stock.printed
    run = generate(*model, f"{flags} {bpe}", tmp_path / "pool")
    texts = [each["text"] for record in run.records for each in record["hypotheses"]]
    assert all(re.fullmatch(r"( [a-z]\d+|<unk>)*", text) for text in texts) and any(texts)
