"""An imported model computes what transformers computes with the published one."""

import json
import shutil

import pytest
import torch
from command_rig import wumbr
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from published_rig import FAMILIES, SOURCE_WORDS, Original, publish, sentences

from fairseq_wumbr import Translator
from fairseq_wumbr.published.imported_model import find_imported_model
from fairseq_wumbr.published.tokenizer import Tokenizer

SOURCES = [each for each in sentences(SOURCE_WORDS, 9, seed=1) if "<s>" not in each]
ODD_TEXTS = [
    " the  dog\truns ",
    "Anna’s „café“ – ５０％… isn't well-known; a&b <c> [d] | e",
    "猫が走る。 😀 cafe\u0301\u00a0\u200bhouse",
    "",
]
SPECIAL_TOKENS = "the </s> dog <mask> <pad><unk> de_DE deu_Latn __de__ runs"


def language_flags(family):
    languages = FAMILIES[family].languages
    return ["-s", languages[0], "-t", languages[1]] if languages else []


def our_ids(folder, languages, text):
    model = find_imported_model([folder])
    languages = model.languages(*(languages or (None, None)))
    tags, dictionary = model.tags(*languages), Dictionary.load(str(folder / "dict.source.txt"))
    pieces = Tokenizer(model, *languages).symbols(text)
    return list(map(dictionary.index, [*tags.before_source, *pieces, "</s>", *tags.after_source]))


def assert_same_ids(folder, original, languages, texts):
    for text in texts:
        assert our_ids(folder, languages, text) == original.ids(text), text


def assert_same_greedy_search(folder, original, flags, sources=SOURCES):
    """Compares the text, the search's own score, and that of forced scoring."""
    flags = [*flags, "--mbr-features", "ensemble_logprob"]
    results = Translator(folder, beam=1, flags=flags).translate(sources)
    for source, result in zip(sources, results, strict=True):
        tokens, (found,) = original.generate(source), result.pool.hypotheses
        assert " ".join(found.text.split()) == original.text(tokens)
        expected = pytest.approx(original.logprob(source, tokens), abs=2e-3)
        assert (found.logprob, found.features["ensemble_logprob"]) == (expected, expected)
    assert len({each.output for each in results}) > 1, "the model ignores its source"


@pytest.mark.parametrize("family", FAMILIES)
def test_token_ids(family, published, imported):
    languages = FAMILIES[family].languages
    original = Original(published(family), languages)
    assert_same_ids(imported(family), original, languages, SOURCES + ODD_TEXTS)
    # transformers' own tokenizers in Python follow this option for every special token.
    as_text = Original(published(family), languages, split_special_tokens=True, use_fast=False)
    assert_same_ids(imported(family), as_text, languages, [SPECIAL_TOKENS])


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_output_and_scores(family, published, imported):
    original = Original(published(family), FAMILIES[family].languages)
    assert_same_greedy_search(imported(family), original, language_flags(family))


@pytest.mark.parametrize("family", ["bart", "mbart", "nllb", "fsmt"])
def test_fairseqs_own_model_gives_the_same_distributions(family, published, imported):
    folder, original = imported(family), Original(published(family), FAMILIES[family].languages)
    (model,), _ = checkpoint_utils.load_model_ensemble(
        [f"{folder}/model.pt"], {"data": str(folder)}
    )
    source, tokens = torch.tensor([original.ids(SOURCES[0])]), original.generate(SOURCES[0])
    model.eval()
    logits, _ = model(source, torch.tensor([source.shape[1]]), torch.tensor([tokens]))
    expected = original.distributions(SOURCES[0], tokens)
    torch.testing.assert_close(logits[0].log_softmax(-1), expected, atol=1e-4, rtol=1e-4)


def reimported(folder, tmp_path):
    result = wumbr("import", folder, "--output", tmp_path / "imported")
    assert not result.error
    return tmp_path / "imported"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bart", {"forced_bos_token_id": None, "activation_function": "gelu_new", "min_length": 0}),
        ("mbart50", {"tie_word_embeddings": False, "no_repeat_ngram_size": 2}),
    ],
)
def test_other_configurations(family, changes, tmp_path):
    folder = publish(family, tmp_path / "published", max_length=12, **changes)
    original = Original(folder, FAMILIES[family].languages)
    assert_same_greedy_search(reimported(folder, tmp_path), original, language_flags(family))


@pytest.mark.parametrize(
    "lengths",
    [{"min_length": 5}, {"min_new_tokens": 5, "max_new_tokens": 5}, {"max_length": 3}],
    ids=str,
)
def test_the_limits_of_a_model_that_wants_to_end(lengths, published, tmp_path):
    original = Original(published("nllb"), FAMILIES["nllb"].languages)
    with torch.no_grad():
        original.model.model.decoder.layer_norm.bias += 9 * original.model.lm_head.weight[2]
    original.model.generation_config.update(**{"min_length": 4} | lengths)
    original.model.generation_config.min_length -= "max_length" in lengths
    folder = shutil.copytree(published("nllb"), tmp_path / "published")
    original.model.save_pretrained(folder)
    translator = Translator(reimported(folder, tmp_path), beam=1, flags=language_flags("nllb"))
    (found,) = translator.translate(SOURCES[:1])[0].pool.hypotheses
    tokens = original.generate(SOURCES[0])
    assert found.logprob == pytest.approx(original.logprob(SOURCES[0], tokens), abs=2e-3)
    assert round(found.logprob / found.score) == len(tokens) - (tokens[-1] == 2)


def test_a_beams_scores_are_transformers_length_penalty(published, tmp_path):
    """For an output that ends by itself, under a penalty of 2 and with a forced first token."""
    original = Original(published("bart"))
    with torch.no_grad():
        end = original.model.lm_head.weight[2].mul_(8)  # so that the bias favours it alone
        original.model.model.decoder.layers[-1].final_layer_norm.bias += 25 * end / end.dot(end)
    folder = shutil.copytree(published("bart"), tmp_path / "published")
    original.model.save_pretrained(folder)
    source = torch.tensor([original.ids(SOURCES[0])])
    theirs = original.model.generate(source, return_dict_in_generate=True, output_scores=True)
    assert theirs.sequences.shape[1] < original.model.generation_config.max_length
    (result,) = Translator(reimported(folder, tmp_path), beam=4).translate(SOURCES[:1])
    best = result.pool.hypotheses[0]
    assert " ".join(best.text.split()) == original.text(theirs.sequences[0])
    assert best.score == pytest.approx(theirs.sequences_scores.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "left_out"),
    [
        ("bart", ["tokenizer.json"]),
        ("bart", ["vocab.json", "merges.txt", "tokenizer_config.json"]),
        ("mbart", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]),
        ("mbart50", ["sentencepiece.bpe.model"]),
        ("nllb", ["sentencepiece.bpe.model"]),
        ("nllb", ["tokenizer.json"]),
    ],
)
def test_a_repository_with_fewer_tokenizer_files(family, left_out, published, imported, tmp_path):
    folder = tmp_path / "published"
    shutil.copytree(published(family), folder, ignore=shutil.ignore_patterns(*left_out))
    ours, languages = reimported(folder, tmp_path), FAMILIES[family].languages
    for name in ("dict.source.txt", "dict.target.txt"):
        assert (ours / name).read_text() == (imported(family) / name).read_text()
    assert_same_ids(ours, Original(published(family), languages), languages, SOURCES + ODD_TEXTS)
    expected = our_ids(imported(family), languages, SPECIAL_TOKENS)
    assert our_ids(ours, languages, SPECIAL_TOKENS) == expected


def test_a_language_and_a_word_that_fine_tuning_added(published, tmp_path):
    original, folder = Original(published("nllb")), tmp_path / "published"
    original.tokenizer.add_special_tokens({"additional_special_tokens": ["tyv_Cyrl"]}, False)
    original.tokenizer.add_tokens(["dogcat"])
    original.tokenizer.save_pretrained(folder)
    original.model.save_pretrained(folder)  # its two spare rows serve them
    languages = "tyv_Cyrl", "eng_Latn"
    ours = reimported(folder, tmp_path)
    assert_same_ids(ours, Original(folder, languages), languages, ["the dogcat runs"])


def test_config_json_overrules_settings_that_were_derived_from_it(published, tmp_path):
    folder = shutil.copytree(published("nllb"), tmp_path / "published")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_length": 7}))
    original = Original(folder, FAMILIES["nllb"].languages)
    assert len(original.generate(SOURCES[0])) == 7
    assert_same_greedy_search(reimported(folder, tmp_path), original, language_flags("nllb"))


def test_lower_casing(published, tmp_path):
    folder = shutil.copytree(published("fsmt"), tmp_path / "published")
    options = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(options | {"do_lower_case": True}))
    assert_same_ids(reimported(folder, tmp_path), Original(folder), (), ["The DOG, Anna"])


ARTICLES = [
    "The city council voted on Monday to close the old harbour bridge to cars from next spring. "
    "Engineers found deep cracks in two of its five arches, and repairs would cost €40 million. "
    "Cyclists and pedestrians may still cross. Shop owners in the Altstadt said that they fear for "
    "their trade, and a café owner, Zoë Müller, has started a petition with 3,000 signatures.",
    "A rare snow leopard has been filmed with three cubs in the mountains of northern Nepal. "
    'Researchers set 60 cameras over two winters. "We had almost given up," said the leader of the '
    "survey. Fewer than 500 of the cats are thought to live in the country.",
]


@pytest.mark.slow
def test_the_published_bart_large_cnn(tmp_path):
    name = "facebook/bart-large-cnn"
    folder, original = reimported(name, tmp_path), Original(name)
    assert_same_ids(folder, original, (), ARTICLES + ODD_TEXTS)
    assert_same_greedy_search(folder, original, ["--mbr-reference-samples", "1"], ARTICLES)
