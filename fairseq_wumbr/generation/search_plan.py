"""The searches that each group of members runs for a sentence."""

from dataclasses import dataclass, replace
from typing import Any

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.decoding.search import Search

# The flags of fairseq's own generator that leave no true log-probability.
RESCORING = ("lm_path", "diverse_beam_groups", "diversity_rate", "match_source_len")
# fairseq's default for --max-len-b.
DEFAULT_MAX_LENGTH = 200


@dataclass(frozen=True)
class SearchPlan:
    """`stock_only` holds the flags in use that our decoder lacks, by name."""

    candidates: Search
    references: Search | None
    length_ratio: float
    length_offset: int
    nbest: int
    stock_only: dict[str, Any]
    prefix_size: int = 0

    @property
    def has_logprobs(self) -> bool:
        return not any(name in self.stock_only for name in RESCORING)

    def searches(self, width: int) -> list[Search]:
        """For a batch that is `width` wide, padding included, which is what fairseq counts."""
        longest = int(self.length_ratio * width + self.length_offset)
        longest = min(longest, self.candidates.max_length)
        if self.candidates.min_length > longest:
            raise WumbrError(
                f"--min-len {self.candidates.min_length} is above the maximum length of {longest};"
                " lower it, or raise --max-len-a or --max-len-b"
            )
        return [replace(s, max_length=longest) for s in (self.candidates, self.references) if s]

    def provenance(self) -> dict[str, object]:
        """For the signature: the search, and each setting that is not at its default."""
        search, truncation = self.candidates, self.candidates.truncation
        epsilon = (self.references or search).truncation.epsilon
        values = {
            "topk": (truncation.top_k, 0),
            "topp": (truncation.top_p, 0),
            "epsilon": (epsilon, 0),
            "temperature": (search.temperature, 1),
            "lenpen": (search.length_penalty, 1),
            "unkpen": (search.unk_penalty, 0),
            "minlen": (search.min_length, 1),
            "maxlen": (f"{self.length_ratio:g}x+{self.length_offset}", f"0x+{DEFAULT_MAX_LENGTH}"),
        }
        stock_only = {k: v for k, v in self.stock_only.items() if k != "print_alignment"}
        return {
            "search": "sampling" if search.sampling else "beam",
            **{name: value for name, (value, default) in values.items() if value != default},
            **{name: True if callable(value) else value for name, value in stock_only.items()},
            "prefix_size": self.prefix_size or None,
            "no_repeat_ngram_size": search.no_repeat or None,
        }
