"""Tokens to the text that fairseq prints after `D-`, which is what utilities see."""

from typing import Any

from fairseq.data.data_utils import post_process

from fairseq_wumbr.core.errors import WumbrError


class Detokenizer:
    """`bpe` and `tokenizer` are set later, because fairseq builds them after the generator."""

    def __init__(self, remove_bpe: str | None) -> None:
        try:
            post_process("", remove_bpe)
        except NotImplementedError:
            raise WumbrError(
                f"--remove-bpe {remove_bpe} is unknown; give sentencepiece or subword_nmt"
            ) from None
        self._remove_bpe = remove_bpe
        self.bpe: Any = None
        self.tokenizer: Any = None

    def __call__(self, dictionary: Any, sentences: list[list[int]]) -> list[str]:
        """As `Dictionary.string`, which is too slow for every hypothesis, and then decoded."""
        symbols = dictionary.symbols
        dropped = {dictionary.bos(), dictionary.eos(), dictionary.pad()}
        joined = [
            " ".join([symbols[t] for t in tokens if t not in dropped]) for tokens in sentences
        ]
        decoded = {text: self._decode(text) for text in set(joined)}
        return [decoded[text] for text in joined]

    def _decode(self, text: str) -> str:
        text = post_process(text, self._remove_bpe)
        if self.bpe is not None:
            text = self.bpe.decode(text)
        return text if self.tokenizer is None else self.tokenizer.decode(text)
