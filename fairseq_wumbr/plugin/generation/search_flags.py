"""Turns fairseq's generation flags and ours into searches, refusing what cannot be honoured."""

import math
from argparse import Namespace
from dataclasses import replace
from typing import Any

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.decoding.search import Search, Truncation, Vocabulary
from fairseq_wumbr.generation.search_plan import RESCORING, SearchPlan
from fairseq_wumbr.plugin.generation.task_generator import NO_STRATEGY

# Flags that only fairseq's generator implements, with the values that switch them off.
STOCK_ONLY = {
    "retain_dropout": False,
    "print_alignment": None,
    "lm_path": None,
    "constraints": None,
    "diverse_beam_groups": -1,
    "diversity_rate": -1,
    "match_source_len": False,
    "prefix_allowed_tokens_fn": None,
}
# Of those, the ones that replace the search.
STRATEGIES = [name for name in STOCK_ONLY if name in NO_STRATEGY]


def check_search_flags(generation: dict[str, Any], args: Namespace) -> None:
    """`generation` has fairseq's flags, and `args` ours."""
    _check_ranges(generation, args)
    _check_combinations(Namespace(**generation), args, _stock_only(generation))


def read_search_plan(
    generation: dict[str, Any],
    args: Namespace,
    vocabulary: Vocabulary,
    max_positions: int,
    member_weights: tuple[float, ...] | None,
) -> SearchPlan:
    flags, stock_only = Namespace(**generation), _stock_only(generation)
    epsilon, top_p = args.sampling_epsilon or 0.0, max(flags.sampling_topp, 0)
    truncation = Truncation(0 if top_p else max(flags.sampling_topk, 0), top_p, epsilon)
    candidates = Search(
        vocabulary,
        flags.beam,
        flags.sampling,
        truncation if flags.sampling else Truncation(),
        flags.temperature,
        flags.unkpen,
        0.0 if flags.unnormalized else flags.lenpen,
        flags.min_len,
        max_positions - 1,
        member_weights,
        args.seed,
        no_repeat=flags.no_repeat_ngram_size,
    )
    references = None
    if size := args.mbr_reference_samples:
        truncation = Truncation(epsilon=epsilon)
        references = replace(candidates, size=size, sampling=True, truncation=truncation, stream=1)
    nbest = args.mbr_nbest or (1 if flags.sampling else flags.nbest)
    lengths = flags.max_len_a, flags.max_len_b
    plan = SearchPlan(candidates, references, *lengths, nbest, stock_only, flags.prefix_size)
    plan.searches(width=max_positions)  # refuses a --min-len that no batch can meet
    if not plan.has_logprobs:
        flag = spelled(next(name for name in RESCORING if name in stock_only))
        if args.mbr_weighting == "model":
            raise WumbrError(
                f"{flag} leaves no log-probabilities for --mbr-weighting model; drop one"
            )
        if args.mbr_chosen_rule is not None and args.mbr_chosen_rule.built_in:
            raise WumbrError(f"{flag} leaves no log-probabilities for the built-in rule; drop one")
    return plan


def _stock_only(generation: dict[str, Any]) -> dict[str, Any]:
    return {name: generation[name] for name, off in STOCK_ONLY.items() if generation[name] != off}


def _check_ranges(generation: dict[str, Any], args: Namespace) -> None:
    count = ("1 or more", lambda value: value >= 1)
    positive = ("a finite number above 0", lambda value: 0 < value < math.inf)
    size = ("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
    ranges = {
        **dict.fromkeys(("beam", "nbest", "mbr_nbest", "mbr_reference_samples"), count),
        **dict.fromkeys(("temperature", "mbr_memory"), positive),
        **dict.fromkeys(("max_len_a", "max_len_b", "min_len", "prefix_size"), size),
        "no_repeat_ngram_size": size,
        "lenpen": ("finite", math.isfinite),
        "unkpen": ("a number", lambda value: value > -math.inf),
        "sampling_topk": ("1 or more", lambda value: value >= 1 or value == -1),
        "sampling_topp": ("above 0 and at most 1", lambda value: 0 < value <= 1 or value == -1),
        "sampling_epsilon": ("at least 0 and below 1", lambda value: 0 <= value < 1),
    }
    for name, (wanted, holds) in ranges.items():
        value = generation[name] if name in generation else getattr(args, name)
        if value is not None and not holds(value):
            raise WumbrError(f"{spelled(name)} must be {wanted}, not {value}")


def _check_combinations(flags: Namespace, args: Namespace, stock_only: dict[str, Any]) -> None:
    strategies = [spelled(name) for name in STRATEGIES if name in stock_only]
    if flags.sampling:
        strategies.append("--sampling")
    if len(strategies) > 1:
        raise WumbrError(f"{' and '.join(strategies)} exclude each other; keep one")
    if flags.beam % stock_only.get("diverse_beam_groups", 1):
        raise WumbrError("--diverse-beam-groups must divide --beam; change one of them")

    truncations = [name for name in ("sampling_topk", "sampling_topp") if vars(flags)[name] != -1]
    if len(truncations) == 2:
        raise WumbrError("fairseq ignores --sampling-topk beside --sampling-topp; keep one")
    if args.sampling_epsilon is not None and not args.mbr_reference_samples:
        truncations.append("sampling_epsilon")
    if truncations and not flags.sampling:
        raise WumbrError(f"{spelled(truncations[0])} needs --sampling; add that, or drop the flag")
    if not flags.sampling and args.mbr_nbest and flags.nbest not in (1, args.mbr_nbest):
        raise WumbrError("without --sampling, --nbest and --mbr-nbest mean the same; give one")
