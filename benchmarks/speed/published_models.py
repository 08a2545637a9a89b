"""The models of published.py, and each side's copy of them.

    python benchmarks/speed/published_models.py FOLDER PART...

Each PART, such as `bart/imported`, is made in FOLDER unless it is there already.
"""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

WUMBR = Path(sys.executable).with_name("wumbr")
BART = "facebook/bart-large-cnn"
XLM_R = "FacebookAI/xlm-roberta-base"
NLLB_600M = {
    "vocab_size": 256206,
    "d_model": 1024,
    "encoder_layers": 12,
    "decoder_layers": 12,
    "encoder_attention_heads": 16,
    "decoder_attention_heads": 16,
    "encoder_ffn_dim": 4096,
    "decoder_ffn_dim": 4096,
    "max_position_embeddings": 1024,
}


@dataclass(frozen=True)
class Model:
    title: str
    #: The token with which every output must begin.
    first_token: str
    #: The size of the n-grams that may not repeat, or 0. It is the model's own setting.
    no_repeat: int
    #: The source's and the target's language, for a multilingual model.
    languages: tuple[str, str] | None = None


MODELS = {
    "bart": Model("bart-large-cnn", "<s>", 3),
    "nllb": Model("NLLB-600M's shape", "deu_Latn", 0, ("eng_Latn", "deu_Latn")),
}


def download_bart(output: Path) -> None:
    """The folder holds links into the Hugging Face cache."""
    from huggingface_hub import snapshot_download

    snapshot = snapshot_download(BART, allow_patterns=["*.json", "merges.txt", "*.safetensors"])
    output.mkdir()
    for file in Path(snapshot).iterdir():
        (output / file.name).symlink_to(file.resolve())


def save_random_nllb(output: Path) -> None:
    """XLM-R's tokenizer stands in for NLLB's. It has 250,000 pieces, numbered in the same way."""
    import torch
    from transformers import M2M100Config, M2M100ForConditionalGeneration, NllbTokenizerFast

    tags = list(MODELS["nllb"].languages)
    tokenizer = NllbTokenizerFast.from_pretrained(XLM_R, additional_special_tokens=tags)
    tokenizer.save_pretrained(output)
    torch.manual_seed(1)
    M2M100ForConditionalGeneration(M2M100Config(**NLLB_600M)).save_pretrained(output)


def convert_for_ctranslate2(original: Path, output: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(original)).convert(str(output), quantization="int8")


def make(part: Path) -> None:
    """`part` is a model's `transformers`, `imported` or `ctranslate2` folder."""
    if part.exists():
        return
    original, unfinished = part.with_name("transformers"), part.with_suffix(".unfinished")
    if part != original:
        make(original)
    print(f"making {part}", file=sys.stderr)
    part.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(unfinished, ignore_errors=True)
    if part.name == "imported":
        subprocess.run([WUMBR, "import", original, "--output", unfinished], check=True)
    elif part.name == "ctranslate2":
        convert_for_ctranslate2(original, unfinished)
    elif part.parent.name == "bart":
        download_bart(unfinished)
    else:
        save_random_nllb(unfinished)
    unfinished.rename(part)


if __name__ == "__main__":
    folder, *parts = sys.argv[1:]
    for name in parts:
        make(Path(folder, name))
