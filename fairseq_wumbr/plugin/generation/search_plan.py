"""The searches that each group of members runs for a sentence, and their length limits.

The plan is read from fairseq's generation flags and ours. What cannot be honoured is refused.
"""

import logging
import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import Search, SearchResult, Truncation, Vocabulary
from fairseq_wumbr.plugin.generation.flags import (
    COUNT,
    DEFAULT_MAX_LENGTH,
    POSITIVE,
    RESCORING,
    Range,
    declared,
)

logger = logging.getLogger(__name__)

# fairseq's flags that replace its beam search, with the values that switch them off.
NO_STRATEGY = {
    "constraints": None,
    "diverse_beam_groups": -1,
    "diversity_rate": -1,
    "match_source_len": False,
    "prefix_allowed_tokens_fn": None,
}
# All the flags that only fairseq's generator implements, likewise.
STOCK_ONLY = {"retain_dropout": False, "print_alignment": None, "lm_path": None, **NO_STRATEGY}

_SIZE = Range("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
# What fairseq's flags accept. The ranges of ours are declared with them.
FAIRSEQ_RANGES = {
    "beam": COUNT,
    "nbest": COUNT,
    "temperature": POSITIVE,
    "max_len_a": _SIZE,
    "max_len_b": _SIZE,
    "min_len": _SIZE,
    "prefix_size": _SIZE,
    "no_repeat_ngram_size": _SIZE,
    "lenpen": Range("finite", math.isfinite),
    "unkpen": Range("a number", lambda value: value > -math.inf),
    "sampling_topk": Range("1 or more", lambda value: value >= 1 or value == -1),
    "sampling_topp": Range("above 0 and at most 1", lambda value: 0 < value <= 1 or value == -1),
}


@dataclass(frozen=True)
class SearchPlan:
    candidates: Search
    #: The sampling of pseudo-references, unless the candidates serve as those too.
    references: Search | None
    #: `--max-len-a` and `--max-len-b`.
    length_ratio: float
    length_offset: int
    #: The number of candidates to return.
    nbest: int
    #: The flags of `STOCK_ONLY` that are in use, with their values.
    stock_only: dict[str, Any]
    prefix_size: int = 0
    #: The number of tokens that an imported model's outputs are forced to begin with.
    forced_tokens: int = 0
    #: The `--max-len-b` that an imported model was published with.
    own_limit: int | None = None

    @property
    def has_own_limit(self) -> bool:
        return (self.length_ratio, self.length_offset) == (0, self.own_limit)

    @property
    def limit_may_rise(self) -> bool:
        """Whether the length limit is just fairseq's default, which nobody chose.

        Published translation models carry that default on, but count it with the start token and
        sometimes the end token.
        """
        if self.has_own_limit:
            return 0 <= DEFAULT_MAX_LENGTH - self.length_offset <= 2
        return (self.length_ratio, self.length_offset) == (0, DEFAULT_MAX_LENGTH)

    @property
    def has_logprobs(self) -> bool:
        return not any(name in self.stock_only for name in RESCORING)

    def searches(self, width: int) -> list[Search]:
        """The searches for a batch of sources that is `width` wide. fairseq counts padding too."""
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


# From flags to a plan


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
    values = vars(args) | generation
    for name, valid in (FAIRSEQ_RANGES | declared("valid")).items():
        if values[name] is not None and not valid.accepts(values[name]):
            raise WumbrError(f"{spelled(name)} must be {valid.description}, not {values[name]}")


def _check_combinations(flags: Namespace, args: Namespace, stock_only: dict[str, Any]) -> None:
    strategies = [spelled(name) for name in NO_STRATEGY if name in stock_only]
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


def without_forced_scores(result: SearchResult, search: Search, forced: int) -> SearchResult:
    """`result` with a score of 0 for its first `forced` tokens, as transformers gives them.

    A model cannot know which language it will be asked for, so the tag's probability is low. Left
    in, it would lower every confidence, and favour long outputs once it is divided by the length.
    """
    token_scores = result.token_scores.copy()
    removed = token_scores[:, :forced].sum(1, dtype=np.float64)
    token_scores[:, :forced] = 0
    scores = result.scores - removed / result.lengths ** float(search.length_penalty)
    order = np.arange(len(scores)) if search.sampling else np.argsort(-scores, kind="stable")
    return SearchResult(
        result.tokens[order],
        token_scores[order],
        result.lengths[order],
        scores[order],
        (result.logprobs - removed)[order],
        result.alignments and [result.alignments[place] for place in order],
    )


# The length limit must not cut off a translation silently.
#
# fairseq stops at 200 tokens by default, though it reads far longer sources. A long source that
# reaches that default is searched again with a limit of its own. Where the limit cannot be raised,
# the caller is told.


# An output that is more than this many times as long as its source is taken for a repetition loop.
MOST_RATIO = 4
# An output that reaches the limit at less than this many times its source's length was cut off.
PLAUSIBLE_RATIO = 2
# The highest limit for models that have none of their own.
MOST_TOKENS = 2048


def search_to_the_end(
    scheduler: Scheduler, plan: SearchPlan, batch: Batch, searches: Sequence[Search]
) -> list[list[list[SearchResult]]]:
    """Run the `searches`, and again with a higher limit for long sources that reach the first.

    The results are by search, sentence and group.
    """
    results = scheduler.run(batch, searches)
    first_limit = searches[0].max_length
    by_limit = defaultdict(list)
    for place, limit in enumerate(_limits(plan, batch)):
        found = (each for by_sentence in results for each in by_sentence[place])
        # The limit does not count the end token.
        if limit > first_limit and any(first_limit + 1 in each.lengths for each in found):
            by_limit[limit].append(place)
    for limit, places in by_limit.items():
        longer = [replace(search, max_length=limit) for search in searches]
        for by_sentence, again in zip(results, scheduler.run(batch[places], longer), strict=True):
            for place, by_group in zip(places, again, strict=True):
                by_sentence[place] = by_group
    return results


def cut_off(plan: SearchPlan, batch: Batch, output_lengths: Sequence[int]) -> dict[int, str]:
    """The places in `batch` whose outputs were cut off, each with a message to follow its name.

    A `--max-len-b` below the default is meant to cut outputs off, so that is no fault. If it is an
    imported model's own, and so not the user's choice, we warn.
    """
    if not batch.is_text:  # a number of frames does not say how long a translation should be
        return {}
    faults = {}
    sizes = batch.lengths(plan.candidates.vocabulary.pad)
    for place, limit in enumerate(_limits(plan, batch)):
        if output_lengths[place] != limit + 1:
            continue
        is_long = PLAUSIBLE_RATIO * sizes[place] > limit
        why = f"is so long that its translation was cut off at {limit} tokens"
        if is_long and limit == plan.candidates.max_length:
            faults[place] = f"{why}, which is the model's limit; split it into sentences"
        elif is_long and (plan.limit_may_rise or plan.length_offset >= DEFAULT_MAX_LENGTH):
            faults[place] = f"{why}; split it into sentences, or raise --max-len-b"
        elif plan.has_own_limit:
            logger.warning(
                "the output for line %d was cut off at %d tokens by the model's generation"
                " settings; --max-len-b sets another limit",
                int(batch.ids[place]) + 1,
                limit,
            )
    return faults


def _limits(plan: SearchPlan, batch: Batch) -> list[int]:
    """Each sentence's highest limit. It is rounded up, so that similar sources share a search."""
    search = plan.searches(batch.source.shape[1])[0]
    if not plan.limit_may_rise:
        return [search.max_length] * len(batch.ids)
    most, usual = min(plan.candidates.max_length, MOST_TOKENS), plan.length_offset
    return [
        min(most, usual * max(1, math.ceil(MOST_RATIO * size / usual)))
        for size in batch.lengths(search.vocabulary.pad)
    ]
