"""The flags that several commands share, and the checks of their values."""

import argparse
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.evaluation.options import MetricOptions
from fairseq_wumbr.formats.read_options import ReadOptions

FORMATS = ("pool", "fairseq", "nbest", "text", "columns", "json")

# Each flag that describes the references, and the flag without which it has no effect.
_REFERENCE_FLAG_NEEDS = {
    "reference_format": "reference",
    "reference_field": "reference",
    "reference_id_field": "reference_field",
    "reference_separator": "reference_field",
}
# The metrics that each option affects.
_USED_BY = {
    "tokenize": {"bleu", "ter", "wer", "diversity"},
    "lowercase": {"bleu", "chrf", "chrf++", "wer", "cer", "diversity"},
    "comet_model": {"comet"},
    "labse_model": {"labse"},
    "device": {"comet", "labse"},
}
# These flags say how outputs are scored against references, so given scores leave them no use.
_FOR_REFERENCES = ("reference", "metric", "lowercase")


def count(text: str) -> int:
    """The argparse type of a flag that takes a positive whole number."""
    if not (text.isascii() and text.isdigit() and 0 < int(text) <= 1_000_000):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 1000000, not {text!r}")
    return int(text)


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    # Imported here, so that the commands without these flags start sooner.
    from fairseq_wumbr.core.cleaning import SCHEMES

    add = parser.add_argument_group("input").add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="a pool file, fairseq log, n-best list, plain text, columns or JSON, gzipped or "
        "not; - is standard input. Each file is one member, but a pool file names its own",
    )
    add(
        "-n",
        type=count,
        help="the number of consecutive lines for each source, in plain text (default: 1)",
    )
    add(
        "--source",
        metavar="FILE",
        help="the source sentences, one on each line; scorers and COMET need them",
    )
    add(
        "--pseudo-references",
        action="append",
        default=[],
        metavar="FILE",
        help="compare the candidates with the hypotheses in FILE, instead of with each other; "
        "repeat the flag for several members",
    )
    add(
        "--pseudo-n",
        type=count,
        metavar="N",
        help="like -n, for the pseudo-references (default: their lines divided by the number of "
        "sources)",
    )
    add(
        "--remove-bpe",
        nargs="?",
        const="subword_nmt",
        choices=(*SCHEMES, "none"),
        metavar="SCHEME",
        help="subwords are detected and joined by default. The value none keeps them, and "
        "subword_nmt or sentencepiece joins a text that has too few marks to detect",
    )
    add("--members", type=count, metavar="M", help="use only the first M members")
    add("--samples", type=count, metavar="N", help="use only N hypotheses of each member")
    add(
        "--search",
        choices=("beam", "sampling"),
        help="how the input was decoded, if the file does not say; --samples keeps the top of a "
        "beam, but a random subset of samples",
    )
    add(
        "--feature-file",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a feature of your own, with one number on each line for each hypothesis; repeat it "
        "for each FILE of hypotheses",
    )
    add_force_argument(add)
    add_layout_arguments(parser)


def add_hardware_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add(
        "--threads",
        type=count,
        help="CPU threads for lexical utilities (default: OMP_NUM_THREADS, or all cores)",
    )
    add(
        "--device",
        help="where neural models run, such as cpu or cuda:1 (default: a GPU if there is one)",
    )


def add_layout_arguments(parser: argparse.ArgumentParser, scores: bool = True) -> None:
    """Add the flags that describe another tool's output. `scores=False` omits those for scores."""
    add = parser.add_argument_group(
        "other tools' output",
        "A FIELD is a column's number or name, or a JSON path such as choices[].message.content.",
    ).add_argument
    add(
        "--format",
        choices=FORMATS,
        help="the format of each FILE (default: detected from its content); text takes every "
        "line as it stands",
    )
    add(
        "--text-field",
        metavar="FIELD",
        help="the field with the text; 2: means column 2 and all after it",
    )
    add(
        "--id-field",
        metavar="FIELD",
        help="the field with the source's id, by which files are matched",
    )
    add("--source-field", metavar="FIELD", help="the field with the source text")
    add(
        "--records-field",
        metavar="PATH",
        help="the path to the JSON list of records, or to an object of them by id; . is "
        "the top level",
    )
    add(
        "--separator",
        metavar="TEXT",
        help="what separates the columns: tab, space, or any text, such as , (default: tab or |||)",
    )
    add(
        "--keep-skipped",
        action="store_true",
        help="give an empty line for an input that fairseq skipped, or a request that failed",
    )
    if not scores:
        return
    add(
        "--member-field",
        metavar="FIELD",
        help="the field with the name of each hypothesis's system, if one file holds several",
    )
    add("--score-field", metavar="FIELD", help="the field with the model's score")
    add(
        "--logprob-field",
        metavar="FIELD",
        help="the field with the natural log of the sequence's probability",
    )
    add(
        "--better-scores",
        choices=("higher", "lower"),
        help="which scores are better; give lower for costs, such as Sockeye's and Nematus's",
    )
    add(
        "--ranked-ids",
        action="store_true",
        help="each id ends in the hypothesis's rank, as in Kaldi's utt7-2",
    )
    add(
        "--log-base",
        choices=("2", "e"),
        help="the base of the scores in a fairseq log, which is e up to fairseq 0.9 and 2 since "
        "(default: detected from its messages)",
    )


def add_reference_arguments(add: Callable[..., object], what: str) -> None:
    """Add `--reference`, whose help starts with `what`, and the flags that describe its layout."""
    add(
        "-r",
        "--reference",
        action="append",
        default=[],
        metavar="REF",
        help=f"{what}, one on each line; repeat the flag for several",
    )
    add(
        "--reference-format",
        choices=FORMATS,
        help="the references' format (default: detected from the content); text takes every "
        "line as it stands",
    )
    add(
        "--reference-field",
        metavar="FIELD",
        help="the column or JSON path that holds the references; A,B names several",
    )
    add(
        "--reference-id-field",
        metavar="FIELD",
        help="the field with a reference's id, by which files are matched",
    )
    add(
        "--reference-separator",
        metavar="TEXT",
        help="what separates the references' columns (default: tab or |||)",
    )


def add_force_argument(add: Callable[..., object]) -> None:
    add(
        "--force",
        action="store_true",
        help="continue even if the files seem not to belong together, or not to be aligned",
    )


def add_settings_arguments(
    group: argparse._ArgumentGroup, names: Iterable[str] | None = None
) -> None:
    """Add a flag for each option of `Settings`. It defaults to None, so that a rule may set it."""
    # Imported here, so that the commands without these flags start sooner.
    from fairseq_wumbr.mbr.settings import OPTIONS

    for name in OPTIONS if names is None else names:
        option = OPTIONS[name]
        if option.switch:
            group.add_argument(spelled(name), action="store_true", help=option.help)
        else:
            group.add_argument(
                spelled(name), choices=option.choices, metavar=option.metavar, help=option.help
            )


def check_reference_layout(args: argparse.Namespace) -> None:
    for name, needed in _REFERENCE_FLAG_NEEDS.items():
        if getattr(args, name) and not getattr(args, needed):
            raise WumbrError(f"{spelled(name)} needs {spelled(needed)}; add it, or drop the flag")


def read_options(args: argparse.Namespace) -> ReadOptions:
    names = [field.name for field in fields(ReadOptions)]
    return ReadOptions(**{name: getattr(args, name) for name in names if hasattr(args, name)})


def refuse_empty_values(args: argparse.Namespace) -> None:
    """Refuse an empty value, which is usually an unset shell variable."""
    for name, value in vars(args).items():
        if value == "" or (isinstance(value, list) and "" in value):
            is_positional = name in ("files", "file", "model", "shards", "pool")
            what = "a file's name" if is_positional else spelled(name)
            raise WumbrError(f"{what} is empty; give it a value, or check the variable that has it")


def add_metric_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags with which `wumbr evaluate` and `wumbr abstain` set up their metrics."""
    add = parser.add_argument_group("scoring").add_argument
    add_reference_arguments(add, "reference translations")
    add(
        "--source",
        metavar="FILE",
        help="source sentences for comet and labse (default: those in a pool file)",
    )
    add_force_argument(add)
    add(
        "--tokenize",
        metavar="NAME",
        help="BLEU's tokenizer (default: 13a, or the one that the references' script needs)",
    )
    add("--lowercase", action="store_true", help="ignore case in BLEU, chrF, WER and CER")
    add(
        "--comet-model",
        default=MetricOptions.comet_model,
        metavar="MODEL",
        help="hub name, folder or checkpoint (default: %(default)s)",
    )
    add(
        "--labse-model",
        default=MetricOptions.labse_model,
        metavar="MODEL",
        help="hub name or folder (default: %(default)s)",
    )
    add("--device", help="where comet and labse run (default: a GPU if there is one)")


def metric_options(args: argparse.Namespace, metrics: Collection[str]) -> MetricOptions:
    """The options that the flags set. A flag that affects none of the `metrics` is refused."""
    for name, users in _USED_BY.items():
        is_default = getattr(args, name) in (getattr(MetricOptions, name), "13a")
        if not is_default and users.isdisjoint(metrics):
            raise WumbrError(
                f"{spelled(name)} applies only to {', '.join(sorted(users))}; "
                "ask for such a metric, or drop the flag"
            )
    check_reference_layout(args)
    for metric in metrics:
        if metric not in ("labse", "diversity") and not args.reference:
            raise WumbrError(f"the metric {metric} needs references: give --reference")
    return MetricOptions(**{name: getattr(args, name) for name in _USED_BY})


def add_score_arguments(add: Callable[..., object], scores_help: str, field_help: str) -> None:
    """Add the flags for the user's own scores. `add` is the `add_argument` of their group."""
    add("--scores", action="append", default=[], metavar="SCORES", help=scores_help)
    add("--scores-field", metavar="FIELD", help=field_help)
    add(
        "--lower-is-better",
        action="store_true",
        help="the scores are penalties or effort. They are then negated, so a penalty of 5 is -5 "
        "in tables, in the predicted score and in --min-quality",
    )


def has_scores(args: argparse.Namespace) -> bool:
    """Whether quality is given as scores, and not by references. Refuses a mix of their flags."""
    refuse_both(args, "scores", "scores_field")
    if not (args.scores or args.scores_field):
        if args.lower_is_better:
            raise WumbrError("--lower-is-better needs --scores or --scores-field; add one")
        return False
    for name in _FOR_REFERENCES:
        if getattr(args, name):
            raise WumbrError(f"{spelled(name)} has no effect when scores are given; drop one")
    return True


def refuse_both(args: argparse.Namespace, first: str, second: str) -> None:
    if getattr(args, first) and getattr(args, second):
        raise WumbrError(f"give either {spelled(first)} or {spelled(second)}, not both")
