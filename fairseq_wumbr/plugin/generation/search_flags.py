"""Turns fairseq's generation flags and ours into searches, refusing what cannot be honoured."""

import logging
import math
from dataclasses import replace
from typing import Any

from fairseq.ngram_repeat_block import is_cuda_extension_usable

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.decoding.rules import Search, Truncation, Vocabulary
from fairseq_wumbr.generation.search_plan import RESCORING, SearchPlan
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
# Of those, the ones that replace the search.
STRATEGIES = ("constraints", "diverse_beam_groups", "diversity_rate", "match_source_len")


def read_search_plan(
    generation: Any,
    cfg: MbrTranslationConfig,
    vocabulary: Vocabulary,
    max_positions: int,
    member_weights: tuple[float, ...] | None,
) -> SearchPlan:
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
    plan = SearchPlan(candidates, references, *lengths, nbest, stock_only)
    plan.searches(width=max_positions)  # refuses a --min-len that no batch can meet
    if cfg.mbr_weighting == "model" and not plan.has_logprobs:
        flag = spelled(next(name for name in RESCORING if name in stock_only))
        raise WumbrError(f"{flag} leaves no log-probabilities for --mbr-weighting model; drop one")
    return plan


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
    if generation.sampling:
        strategies.append("--sampling")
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
    reads_references = cfg.mbr_utility != "none" or cfg.mbr_word_confidence or cfg.mbr_features
    if cfg.mbr_reference_samples and not reads_references:
        raise WumbrError("--mbr-reference-samples has no effect with --mbr-utility none; drop one")
