"""Random models in the layouts in which transformers' users publish them.

Each has its family's real configuration and tokenizer class, and transformers writes its files.
"""

import copy
import functools
import importlib
import io
import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import sentencepiece
import tokenizers
import torch
import transformers
from sacremoses import MosesTokenizer
from subword_nmt.learn_bpe import learn_bpe
from transformers.utils import sentencepiece_model_pb2_new as sentencepiece_proto

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
SOURCE_WORDS = "the a dog cat runs sleeps over under well-known house isn't café 42 Anna".split()  # noqa: SIM905
TARGET_WORDS = "der ein Hund Katze läuft schläft über unter Straße Haus Nord-Süd 7 Anna".split()  # noqa: SIM905


def sentences(words, count, seed=0):
    draw = random.Random(seed)
    endings = [".", "!", ", too.", ' "so".', "?", " <s> & </s>_"]
    return [
        " ".join(draw.choices(words, k=draw.randint(2, 7))) + draw.choice(endings)
        for _ in range(count)
    ]


CORPUS = sentences(SOURCE_WORDS, 200) + sentences(TARGET_WORDS, 200)


@dataclass(frozen=True)
class Family:
    """`config` has what the published model of this `name` sets, apart from its sizes."""

    name: str
    model: str
    tokenizer: str
    config: dict
    languages: tuple = ()
    tokenizer_options: dict = field(default_factory=dict)
    #: The rows of the embedding table beyond the tokenizer's tokens.
    spare_rows: int = 0


_MBART = {"scale_embedding": True, "num_beams": 5, "forced_eos_token_id": 2}
_M2M = {"decoder_start_token_id": 2, "max_length": 200}
_NLLB = "facebook/nllb-200-distilled-600M", "M2M100", "Nllb", _M2M, ("eng_Latn", "deu_Latn")
_FSMT = {"length_penalty": 1.1, "num_beams": 5, "max_length": 200}
FAMILIES = {
    "bart": Family(
        "facebook/bart-large-cnn",
        "Bart",
        "Bart",
        {
            "early_stopping": True,
            "forced_bos_token_id": 0,
            "length_penalty": 2.0,
            "max_length": 142,
            "min_length": 56,
            "no_repeat_ngram_size": 3,
            "num_beams": 4,
        },
        spare_rows=-1,  # <mask> has none
    ),
    "mbart": Family("facebook/mbart-large-cc25", "MBart", "MBart", _MBART, ("en_XX", "ro_RO")),
    "mbart50": Family(
        "facebook/mbart-large-50-many-to-many-mmt",
        "MBart",
        "MBart50",
        _MBART | _M2M | {"activation_function": "relu"},
        ("pl_PL", "de_DE"),
    ),
    "m2m100": Family(
        "facebook/m2m100_418M", "M2M100", "M2M100", _M2M | {"num_beams": 5}, ("fr", "de"), {}, 8
    ),
    "nllb": Family(*_NLLB, spare_rows=2),
    "nllb_legacy": Family(*_NLLB, {"legacy_behaviour": True}, spare_rows=2),
    "fsmt": Family("facebook/wmt19-en-ru", "FSMT", "FSMT", _FSMT | {"langs": ["en", "de"]}),
    "fsmt_joined": Family(
        "facebook/wmt19-de-en",
        "FSMT",
        "FSMT",
        _FSMT | {"langs": ["de", "en"], "tie_word_embeddings": True},
    ),
}


@dataclass(frozen=True)
class Size:
    width: int
    hidden: int
    layers: int
    heads: int
    #: The number of SentencePiece's pieces, if the trained ones are to be filled up.
    pieces: int | None = None


SIZES = {"tiny": Size(16, 24, 2, 2), "nllb-600M": Size(1024, 4096, 12, 16, pieces=256_000)}


def publish(family, folder, size="tiny", **changes):
    """Write a random model of `family` to `folder`. `changes` go into its configuration.

    `size` is a `Size`, or a key of `SIZES`.
    """
    family, folder, size = FAMILIES[family], Path(folder), SIZES.get(size, size)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(family, folder, size)
    tokenizer.save_pretrained(folder)
    # Converting a vocabulary of the published size would take minutes.
    if hasattr(transformers, f"{family.tokenizer}TokenizerFast") and size.pieces is None:
        # SentencePiece's own description of its format needs a later protobuf than COMET allows.
        converter = importlib.import_module("transformers.convert_slow_tokenizer")
        with patch.object(converter, "import_protobuf", lambda *_: sentencepiece_proto):
            transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)

    settings = {"d_model": size.width, **family.config, **changes}
    for side in ("encoder", "decoder"):
        settings[f"{side}_layers"], settings[f"{side}_ffn_dim"] = size.layers, size.hidden
        settings[f"{side}_attention_heads"] = size.heads
    if family.model == "FSMT":
        settings["src_vocab_size"] = tokenizer.src_vocab_size
        settings["tgt_vocab_size"] = tokenizer.tgt_vocab_size
    else:
        settings["vocab_size"] = max(tokenizer.get_vocab().values()) + 1 + family.spare_rows
    torch.manual_seed(0)
    config = getattr(transformers, f"{family.model}Config")(**copy.deepcopy(settings))
    model = getattr(transformers, f"{family.model}ForConditionalGeneration")(config)
    if size.width < 100:
        _enliven(model, tokenizer.all_special_ids)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def _enliven(model, special_ids):
    """A freshly initialised model ignores its source, and its gains and biases are all alike."""
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:  # FSMT's sinusoids
            continue
        if "norm.weight" in name or "embedding.weight" in name:
            parameter.uniform_(0.7, 1.3)
        else:
            parameter.normal_(std=0.1 if "bias" in name else 0.45)
        if any(table in name for table in ("embed_tokens", "shared", "lm_head")):
            if model.config.scale_embedding:  # or else the model would only repeat its input
                parameter *= 0.5
            # Most of an output should be text.
            parameter[[id for id in special_ids if id < len(parameter)]] *= 0.5
            parameter[1] = 0  # fairseq never writes padding, and transformers could


@functools.cache
def _sentencepiece(kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type=kind,
        vocab_size=70,
        character_coverage=1,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _write_sentencepiece(folder, kind, size):
    model = sentencepiece_proto.ModelProto.FromString(_sentencepiece(kind))
    for number in range(len(model.pieces), size.pieces or 0):
        word = str(number).translate(str.maketrans("0123456789", "bdjkmpqvxy"))
        model.pieces.add(piece=f"▁{word}", score=-number)
    path = folder / "sentencepiece.bpe.model"
    path.write_bytes(model.SerializeToString())
    return str(path), [each.piece for each in model.pieces[3:]]


def _write_vocabulary(path, pieces):
    path.write_text(json.dumps({piece: id for id, piece in enumerate([*SPECIALS, *pieces])}))
    return str(path)


def _tokenizer(family, folder, size):
    kind = getattr(transformers, f"{family.tokenizer}Tokenizer")
    if family.tokenizer == "Bart":
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator(CORPUS, 330, special_tokens=SPECIALS, show_progress=False)
        return kind(*bpe.save_model(str(folder)))
    if family.tokenizer == "FSMT":
        source, target, merges = _write_moses_bpe(folder)
        is_joined = family.config.get("tie_word_embeddings")
        return kind(family.config["langs"], source, source if is_joined else target, merges)
    algorithm = "unigram" if family.model == "MBart" else "bpe"
    model, pieces = _write_sentencepiece(folder, algorithm, size)
    if (
        family.tokenizer == "M2M100"
    ):  # its vocabulary has an order of its own, and lacks some pieces
        vocabulary = _write_vocabulary(folder / "vocab.json", sorted(pieces[:-1]))
        tags = list(kind(vocabulary, model).lang_token_to_id)
        return kind(vocabulary, model, additional_special_tokens=tags)
    return kind(model, **family.tokenizer_options)


def _write_moses_bpe(folder):
    """The two vocabularies and the merges, as transformers converts those of fairseq."""
    moses, codes = MosesTokenizer("en"), io.StringIO()
    lines = [moses.tokenize(line, aggressive_dash_splits=True, return_str=True) for line in CORPUS]
    learn_bpe(io.StringIO("\n".join(lines)), codes, 60)
    merges = codes.getvalue().splitlines()[1:]
    (folder / "merges.txt").write_text("".join(f"{line}\n" for line in merges), encoding="utf-8")
    files = []
    for name, text in (("src", " ".join(lines[:200])), ("tgt", " ".join(lines[200:]))):
        letters = sorted(set(text) - {" "})
        joined = [line.replace(" ", "") for line in merges]
        pieces = [each for each in joined if each.removesuffix("</w>") in text]
        pieces += [*letters, *(f"{letter}</w>" for letter in letters)]
        files.append(_write_vocabulary(folder / f"vocab-{name}.json", dict.fromkeys(pieces)))
    return *files, str(folder / "merges.txt")


class Original:
    """The model in `folder` as transformers runs it, in the way that its documentation shows."""

    def __init__(self, folder, languages=(), **tokenizer_options):
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
        if hasattr(
            self.model.model, "shared"
        ):  # transformers loses this link if the head is untied
            self.model.model.set_input_embeddings(self.model.model.shared)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **tokenizer_options)
        self.arguments = {}
        if languages:
            self.tokenizer.src_lang, target = languages
            kind = type(self.tokenizer).__name__.removesuffix("Fast")
            tag = f"__{target}__" if kind == "M2M100Tokenizer" else target
            name = "decoder_start_token_id" if kind == "MBartTokenizer" else "forced_bos_token_id"
            self.arguments[name] = self.tokenizer.convert_tokens_to_ids(tag)
        forced = self.model.generation_config.forced_bos_token_id
        self.forced = int("forced_bos_token_id" in self.arguments or forced is not None)

    def ids(self, text):
        return self.tokenizer(text).input_ids

    def generate(self, text, **arguments):
        """The output's tokens, from the start token on. Greedy, unless `arguments` say more."""
        source = torch.tensor([self.ids(text)])
        arguments = {"num_beams": 1} | self.arguments | arguments
        if self.model.config.model_type != "fsmt":
            return self.model.generate(source, **arguments)[0].tolist()

        # In transformers 4.57, FSMT's `generate` disagrees with its own forward pass. With the
        # cache every token gets the first position. Without it there is no causal mask, unless the
        # model is given the source at each step.
        def with_source(model, args, inputs):
            return args, inputs | {"input_ids": source}

        with self.model.register_forward_pre_hook(with_source, with_kwargs=True):
            return self.model.generate(source, use_cache=False, **arguments)[0].tolist()

    def text(self, tokens):
        return " ".join(self.tokenizer.decode(tokens, skip_special_tokens=True).split())

    @torch.no_grad()
    def distributions(self, text, tokens):
        """The log-probabilities [T, V] of what follows each of `tokens`."""
        source, read = torch.tensor([self.ids(text)]), torch.tensor([tokens])
        logits = self.model(source, decoder_input_ids=read, use_cache=False).logits
        return logits[0].log_softmax(-1)

    def logprob(self, text, tokens):
        """Of an output of `generate`, with its end token and without its forced token."""
        tokens = tokens if tokens[-1] == 2 else [*tokens, 2]
        scores = self.distributions(text, tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
        return scores[self.forced :].sum().item()
