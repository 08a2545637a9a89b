"""Reads a folder that fairseq-preprocess wrote, with fairseq's own readers."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fairseq import options
from fairseq.data import Dictionary, data_utils, encoders, indexed_dataset
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_wumbr.core.errors import WumbrError


class Binarised:
    """`detokenize` has fairseq-generate's flags that turn tokens back into plain text."""

    def __init__(self, folder: Path, languages: Sequence[str], detokenize: Sequence[str]) -> None:
        self._folder, self._pair = folder, "-".join(languages)
        self.target = languages[1]
        words = [str(folder), "-s", languages[0], "-t", languages[1], *detokenize]
        args = options.parse_args_and_arch(options.get_generation_parser(), words)
        config = convert_namespace_to_omegaconf(args)
        self._markers = config.common_eval.post_process
        decoders = encoders.build_bpe(config.bpe), encoders.build_tokenizer(config.tokenizer)
        self._decoders = [decoder for decoder in decoders if decoder is not None]
        self.dictionaries = {each: load_dictionary(folder, each) for each in languages}

    def name(self, split: str, language: str) -> str:
        return f"{split}.{self._pair}.{language}"

    def dataset(self, split: str, language: str) -> Any:
        path = self._folder / self.name(split, language)
        try:
            dataset = data_utils.load_indexed_dataset(str(path), self.dictionaries[language])
            if dataset is None or not len(dataset[len(dataset) - 1]):
                raise ValueError
        except (AssertionError, IndexError, ValueError, struct.error):
            raise WumbrError(
                f"{path.name}.bin or its .idx is empty or damaged; run fairseq-preprocess again"
            ) from None
        return dataset

    def text(self, split: str, language: str, lines: Sequence[int] | None = None) -> list[str]:
        """The lines as fairseq-generate prints references, with <<unk>> for an unknown word."""
        dataset, dictionary = self.dataset(split, language), self.dictionaries[language]
        texts = []
        for line in range(len(dataset)) if lines is None else lines:
            if dataset[line].max() >= len(dictionary):
                raise WumbrError(
                    f"{self.name(split, language)}.bin has symbols that dict.{language}.txt lacks; "
                    "give the dictionary that it was made with"
                )
            text = dictionary.string(dataset[line], self._markers, escape_unk=True)
            for decoder in self._decoders:
                text = decoder.decode(text)
            texts.append(text)
        return texts

    def write_part(self, split: str, lines: Sequence[int], folder: Path) -> None:
        for language, dictionary in self.dictionaries.items():
            dataset, path = self.dataset(split, language), folder / self.name(split, language)
            builder = indexed_dataset.make_builder(f"{path}.bin", "mmap", len(dictionary))
            for line in lines:
                builder.add_item(dataset[line])
            builder.finalize(f"{path}.idx")
            dictionary.save(str(folder / f"dict.{language}.txt"))


def load_dictionary(folder: Path, language: str) -> Any:
    path = folder / f"dict.{language}.txt"
    try:
        return Dictionary.load(str(path))
    except Exception as error:  # fairseq raises a bare one for text that is not UTF-8
        raise WumbrError(f"{path} is not a dictionary of fairseq's: {error}") from None
