"""Describes a user's corpus, from the settings and a look at its folder."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from corpora import CORPORA, CUSTOM, Corpus
from own_data import SPLITS, binary_files, guess_detokenize, is_binarised, text_files
from settings import ExperimentConfig

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.scripts import script_of, script_of_language
from fairseq_wumbr.formats.lines import read_lines


def find_corpus(settings: ExperimentConfig, data: Path | None) -> Corpus:
    if settings.corpus != CUSTOM:
        corpus = CORPORA[settings.corpus]
        return replace(corpus, tokenize=settings.tokenize or corpus.tokenize)
    if data is None:
        raise WumbrError("--data is missing; name the folder with your text or binarised data")
    languages = (settings.source, settings.target)
    detokenize: Sequence[str] = ("--remove-bpe", "sentencepiece")
    if binarised := is_binarised(data):
        files = binary_files(data, languages, train=not settings.runs)
        detokenize = settings.detokenize_flags or guess_detokenize(
            files[f"dict.{languages[1]}.txt"]
        )
        if settings.plain_text:
            folder = Path(settings.plain_text).expanduser()
            files |= text_files(folder, SPLITS[1:], languages, "plain_text")
    else:
        for name in ("runs", "plain_text", "detokenize_flags"):
            if getattr(settings, name):
                raise WumbrError(
                    f"the setting {name} needs --data to be a folder that fairseq-preprocess "
                    f"wrote, and {data} is not; name that folder, or drop the setting"
                )
        files = text_files(data, SPLITS, languages, "--data")

    references = files.get(f"test.{languages[1]}")
    tokenize = settings.tokenize or _choose_tokenizer(settings.target, references)
    return Corpus(
        title=f"{settings.source} to {settings.target}",
        source=settings.source,
        target=settings.target,
        archives={},
        detokenize=tuple(detokenize),
        valid_reference="in/data/valid-reference.txt",
        tokenize=tokenize,
        binarised=binarised,
        files=files,
    )


def _choose_tokenizer(language: str, references: Path | None) -> str:
    """sacreBLEU's tokenizer, by the language's code or else by its script."""
    lines = () if references is None else islice(read_lines(references), 1000)
    return (script_of_language(language) or script_of(lines)).tokenizer
