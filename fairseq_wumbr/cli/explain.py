"""`wumbr explain`: decide as `wumbr rerank` does, and show why each output won.

What needs numpy or Jinja2 is imported where it is used, so that `--help` is quick.
"""

from __future__ import annotations

import argparse
import heapq
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

from fairseq_wumbr.cli.flags import (
    add_hardware_arguments,
    add_input_arguments,
    add_settings_arguments,
    count,
)
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import is_blank
from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.core.threshold import shown_score
from fairseq_wumbr.evaluation.options import AIM_TITLES
from fairseq_wumbr.explanation.contents import Explanation, Totals, explain, member_names
from fairseq_wumbr.formats.outputs import print_lines

if TYPE_CHECKING:
    from fairseq_wumbr.cli.read_and_decide import Decider, Outcome
    from fairseq_wumbr.formats.sentences import Sentence

# How many sentences of a whole file the terminal shows.
LEAST_CONFIDENT = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    selection = parser.add_argument_group("selection")
    add_settings_arguments(selection)
    selection.add_argument(
        "--abstain", metavar="FILE", help="mark the outputs that this threshold file rejects"
    )

    add = parser.add_argument_group("output").add_argument
    add("--id", type=int, metavar="N", help="explain one sentence; the first has id 0")
    add("--html", metavar="PAGE", help="write one page with every sentence, least confident first")
    add("--worst", type=count, metavar="N", help="show only the N least confident sentences")
    add("--nbest", type=count, default=5, metavar="K", help="candidates to show (default: 5)")
    add(
        "--color",
        choices=("auto", "always", "never"),
        default="auto",
        help="colour doubtful words, or put them in brackets (default: colour on a terminal)",
    )
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fairseq_wumbr.cli.read_and_decide import Decider
    from fairseq_wumbr.explanation.terminal import Terminal

    if args.id is not None and args.worst is not None:
        raise WumbrError("--id and --worst both choose the sentences; drop one of them")
    args.word_confidence = True
    decider = Decider(args, one_shard=True)
    refuse_replacing_input(args.html, "--html", decider.inputs)
    with nullcontext() if args.html is None else atomic_path(args.html) as temporary:
        explainer = _Explainer(decider, args.id, args.nbest)
        if args.html and args.worst is None:
            explanations = sorted(explainer, key=_least_confident_first)
        else:
            kept = args.worst or LEAST_CONFIDENT
            explanations = heapq.nsmallest(kept, explainer, _least_confident_first)
        if not explanations:
            raise WumbrError("there is nothing to explain, since fairseq skipped that input")
        if temporary is not None:
            with temporary.open("w", encoding="utf-8") as file:
                file.writelines(explainer.page(explanations))

    on_terminal = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    colour = on_terminal if args.color == "auto" else args.color == "always"
    terminal = Terminal(explainer.member_names, explainer.confidence_name, colour)
    if args.id is not None:
        print_lines([terminal.sentence(explanations[0])], styled=True)
    else:
        shown = explanations[:LEAST_CONFIDENT] if args.html else explanations
        print_lines([terminal.overview(explainer.totals, shown)], styled=True)


class _Explainer:
    """Iterates over the explanations of all sentences, or of the one with the `wanted` id.

    Its attributes describe the whole input once the iteration has ended.
    """

    def __init__(self, decider: Decider, wanted: int | None, candidates: int):
        self._decider, self._wanted, self._candidates = decider, wanted, candidates
        self.totals = Totals()
        self.member_names: list[str] = []
        self.confidence_name = ""
        self._lines = 0
        self._is_one_shard = False

    def __iter__(self) -> Iterator[Explanation]:
        sentences = self._decider.sentences()
        if self._wanted is not None:
            sentences = _only(sentences, self._wanted, self._decider.first_batch)
        score = None
        for batch in self._decider.decide(sentences):
            for outcome in batch:
                sentence = outcome.sentence
                self._lines += 1
                self._is_one_shard = self._lines != (sentence.total or sentence.pool.id + 1)
                if sentence.skipped or self._wanted not in (None, sentence.pool.id):
                    continue
                if score is None:
                    score = shown_score(outcome.decision, outcome.signature)
                    self.member_names = member_names(sentence.records)
                    self.confidence_name = _confidence_name(score, outcome)
                shown = self._candidates if outcome.is_ranked else 1
                explanation = explain(outcome.decision, score, outcome.abstained, shown)
                self.totals.add(explanation)
                yield explanation

    def page(self, explanations: list[Explanation]) -> Iterator[str]:
        from fairseq_wumbr.explanation.page import Page

        shows_all = self._wanted is None and len(explanations) == self.totals.sentences
        lines = self._lines if shows_all and not self._is_one_shard else None
        signature = self._decider.signature
        page = Page(self.member_names, self.confidence_name, signature, self.totals, lines)
        return page.render(explanations)


def _least_confident_first(explanation: Explanation) -> tuple[bool, float]:
    """An empty source with an empty output goes last, since its low score calls for no check."""
    return is_blank(explanation.source, explanation.output), explanation.confidence


def _only(sentences: Iterator[Sentence], wanted: int, first: int) -> Iterator[Sentence]:
    """The sentence with the `wanted` id, and the `first` few, on which a rule checks the search.

    All sentences are read, so that misaligned files are noticed.
    """
    last, found = -1, False
    for position, sentence in enumerate(sentences):
        last = sentence.pool.id
        found = found or last == wanted
        if last == wanted or position < first:
            yield sentence
    if not found:
        ids = "only those of one shard" if 0 <= wanted < last else f"0 to {last}"
        raise WumbrError(f"--id {wanted} is not in the input, whose ids are {ids}")


def _confidence_name(score: str, first: Outcome) -> str:
    """What to call the confidence `score` in the output."""
    if score == "predicted":
        rule = first.decision.rule
        return f"predicted {AIM_TITLES.get(rule.predictor.metric, 'score') if rule else 'score'}"
    if score == "logprob":
        return "log-probability"
    has_utility = parse_signature(first.signature).get("utility") != "none"
    return "expected utility" if has_utility else "model score"
