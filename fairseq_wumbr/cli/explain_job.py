"""`wumbr explain`: decide as `wumbr rerank` does, and show why."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext

from fairseq_wumbr.cli.deciding import FIRST_BATCH_OF_A_RULE, Decider
from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.evaluation.options import AIM_TITLES
from fairseq_wumbr.explanation.account import account_of
from fairseq_wumbr.explanation.members import member_names
from fairseq_wumbr.explanation.page import Page
from fairseq_wumbr.explanation.terminal import Terminal
from fairseq_wumbr.formats.combine import Sentence
from fairseq_wumbr.formats.printing import print_lines
from fairseq_wumbr.mbr.settings import Settings


def explain_files(args: argparse.Namespace) -> None:
    args.word_confidence = True
    decider = Decider(args)
    refuse_replacing_input(args.html, "--html", decider.inputs)
    rule, meaning = decider.settings.fitted_rule, _meaning(decider.settings)
    sentences = decider.sentences()
    if args.id is not None:
        sentences = _only(sentences, args.id, FIRST_BATCH_OF_A_RULE if rule else 0)

    with nullcontext() if args.html is None else atomic_path(args.html) as temporary:
        accounts, names, lines = [], None, 0
        for batch in decider.decide(sentences):
            for each in batch:
                lines += 1
                if not each.sentence.skipped and args.id in (None, each.sentence.pool.id):
                    names = names or member_names(each.sentence.records)
                    accounts.append(account_of(each.decision, rule, each.abstained, args.nbest))
        if names is None:
            raise WumbrError("there is nothing to explain, since fairseq skipped that input")
        accounts.sort(key=lambda account: account.confidence)
        if temporary is not None:
            page = Page(names, meaning, decider.signature, lines if args.id is None else None)
            with temporary.open("w", encoding="utf-8") as file:
                file.writelines(page.parts(accounts))

    on_terminal = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    terminal = Terminal(
        names, meaning, on_terminal if args.color == "auto" else args.color == "always"
    )
    print_lines(
        [terminal.overview(accounts) if args.id is None else terminal.sentence(accounts[0])]
    )


def _only(sentences: Iterator[Sentence], wanted: int, first: int) -> Iterator[Sentence]:
    """The `wanted` one, and the `first` few. All are read, so misaligned files are noticed."""
    last = -1
    for sentence in sentences:
        last = sentence.pool.id
        if last == wanted or last < first:
            yield sentence
    if not 0 <= wanted <= last:
        raise WumbrError(f"--id {wanted} is not in the input, whose ids are 0 to {last}")


def _meaning(settings: Settings) -> str:
    """What an account's confidence is."""
    if rule := settings.fitted_rule:
        return f"predicted {AIM_TITLES.get(rule.predictor.metric, 'score')}"
    return "expected utility" if settings.terms else "model score"
