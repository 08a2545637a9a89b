"""Turns tokens into the text that utilities see: whole words, whatever fairseq prints."""

from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fairseq.data.data_utils import post_process
from torch import Tensor

from fairseq_wumbr.core.cleaning import (
    COMMON_SYMBOLS,
    SCHEMES,
    decode_byte_pieces,
    is_gpt2_dictionary,
    model_tokens,
    scheme_of,
)
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.scripts import Script, script_of_dictionary, script_of_language


class Detokenizer:
    """`dictionaries` has the "target" one and, if the task reads text, the "source" one.

    `bpe` and `tokenizer` are set later, because fairseq builds them after the generator.
    """

    def __init__(self, dictionaries: Mapping[str, Any], remove_bpe: str | None) -> None:
        try:
            post_process("", remove_bpe)
        except NotImplementedError:
            raise WumbrError(
                f"--remove-bpe {remove_bpe} is unknown; give sentencepiece or subword_nmt"
            ) from None
        self._dictionaries = dictionaries
        self._schemes = {side: _scheme(each, remove_bpe) for side, each in dictionaries.items()}
        self.bpe: Any = None
        self.tokenizer: Any = None
        target = dictionaries["target"]
        self._model_tokens = {"target": model_tokens(target.symbols, target.count)}
        if (source := dictionaries.get("source")) is target:
            self._model_tokens["source"] = self._model_tokens["target"]
        elif source is not None:
            self._model_tokens["source"] = model_tokens(source.symbols, source.count)
        self.leave_out(())

    def leave_out(self, tags: Collection[str]) -> None:
        """Drop these language tags from all sources and targets that follow."""
        self._dropped = {
            side: {each.bos(), each.eos(), each.pad()}.union(
                each.indices[tag] for tag in tags if tag in each.indices
            )
            for side, each in self._dictionaries.items()
        }
        if "source" in self._dictionaries:  # a source of unknown words must not pass for empty
            self._dropped["source"].discard(self._dictionaries["source"].unk())

    @property
    def unprinted(self) -> set[int]:
        """The tokens that fairseq should strip from the lines that it prints.

        They are those of stock fairseq, plus the fillers and tags that GPT-2's decoder fails on.
        """
        target = self._dictionaries["target"]
        unprinted = self._dropped["target"] - {target.pad()}
        if is_gpt2_dictionary(target.symbols):
            return unprinted | self._model_tokens["target"]
        return unprinted

    def sources(self, source: Tensor) -> Sequence[str | None]:
        """One for each sentence. Speech has None."""
        if "source" not in self._dictionaries or source.is_floating_point():
            return [None] * len(source)
        return self._texts("source", source.tolist())

    def targets(self, sentences: list[list[int]]) -> list[str]:
        return self._texts("target", sentences)

    def _texts(self, side: str, sentences: list[list[int]]) -> list[str]:
        """Join and decode the symbols. `Dictionary.string` is too slow for so many hypotheses."""
        symbols = self._dictionaries[side].symbols
        dropped = self._dropped[side] | self._model_tokens[side]
        joined = [
            " ".join([symbols[t] for t in tokens if t not in dropped]) for tokens in sentences
        ]
        decoded = {text: self._decode(side, text) for text in set(joined)}
        return [decoded[text] for text in joined]

    def _decode(self, side: str, text: str) -> str:
        # Joining SentencePiece's pieces a second time would delete the spaces between words.
        if self.bpe is not None:
            text = self.bpe.decode(text)
        else:
            text = post_process(text, self._schemes[side])
        if "<0x" in text:
            text = decode_byte_pieces(text)
        return text if self.tokenizer is None else self.tokenizer.decode(text)


def target_script(task: Any, args: Namespace, dictionary: Any) -> Script | None:
    """The target's writing system. It depends on no sentence, so all shards and runs agree.

    None if the dictionary mixes scripts, and neither language's code tells which is the target's.
    """
    flags = getattr(task, "cfg", None), getattr(task, "args", None), args
    source, target = (
        next(filter(None, (getattr(each, name, None) for each in flags)), "")
        for name in ("source_lang", "target_lang")
    )
    # The most frequent symbols come first, after the special ones.
    common = slice(dictionary.nspecial, 10 * COMMON_SYMBOLS)
    script = script_of_language(target) or script_of_dictionary(
        dictionary.symbols[common], dictionary.count[common]
    )
    return Script.SPACED if script is None and script_of_language(source) else script


def _scheme(dictionary: Any, remove_bpe: str | None) -> str | None:
    """The subword scheme. The dictionary's markers overrule a missing or wrong `--remove-bpe`."""
    if remove_bpe is None or remove_bpe in SCHEMES:
        return scheme_of(dictionary.symbols) or remove_bpe
    return remove_bpe
