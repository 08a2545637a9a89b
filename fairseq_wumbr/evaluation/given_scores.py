"""Scores that the user gives for hypotheses, such as MQM, and the checks that they are in order.

A file of numbers cannot show which hypothesis each belongs to. But real scores go with something
that we know of a hypothesis, such as its length or its agreement with the others. So we refuse
scores that would go with those much better in another order, and scores that go with nothing.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.metrics import Floats, centred_ranks
from fairseq_wumbr.formats.record import Record
from fairseq_wumbr.formats.sentences import MemberNumbers

logger = logging.getLogger(__name__)

Integers = NDArray[np.intp]

# The checks measure a correlation by its z-score: its size over its standard error.
# Below this z-score, it may be chance.
CHANCE = 3.0
# Another order of the scores must raise a z-score by this much to count as the right order.
BETTER = 3.5
# People's scores for this many hypotheses, of this many sentences, reach at least this z-score.
MANY_SCORES = 1000
MANY_SENTENCES = 150
UNRELATED = 2.5
SHIFTS = (-3, -2, -1, 1, 2, 3)
_ADVICE = "correct the order, or give --force if it is right"


@dataclass(frozen=True)
class GivenScores:
    """A row for each hypothesis, duplicates included. Each file's rows are in that file's order."""

    scores: Floats  # NaN where a score is missing; higher is better
    texts: Sequence[str]
    sentences: Integers
    members: Integers
    files: Integers
    #: The files of scores. Empty if the scores stood beside their hypotheses, in a field.
    file_names: Sequence[str]
    #: True if the scores were given as penalties, and so have been negated.
    lower_is_better: bool

    @classmethod
    def of(
        cls, rows: Sequence[Sequence[Record]], file_names: Sequence[str], lower_is_better: bool
    ) -> "GivenScores":
        """`rows` has, for each sentence, a record of each file with its `scores`."""
        scores: list[float | None] = []
        numbering, texts, places = MemberNumbers(), [], []
        for sentence, records in enumerate(rows):
            for file, pool in enumerate(numbering.renumber(records)):
                scores += records[file].scores
                texts += [each.text for each in pool.hypotheses]
                places += [(sentence, each.member, file) for each in pool.hypotheses]
        values: Floats = np.array(scores, np.float64)
        distinct = np.unique(values[~np.isnan(values)])
        if len(distinct) < 2:
            found = f"every score is {distinct[0]:g}" if len(distinct) else "every score is missing"
            raise WumbrError(f"{found} in {', '.join(file_names) or '--scores-field'}; check it")
        sentences, members, files = np.array(places).T
        values = 0 - values if lower_is_better else values
        return cls(values, texts, sentences, members, files, file_names, lower_is_better)

    def by_text(self) -> dict[tuple[int, str], float]:
        """The score of each sentence's distinct texts, as the mean over their scored copies."""
        copies = defaultdict(list)
        for row in np.flatnonzero(~np.isnan(self.scores)):
            copies[int(self.sentences[row]), self.texts[row]].append(self.scores[row])
        return {key: fmean(scores) for key, scores in copies.items()}

    def member_means(self, members: int) -> Floats:
        """The mean score of each member's first hypothesis, or NaN if none of them is scored.

        A member that was scored only on easy sentences would look too good. So we fit
        score = member's mean + sentence's ease, which gives the plain means if none is missing.
        """
        table = np.full((self.sentences.max() + 1, self.members.max() + 1), np.nan)
        cells = self.sentences * table.shape[1] + self.members
        cells, first_rows = np.unique(cells, return_index=True)
        table.flat[cells] = self.scores[first_rows]
        known = np.ma.masked_invalid(table[:, :members])
        means = known.mean(axis=0)
        for _ in range(20):
            ease = (known - means).mean(axis=1, keepdims=True)
            means = (known - ease).mean(axis=0)
        result: Floats = means.filled(np.nan)
        return result


def check_order(given: GivenScores, clues: Mapping[str, Floats]) -> None:
    """Refuse files of scores that seem to be in another order than their hypotheses.

    `clues` has numbers that may go with quality, each with a value for every row of `given`.
    """
    if not given.file_names:
        return
    guides = _guides(given, list(clues.values()))
    ranks = _ranks_within_members(given.scores, given.members)
    own_rows = [np.flatnonzero(given.files == file) for file in range(len(given.file_names))]
    if len(own_rows) > 1:
        _refuse_better_order("all files of --scores", own_rows, ranks, guides, given)
    # One file among several must also go with the other files' scores of the same sentences.
    totals = np.bincount(given.sentences, ranks)[given.sentences]
    strengths = []
    for name, rows in zip(given.file_names, own_rows, strict=True):
        own = np.bincount(given.sentences[rows], ranks[rows])[given.sentences]
        with_others = np.column_stack([guides, totals - own])
        strengths.append(_refuse_better_order(name, [rows], ranks, with_others, given))

    usual = float(np.median(strengths))
    for name, rows, strength in zip(given.file_names, own_rows, strengths, strict=True):
        is_well_scored = 2 * np.count_nonzero(ranks[rows]) > len(rows)
        if is_well_scored and strength < CHANCE and usual > max(2 * CHANCE, 3 * strength):
            raise WumbrError(
                f"{name} seems to be in another order than its hypotheses: unlike the other files' "
                f"scores, it does not show which sentences are hard; {_ADVICE}"
            )
    if np.abs(_z_scores(ranks, guides, given.sentences)).max() < UNRELATED:
        _refuse_unrelated(given, list(clues))


def check_direction(given: GivenScores, agreement: Floats) -> None:
    """`agreement` has each row's expected utility."""
    ranks = _ranks_within_members(given.scores, given.members)
    z_scores = _z_scores(ranks, _guides(given, [agreement]), given.sentences)
    if z_scores.min() < -CHANCE and z_scores.max() < CHANCE:
        advice = (
            "if a higher score is the better one, drop --lower-is-better"
            if given.lower_is_better
            else "if the scores are penalties or effort, give --lower-is-better"
        )
        raise WumbrError(
            f"the hypotheses that agree best with the others have the worst scores; {advice},"
            " or give --force if the scores are right"
        )


def _refuse_better_order(
    name: str, files: Sequence[Integers], ranks: Floats, guides: Floats, given: GivenScores
) -> float:
    """`files` has the rows of one file or more. Returns their highest z-score as they stand."""
    rows = np.concatenate(files)
    guides, sentences = guides[rows], given.sentences[rows]
    as_given = np.abs(_z_scores(ranks[rows], guides, sentences))
    best, cause = float(as_given @ as_given), None
    for description, order in _other_orders(files, given.sentences):
        moved = np.abs(_z_scores(ranks[order], guides, sentences))
        if (moved - as_given).max() > BETTER and moved @ moved > best:
            best, cause = float(moved @ moved), description
    if cause:
        raise WumbrError(f"the scores in {name} seem to {cause}; {_ADVICE}")
    return float(as_given.max())


def _other_orders(files: Sequence[Integers], sentences: Integers) -> Iterator[tuple[str, Integers]]:
    """The usual mistakes, each with the order of the rows that would undo it."""
    for shift in SHIFTS:
        order = np.concatenate([np.roll(rows, -shift) for rows in files])
        yield f"stand {abs(shift)} line(s) too {'low' if shift > 0 else 'high'}", order
    size, remainder = divmod(len(files[0]), sentences.max() + 1)
    if len(files) == 1 and size > 1 and not remainder:
        description = "list every sentence's first hypothesis, then every second one, and so on"
        yield description, files[0].reshape(size, -1).T.ravel()


def _refuse_unrelated(given: GivenScores, clues: Sequence[str]) -> None:
    """Only warn if the scores are few, or if they at least tell the members apart clearly."""
    known = ~np.isnan(given.scores)
    scores, members = given.scores[known], given.members[known]
    message = (
        f"the scores show no relation to the hypotheses' {', '.join(clues)}, as if they were "
        "shuffled"
    )
    are_many = len(scores) >= MANY_SCORES and len(set(given.sentences[known])) >= MANY_SENTENCES
    if are_many and _centred(scores, members).var() > 0.75 * scores.var():
        raise WumbrError(f"{message}; {_ADVICE}")
    logger.warning("%s, or too few; check their order", message)


def _guides(given: GivenScores, clues: Sequence[Floats]) -> Floats:
    """[rows, 2 × clues]: the ranks of each clue, and their differences within a sentence."""
    columns = [_ranks_within_members(values, given.members) for values in clues]
    return np.column_stack([*columns, *(_centred(each, given.sentences) for each in columns)])


def _ranks_within_members(values: Floats, members: Integers) -> Floats:
    """Ranks around 0, with each member's mean taken off. A missing value gets 0."""
    known, ranks = ~np.isnan(values), np.zeros(len(values))
    if known.any():
        ranks[known] = _centred(centred_ranks(values[known]), members[known])
    return ranks


def _centred(values: Floats, groups: Integers) -> Floats:
    means = np.bincount(groups, values) / np.maximum(np.bincount(groups), 1)
    centred: Floats = values - means[groups]
    return centred


def _z_scores(ranks: Floats, guides: Floats, sentences: Integers) -> Floats:
    """For each guide, the z-score of its correlation with `ranks`. A sentence counts once."""
    products = np.column_stack([np.bincount(sentences, ranks * guide) for guide in guides.T])
    z_scores: Floats = products.sum(axis=0) / np.maximum(np.linalg.norm(products, axis=0), 1e-6)
    return z_scores
