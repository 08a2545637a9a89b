"""The script that writes a pool file, against the library's own forward pass."""

import json
import runpy
import sys

import pytest
import torch
from harness import ROOT

from fairseq_wumbr import WumbrError
from fairseq_wumbr.formats.pool_file import read_pool_file

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SCRIPT = str(ROOT / "examples/huggingface/write_pool.py")
WORDS = ["<pad>", "</s>", "a", "b", "c", "d"]
SOURCES = ["a", "b c d a", "d d"]


def word_tokenizer(**options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", **options)


def tiny_t5(folder):
    """Returns a function that gives the mean loss of a target's tokens, given a source's."""
    tokenizer = word_tokenizer(pad_token="<pad>", model_input_names=["input_ids", "attention_mask"])
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.generation_config.suppress_tokens = [0]  # padding would be lost from the text
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda source, target: model(torch.tensor([source]), labels=torch.tensor([target])).loss


def tiny_llm(folder):
    """The same for a Llama with no padding token, whose template puts "c d" after the source."""
    template = "{{ messages[0].content }}{% if add_generation_prompt %} c d{% endif %}"
    word_tokenizer(chat_template=template).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        len(WORDS), num_hidden_layers=1, eos_token_id=1, initializer_range=0.3, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)

    def loss(source, target):
        prompt = [*source, WORDS.index("c"), WORDS.index("d")]
        labels = [-100] * len(prompt) + target
        return model(torch.tensor([prompt + target]), labels=torch.tensor([labels])).loss

    return loss


@pytest.mark.parametrize("tiny_model", [tiny_t5, tiny_llm])
def test_each_hypothesis_has_the_models_log_probability(tmp_path, monkeypatch, tiny_model):
    loss_of = tiny_model(tmp_path / "model")
    (tmp_path / "source").write_text("\n".join(SOURCES))
    pool = tmp_path / "pool.jsonl"
    words = tmp_path / "model", tmp_path / "source", pool, "--beam", 3, "--references", 8
    monkeypatch.setattr(sys, "argv", ["write_pool.py", *map(str, words), "--epsilon", "0.1"])
    runpy.run_path(SCRIPT, run_name="__main__")

    assert [record.pool.source for record in read_pool_file(pool)] == SOURCES
    for record in map(json.loads, pool.read_text().splitlines()):
        assert (len(record["hypotheses"]), len(record["references"])) == (3, 8)
        source = [WORDS.index(word) for word in record["source"].split()]
        for each in record["hypotheses"] + record["references"]:
            length = round(each["logprob"] / each["score"])  # a cut hypothesis has no end token
            labels = [WORDS.index(word) for word in [*each["text"].split(), "</s>"]][:length]
            assert len(labels) == length >= len(each["text"].split())
            loss = loss_of(source, labels).item()
            assert each["logprob"] == pytest.approx(-loss * length, abs=1e-3)


@pytest.mark.parametrize("epsilon", [0.01, 0.15, 0.9])
def test_tokens_are_drawn_as_under_the_librarys_epsilon_sampling(epsilon):
    logits = torch.tensor([0.05, 0.4, 0.1, 0.2, 0.25]).log().expand(20_000, -1)
    torch.manual_seed(0)
    drawn = runpy.run_path(SCRIPT)["draw_token"](epsilon, None, logits).argmax(1)
    expected = transformers.EpsilonLogitsWarper(epsilon)(None, logits[:1]).softmax(1)[0]
    shares = drawn.bincount(minlength=5) / len(drawn)
    assert shares.tolist() == pytest.approx(expected.tolist(), abs=0.01)


def save_tokenizer(kind, folder):
    vocabulary = {word: number for number, word in enumerate(["<unk>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    getattr(transformers, f"{kind}TokenizerFast")(tokenizer_object=words).save_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "tokenizer"), [("MBart", "MBart"), ("MBart", "MBart50"), ("M2M100", "Nllb")]
)
def test_a_model_that_can_be_imported_is_refused_before_its_weights(tmp_path, family, tokenizer):
    getattr(transformers, f"{family}Config")().save_pretrained(tmp_path)
    save_tokenizer(tokenizer, tmp_path)
    with pytest.raises(WumbrError, match=f"`wumbr import {tmp_path} --output DIR`"):
        runpy.run_path(SCRIPT)["load"](str(tmp_path))


def test_a_bart_whose_tokenizer_cannot_be_imported_is_served(tmp_path):
    config = transformers.BartConfig(len(WORDS), d_model=16, encoder_layers=1, decoder_layers=1)
    transformers.BartForConditionalGeneration(config).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    _, model = runpy.run_path(SCRIPT)["load"](str(tmp_path))
    assert isinstance(model, transformers.BartForConditionalGeneration)


def test_an_llm_needs_a_chat_template(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(WumbrError, match="neither an encoder nor a chat template"):
        runpy.run_path(SCRIPT)["load"](str(tmp_path))


def test_a_multilingual_model_needs_both_languages(tmp_path, monkeypatch):
    sizes = {"layers": 1, "ffn_dim": 8, "attention_heads": 2}
    config = transformers.NllbMoeConfig(
        vocab_size=256,
        d_model=8,
        num_experts=2,
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in sizes.items()
        },
    )
    transformers.NllbMoeForConditionalGeneration(config).save_pretrained(tmp_path)
    save_tokenizer("Nllb", tmp_path)
    script = runpy.run_path(SCRIPT)

    def decoder(flags):
        monkeypatch.setattr(sys, "argv", ["write_pool.py", str(tmp_path), "in", "out", *flags])
        return script["Decoder"](script["parse_arguments"]())

    target = "--language-token=fra_Latn"
    for flags in ([], [target]):
        with pytest.raises(WumbrError, match="give --source-language and --language-token"):
            decoder(flags)
    with pytest.raises(WumbrError, match="--source-language de is no language"):
        decoder([target, "--source-language=de"])
    tokenizer = decoder([target, "--source-language=deu_Latn"])._tokenizer
    assert "deu_Latn" in tokenizer.convert_ids_to_tokens(tokenizer("a")["input_ids"])
