"""Turns fairseq's generation flags and ours into searches, refusing what cannot be honoured."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from fairseq.ngram_repeat_block import is_cuda_extension_usable

from fairseq_wumbr.decoding.rules import Search, Truncation, Vocabulary
from fairseq_wumbr.errors import WumbrError, spelled
from fairseq_wumbr.plugin.generation.flags import MbrTranslationConfig

logger = logging.getLogger(__name__)

# Flags that only fairseq's generator implements, with the values that switch them off.
STOCK_ONLY = {
    "retain_dropout": False,
    "print_alignment": None,
    "lm_path": None,
    "constraints": None,
    "diverse_beam_groups": -1,
    "diversity_rate": -1,
    "match_source_len": False,
    "prefix_size": 0,
    "no_repeat_ngram_size": 0,
}
# Of those, the ones that replace the search, and the ones that leave no true log-probability.
STRATEGIES = ("constraints", "diverse_beam_groups", "diversity_rate", "match_source_len")
RESCORING = ("lm_path", "diverse_beam_groups", "diversity_rate", "match_source_len")


@dataclass(frozen=True)
class Request:
    """`stock_only` holds the flags in use that our decoder lacks, by name."""

    candidates: Search
    references: Search | None
    length_ratio: float
    length_offset: int
    nbest: int
    stock_only: dict[str, Any]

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

    def facts(self) -> dict[str, object]:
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
            "maxlen": (f"{self.length_ratio:g}x+{self.length_offset}", "0x+200"),
        }
        return {
            "search": "sampling" if search.sampling else "beam",
            **{name: value for name, (value, default) in values.items() if value != default},
            **{k: v for k, v in self.stock_only.items() if k != "print_alignment"},
        }


def read_request(
    generation: Any,
    cfg: MbrTranslationConfig,
    vocabulary: Vocabulary,
    max_positions: int,
    member_weights: tuple[float, ...] | None,
) -> Request:
    _check_ranges(generation, cfg)
    stock_only = {k: generation[k] for k, off in STOCK_ONLY.items() if generation[k] != off}
    _check_combinations(generation, cfg, stock_only)
    epsilon, top_p = cfg.sampling_epsilon or 0.0, max(generation.sampling_topp, 0)
    truncation = Truncation(0 if top_p else max(generation.sampling_topk, 0), top_p, epsilon)
    candidates = Search(
        vocabulary,
        generation.beam,
        generation.sampling,
        truncation if generation.sampling else Truncation(),
        generation.temperature,
        generation.unkpen,
        0.0 if generation.unnormalized else generation.lenpen,
        generation.min_len,
        max_positions - 1,
        member_weights,
        cfg.mbr_seed,
    )
    references = None
    if size := cfg.mbr_reference_samples:
        truncation = Truncation(epsilon=epsilon)
        references = replace(candidates, size=size, sampling=True, truncation=truncation, stream=1)
    nbest = cfg.mbr_nbest or (1 if generation.sampling else generation.nbest)
    lengths = generation.max_len_a, generation.max_len_b
    request = Request(candidates, references, *lengths, nbest, stock_only)
    request.searches(width=max_positions)  # refuses a --min-len that no batch can meet
    if cfg.mbr_weighting == "model" and not request.has_logprobs:
        flag = spelled(next(name for name in RESCORING if name in stock_only))
        raise WumbrError(f"{flag} leaves no log-probabilities for --mbr-weighting model; drop one")
    return request


def _check_ranges(generation: Any, cfg: MbrTranslationConfig) -> None:
    count = ("1 or more", lambda value: value >= 1)
    positive = ("a finite number above 0", lambda value: 0 < value < math.inf)
    size = ("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
    ranges = {
        **dict.fromkeys(("beam", "nbest", "mbr_nbest", "mbr_reference_samples"), count),
        **dict.fromkeys(("temperature", "mbr_memory"), positive),
        **dict.fromkeys(("max_len_a", "max_len_b", "min_len", "prefix_size"), size),
        "lenpen": ("finite", math.isfinite),
        "unkpen": ("a number", lambda value: value > -math.inf),
        "sampling_topk": ("1 or more", lambda value: value >= 1 or value == -1),
        "sampling_topp": ("above 0 and at most 1", lambda value: 0 < value <= 1 or value == -1),
        "sampling_epsilon": ("at least 0 and below 1", lambda value: 0 <= value < 1),
    }
    for name, (wanted, holds) in ranges.items():
        value = generation[name] if name in generation else getattr(cfg, name)
        if value is not None and not holds(value):
            raise WumbrError(f"{spelled(name)} must be {wanted}, not {value}")


def _check_combinations(
    generation: Any, cfg: MbrTranslationConfig, stock_only: dict[str, Any]
) -> None:
    if "no_repeat_ngram_size" in stock_only and not is_cuda_extension_usable():
        raise WumbrError(
            "fairseq ignores --no-repeat-ngram-size without its CUDA extension, which is not usable"
            " here; drop the flag"
        )
    strategies = [spelled(name) for name in STRATEGIES if name in stock_only]
    strategies += ["--sampling"] * generation.sampling
    if len(strategies) > 1:
        raise WumbrError(f"{' and '.join(strategies)} exclude each other; keep one")
    if generation.beam % stock_only.get("diverse_beam_groups", 1):
        raise WumbrError("--diverse-beam-groups must divide --beam; change one of them")

    truncations = [name for name in ("sampling_topk", "sampling_topp") if generation[name] != -1]
    if len(truncations) == 2:
        logger.warning("--sampling-topp overrides --sampling-topk, as in stock fairseq")
    if cfg.sampling_epsilon is not None and not cfg.mbr_reference_samples:
        truncations.append("sampling_epsilon")
    if truncations and not generation.sampling:
        raise WumbrError(f"{spelled(truncations[0])} needs --sampling; add that, or drop the flag")
    if not generation.sampling and cfg.mbr_nbest and generation.nbest not in (1, cfg.mbr_nbest):
        raise WumbrError("without --sampling, --nbest and --mbr-nbest mean the same; give one")
    if cfg.mbr_reference_samples and cfg.mbr_utility == "none":
        raise WumbrError("--mbr-reference-samples has no effect with --mbr-utility none; drop one")
