"""Tiny models trained under fairseq's other sequence-to-sequence tasks."""

import random
from dataclasses import dataclass

import numpy as np
from fairseq.data import Dictionary, indexed_dataset
from training_rig import IVON, WORDS, train

# Each target language is an order of the source's words.
ORDERS = {"rev": -1, "same": 1}
SIZES = {"train": 48, "valid": 4, "test": 6}
LAYERS = (
    "--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 --decoder-embed-dim 16"
    " --encoder-ffn-embed-dim 32 --decoder-ffn-embed-dim 32 --encoder-attention-heads 2"
    " --decoder-attention-heads 2 --batch-size 16"
)
MANY = (
    "--task translation_multi_simple_epoch --langs src,rev,same --lang-pairs src-rev,src-same"
    " --dataset-impl mmap"
)


@dataclass(frozen=True)
class Recipe:
    """Flags for both commands, for training alone and for decoding alone."""

    both: str
    training: str
    decoding: str = "-s src -t same"


RECIPES = {
    # The shape of M2M-100 and NLLB. The target's tag is a forced prefix.
    "m2m": Recipe(
        f"{MANY} --encoder-langtok src --decoder-langtok",
        "--arch transformer --encoder-normalize-before --decoder-normalize-before"
        " --share-all-embeddings --encoder-layerdrop 0.05 --decoder-layerdrop 0.05",
    ),
    "tag as start": Recipe(
        f"{MANY} --encoder-langtok tgt --decoder-langtok --lang-tok-replacing-bos-eos",
        "--arch transformer",
    ),
    "multilingual": Recipe(
        "--task multilingual_translation --lang-pairs rev-same,src-same --encoder-langtok tgt"
        " --decoder-langtok --dataset-impl mmap",
        "--arch multilingual_transformer",
    ),
    "mbart": Recipe(
        "--task translation_from_pretrained_bart --langs src,rev,same -s src -t same"
        " --dataset-impl mmap",
        "--arch mbart_base --encoder-normalize-before --decoder-normalize-before",
        "",
    ),
    "speech": Recipe(
        "--task speech_to_text",
        "--arch s2t_transformer_s --conv-channels 16 --criterion label_smoothed_cross_entropy"
        " --ignore-prefix-size 1",
        "--prefix-size 1",
    ),
}


def write_data(folder):
    """Binarised text for three language pairs, and the sentences as made-up speech features."""
    rng, symbols = random.Random(0), Dictionary()
    for word in WORDS:
        symbols.add_symbol(word)
    for language in ("src", *ORDERS):
        symbols.save(str(folder / f"dict.{language}.txt"))
    tags = [f"<lang:{language}>" for language in ORDERS]
    (folder / "speech.txt").write_text("".join(f"{word} 1\n" for word in WORDS + tags))
    (folder / "config.yaml").write_text(
        "vocab_filename: speech.txt\ninput_feat_per_channel: 20\nprepend_tgt_lang_tag: true\n"
    )
    for split, size in SIZES.items():
        sentences = [rng.choices(WORDS, k=rng.randint(3, 6)) for _ in range(size)]
        (folder / f"{split}.txt").write_text("".join(" ".join(s) + "\n" for s in sentences))
        for pair in ("src-rev", "src-same", "rev-same"):
            for language in pair.split("-"):
                ordered = [words[:: ORDERS.get(language, 1)] for words in sentences]
                _binarise(ordered, symbols, folder / f"{split}.{pair}.{language}")
        rows = ["id\taudio\tn_frames\ttgt_text\ttgt_lang"]
        for number, words in enumerate(sentences):
            frames = np.eye(20, dtype=np.float32)[[WORDS.index(w) for w in words]].repeat(4, 0)
            np.save(audio := folder / f"{split}{number}.npy", frames)
            language = list(ORDERS)[number % 2]
            text = " ".join(words[:: ORDERS[language]])
            rows.append(f"{number}\t{audio}\t{len(frames)}\t{text}\t{language}")
        (folder / f"{split}.tsv").write_text("\n".join(rows) + "\n")
    return folder


def _binarise(sentences, symbols, stem):
    builder = indexed_dataset.make_builder(f"{stem}.bin", "mmap", len(symbols))
    for words in sentences:
        builder.add_item(symbols.encode_line(" ".join(words), add_if_not_exist=False))
    builder.finalize(f"{stem}.idx")


def train_recipe(name, data, folder):
    recipe = RECIPES[name]
    flags = f"{IVON} --beta2 0.9 --max-update 18 --disable-validation --save-interval 99"
    return train(data, folder, flags, f"{recipe.both} {recipe.training} {LAYERS}")


def decoding_flags(name):
    return f"{RECIPES[name].both} {RECIPES[name].decoding} --max-len-b 8 --cpu".split()
