"""Keeps the limit on an output's length from cutting off a translation in silence.

fairseq stops at 200 tokens by default, though it reads far longer sources. A long source that
reaches that default is searched again with a limit of its own. Where the limit cannot be raised,
the caller is told.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.decoding.search import Search, SearchResult
from fairseq_wumbr.generation.search_plan import DEFAULT_MAX_LENGTH, SearchPlan

# An output of more tokens than this for each of the source's is a loop, and no translation.
MOST_RATIO = 4
# An output that is cut off below this ratio is taken for a translation that had not ended.
PLAUSIBLE_RATIO = 2
# For the models that have no limit of their own.
MOST_TOKENS = 2048


def search_to_the_end(
    scheduler: Scheduler, plan: SearchPlan, batch: Batch, searches: Sequence[Search]
) -> list[list[list[SearchResult]]]:
    """As `Scheduler.run`, with the `searches` that `plan` has for `batch`."""
    results = scheduler.run(batch, searches)
    first_limit = searches[0].max_length
    by_limit = defaultdict(list)
    for place, limit in enumerate(_limits(plan, batch)):
        found = (each for by_sentence in results for each in by_sentence[place])
        # The end token follows the limit.
        if limit > first_limit and any(first_limit + 1 in each.lengths for each in found):
            by_limit[limit].append(place)
    for limit, places in by_limit.items():
        longer = [replace(search, max_length=limit) for search in searches]
        for by_sentence, again in zip(results, scheduler.run(batch[places], longer), strict=True):
            for place, by_group in zip(places, again, strict=True):
                by_sentence[place] = by_group
    return results


def cut_off(plan: SearchPlan, batch: Batch, output_lengths: Sequence[int]) -> dict[int, str]:
    """The places in `batch` whose outputs were cut off, each with the end of a message.

    A `--max-len-b` below the default was set to cut.
    """
    if not batch.is_text:  # frames do not tell a long translation from a loop
        return {}
    faults = {}
    sizes = batch.lengths(plan.candidates.vocabulary.pad)
    for place, limit in enumerate(_limits(plan, batch)):
        if output_lengths[place] != limit + 1 or PLAUSIBLE_RATIO * sizes[place] <= limit:
            continue
        why = f"is so long that its translation was cut off at {limit} tokens"
        if limit == plan.candidates.max_length:
            faults[place] = f"{why}, which is the model's limit; split it into sentences"
        elif plan.length_offset >= DEFAULT_MAX_LENGTH:
            faults[place] = f"{why}; split it into sentences, or raise --max-len-b"
    return faults


def _limits(plan: SearchPlan, batch: Batch) -> list[int]:
    """The last that holds for each sentence. Sources of about one length share theirs."""
    search = plan.searches(batch.source.shape[1])[0]
    if (plan.length_ratio, plan.length_offset) != (0, DEFAULT_MAX_LENGTH):
        return [search.max_length] * len(batch.ids)
    most = min(plan.candidates.max_length, MOST_TOKENS)
    return [
        min(most, DEFAULT_MAX_LENGTH * max(1, math.ceil(MOST_RATIO * size / DEFAULT_MAX_LENGTH)))
        for size in batch.lengths(search.vocabulary.pad)
    ]
