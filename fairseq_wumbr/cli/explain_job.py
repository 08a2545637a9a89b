"""`wumbr explain`: decide as `wumbr rerank` does, and show why."""

import argparse
import heapq
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext

from fairseq_wumbr.cli.read_and_decide import Decider, Outcome
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import is_blank
from fairseq_wumbr.core.signature import parse_signature
from fairseq_wumbr.core.threshold import shown_score
from fairseq_wumbr.evaluation.options import AIM_TITLES
from fairseq_wumbr.explanation.account import Account, Totals, account_of
from fairseq_wumbr.explanation.members import member_names
from fairseq_wumbr.explanation.page import Page
from fairseq_wumbr.explanation.terminal import Terminal
from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.formats.outputs import print_lines

# How many sentences the terminal shows of a whole file.
LEAST_CONFIDENT = 5


def explain_files(args: argparse.Namespace) -> None:
    if args.id is not None and args.worst is not None:
        raise WumbrError("--id and --worst both choose the sentences; drop one of them")
    args.word_confidence = True
    decider = Decider(args, one_shard=True)
    refuse_replacing_input(args.html, "--html", decider.inputs)
    with nullcontext() if args.html is None else atomic_path(args.html) as temporary:
        job = _Job(decider, args.id, args.nbest)
        if args.html and args.worst is None:
            accounts = sorted(job.accounts(), key=_doubt_first)
        else:
            accounts = heapq.nsmallest(args.worst or LEAST_CONFIDENT, job.accounts(), _doubt_first)
        if not accounts:
            raise WumbrError("there is nothing to explain, since fairseq skipped that input")
        if temporary is not None:
            is_whole = (
                args.id is None and not job.has_gaps and len(accounts) == job.totals.sentences
            )
            lines = job.lines if is_whole else None
            page = Page(job.names, job.meaning, decider.signature, job.totals, lines)
            with temporary.open("w", encoding="utf-8") as file:
                file.writelines(page.parts(accounts))

    on_terminal = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    colour = on_terminal if args.color == "auto" else args.color == "always"
    terminal = Terminal(job.names, job.meaning, colour)
    if args.id is not None:
        print_lines([terminal.sentence(accounts[0])], styled=True)
    else:
        shown = accounts[:LEAST_CONFIDENT] if args.html else accounts
        print_lines([terminal.overview(job.totals, shown)], styled=True)


class _Job:
    """Streams the accounts of all sentences, or of the `wanted` id, and fills its attributes."""

    def __init__(self, decider: Decider, wanted: int | None, candidates: int):
        self._decider, self._wanted, self._candidates = decider, wanted, candidates
        self.totals = Totals()
        self.names: list[str] = []
        self.meaning = ""
        self.lines = 0
        #: True for one shard, which lacks the lines of the others.
        self.has_gaps = False

    def accounts(self) -> Iterator[Account]:
        sentences = self._decider.sentences()
        if self._wanted is not None:
            sentences = _only(sentences, self._wanted, self._decider.first_batch)
        score = None
        for batch in self._decider.decide(sentences):
            for each in batch:
                sentence = each.sentence
                self.lines += 1
                self.has_gaps = self.lines != (sentence.total or sentence.pool.id + 1)
                if sentence.skipped or self._wanted not in (None, sentence.pool.id):
                    continue
                if score is None:
                    score = shown_score(each.decision, each.signature)
                    self.names, self.meaning = member_names(sentence.records), _meaning(score, each)
                shown = self._candidates if each.is_ranked else 1
                account = account_of(each.decision, score, each.abstained, shown)
                self.totals.add(account)
                yield account


def _doubt_first(account: Account) -> tuple[bool, float]:
    """An empty source has an empty output, whose low score calls for no check."""
    return is_blank(account.source, account.output), account.confidence


def _only(sentences: Iterator[Sentence], wanted: int, first: int) -> Iterator[Sentence]:
    """The `wanted` one, and the `first` few, which show a rule the size of the search.

    All are read, so that misaligned files are noticed.
    """
    last, found = -1, False
    for count, sentence in enumerate(sentences):
        last = sentence.pool.id
        found = found or last == wanted
        if last == wanted or count < first:
            yield sentence
    if not found:
        ids = "only those of one shard" if 0 <= wanted < last else f"0 to {last}"
        raise WumbrError(f"--id {wanted} is not in the input, whose ids are {ids}")


def _meaning(score: str, first: Outcome) -> str:
    """What the confidence `score` is called."""
    if score == "predicted":
        rule = first.decision.rule
        return f"predicted {AIM_TITLES.get(rule.predictor.metric, 'score') if rule else 'score'}"
    if score == "logprob":
        return "log-probability"
    has_utility = parse_signature(first.signature).get("utility") != "none"
    return "expected utility" if has_utility else "model score"
