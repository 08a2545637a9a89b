"""An experiment's settings: an INI file, and `--set NAME=VALUE` over it."""

import configparser
import difflib
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, get_args, get_type_hints

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.lines import read_lines

Words = tuple[str, ...]

SECTION = "experiment"
MOST_TUNING_HYPOTHESES = 2_000_000  # the limit of `wumbr tune`
CHOICES = {
    "corpus": ("multi30k", "iwslt14", "wmt14", "custom"),
    "recipe": ("default", "paper"),
    "searches": ("sampling", "beam"),
    "sweep_searches": ("sampling", "beam"),
    "posteriors": ("unimodal", "snapshot", "mixture"),
    "aggregations": ("seq", "tok"),
    "figures": (1, 2, 3),
    "extras": ("rule", "average", "adam_ensemble", "long_run", "cycles"),
}
# The least and the most that a number may be, where that is not 0 and a million.
RANGES = {
    "subwords": (1, 1_000_000),
    "max_epoch": (1, 1_000_000),
    "samples": (1, 1024),
    "scaling_samples": (1, 1024),
    "scaling_members": (1, 1024),
    "shards": (1, 1000),
    "average_epochs": (2, 100),
    "tune_sentences": (1, 1_000_000),
}
ONLY_CUSTOM = ("source", "target", "runs", "adam_runs", "plain_text", "detokenize_flags")
ONLY_TRAINING = (
    *("subwords", "model_flags", "train_flags", "ivon_flags", "adam_flags"),
    *("recipe", "max_epoch", "patience"),
)

_OWN = "the pipeline sets it for each step"
_EPOCHS = "the pipeline validates and saves each epoch, and deletes those that it does not need"
# The flags that a setting may not hold, and why.
_TRAINING = {
    "--max-epoch": "the setting max_epoch is for that",
    "--patience": "the setting patience is for that",
    "--seed": "the setting seeds is for that",
    **dict.fromkeys(("--optimizer", "--save-dir", "--restore-file"), _OWN),
    **dict.fromkeys(("--disable-validation", "--no-save", "--no-epoch-checkpoints"), _EPOCHS),
    **dict.fromkeys(("--keep-last-epochs", "--save-interval", "--validate-interval"), _EPOCHS),
}
_DECODING = {
    **dict.fromkeys(("--beam", "--nbest"), "the setting samples is for that"),
    **dict.fromkeys(("--num-shards", "--shard-id"), "the setting shards is for that"),
    "--sampling": "the setting searches is for that",
    "--mbr-utility": "give --utility in rerank_flags instead",
    "--mbr-reference-samples": "only the rules have pseudo-references, and they set their own",
    **dict.fromkeys(("--path", "--gen-subset", "--results-path", "--mbr-output"), _OWN),
    **dict.fromkeys(("--mbr-aggregation", "--mbr-rule", "--mbr-member-weights"), _OWN),
    **dict.fromkeys(("--posterior-samples", "--posterior-temperature"), _OWN),
}
_SAMPLING = dict.fromkeys(
    ("--sampling-epsilon", "--sampling-topk", "--sampling-topp"),
    "it cannot apply to beam search, so move it to the setting sampling_flags",
)
_POOL = "--source --members --samples --member-weights --pseudo-references --feature-file --output"
_OUTPUT = "--estimator --rule --abstain --nbest --print --features --word-confidence --json"
_SBATCH = dict.fromkeys(
    ("--job-name", "-J", "--output", "-o", "--error", "-e", "--comment", "--export"),
    "Snakemake sets it for each job",
)
RESERVED = {
    **dict.fromkeys(("model_flags", "train_flags", "ivon_flags", "adam_flags"), _TRAINING),
    **dict.fromkeys(("sampling_flags", "detokenize_flags"), _DECODING),
    "decode_flags": _DECODING | _SAMPLING,
    "rerank_flags": dict.fromkeys(f"{_POOL} {_OUTPUT}".split(), _OWN),
    "tune_flags": dict.fromkeys(f"{_POOL} --reference".split(), _OWN),
    "report_flags": {"--output": _OWN},
    **dict.fromkeys(("slurm_flags", "slurm_gpu_flags"), _SBATCH),
}
WUMBR_SETTINGS = ("rerank_flags", "tune_flags", "report_flags")


@dataclass(frozen=True)
class Settings:
    """docs/pipelines.md describes each field. A list is split as a shell would split it."""

    corpus: str
    subwords: int
    model_flags: Words
    train_flags: Words
    max_epoch: int
    recipe: str = "default"
    ivon_flags: Words = ()
    adam_flags: Words = ()
    patience: int = 0
    seeds: tuple[int, ...] = (1, 2, 3, 4)
    first_snapshot_epoch: int = 10
    samples: int = 20
    searches: Words = ("sampling", "beam")
    posteriors: Words = ("unimodal", "snapshot", "mixture")
    aggregations: Words = ("seq", "tok")
    figures: tuple[int, ...] = (1, 2, 3)
    temperatures: tuple[float, ...] = (0.25, 2, 4)
    sweep_searches: Words = ("beam",)
    scaling_members: int = 32
    scaling_samples: int = 20
    shards: int = 1
    decode_flags: Words = ()
    rerank_flags: Words = ()
    report_flags: Words = ()
    slurm_flags: Words = ()
    slurm_gpu_flags: Words = ()
    extras: Words = ()
    average_epochs: int = 5
    tune_sentences: int = 2000
    tune_flags: Words = ()
    sampling_flags: Words = ()
    title: str = ""
    tokenize: str = ""
    source: str = ""
    target: str = ""
    runs: Words = ()
    adam_runs: Words = ()
    plain_text: str = ""
    detokenize_flags: Words = ()
    check_alignment: int = 1

    @property
    def members(self) -> int:
        """M, the size of every ensemble. With one given run, it is still the number of seeds."""
        return len(self.runs) if len(self.runs) > 1 else len(self.seeds)

    @property
    def adam_members(self) -> int:
        """How many Adam runs there are."""
        if self.runs:
            return len(self.adam_runs)
        if not self.adam_flags:
            return 0
        return len(self.seeds) if "adam_ensemble" in self.extras else 1

    def has_extra(self, name: str) -> bool:
        """Whether the extra is asked for, and the runs that it needs are trained or given."""
        if name == "adam_ensemble" and self.adam_members < 2:
            return False
        return name in self.extras and not (name == "long_run" and self.runs)


def flag_value(words: Sequence[str], flag: str) -> str | None:
    """The value that a list of flags gives to `flag`. As in the commands, the last one counts."""
    value = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, attached = word.partition("=")
        if name == flag:
            value = attached if equals else following
    return value


def load_settings(path: Path, overrides: Sequence[str]) -> Settings:
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#",))
    try:
        parser.read_file(read_lines(path), str(path))
    except configparser.Error as error:
        raise WumbrError(" ".join(str(error).split())) from None
    if parser.sections() != [SECTION]:
        raise WumbrError(f"{path} must have one section, [{SECTION}]")

    values = {name: _parse(name, text, str(path)) for name, text in parser[SECTION].items()}
    for override in overrides:
        name, equals, text = override.partition("=")
        if not equals:
            raise WumbrError(f"--set {override}: write it as NAME=VALUE")
        values[name] = _parse(name, text, "--set")
    for field in fields(Settings):
        if field.default is MISSING and field.name not in values:
            raise WumbrError(f"{path} must set {field.name}")
    settings = Settings(**values)
    for name in (override.partition("=")[0] for override in overrides):
        if settings.runs and name in ONLY_TRAINING:
            raise WumbrError(f"--set {name} has no effect, since runs are trained already; drop it")
    _check_flags(settings)
    _check_corpus(settings)
    _check_together(settings)
    return settings


def _parse(name: str, text: str, where: str) -> Any:
    kinds = get_type_hints(Settings)
    if name not in kinds:
        near = difflib.get_close_matches(name, kinds, 1)
        advice = f"did you mean {near[0]}?" if near else "docs/pipelines.md lists them"
        raise WumbrError(f"{where}: there is no setting {name}; {advice}")
    is_list = bool(get_args(kinds[name]))
    kind = get_args(kinds[name])[0] if is_list else kinds[name]
    try:
        items = [kind(word) for word in (shlex.split(text) if is_list else [text.strip()])]
    except ValueError as error:
        raise WumbrError(f"{where}: cannot read {name}: {error}") from None

    least, most = RANGES.get(name, (0, 1_000_000))
    for item in items:
        if name in CHOICES and item not in CHOICES[name]:
            choices = ", ".join(map(str, CHOICES[name]))
            raise WumbrError(f"{where}: {name} has no {item}; choose from {choices}")
        if kind is not str and not (math.isfinite(item) and least <= item <= most):
            raise WumbrError(f"{where}: {name} must be from {least} to {most:,}, not {item}")
    if not name.endswith("_flags") and len(set(items)) < len(items):
        raise WumbrError(f"{where}: {name} repeats a value; give each once")
    return tuple(items) if is_list else items[0]


def _check_flags(settings: Settings) -> None:
    """Refuse flags that would undo the pipeline's own, or make a row's label untrue."""
    for name, reserved in RESERVED.items():
        for word in (each.partition("=")[0] for each in getattr(settings, name)):
            # `wumbr` accepts the start of a flag, and fairseq does not.
            may_be_short = name in WUMBR_SETTINGS and len(word) > len("--r")
            for flag, reason in reserved.items():
                if word == flag or (may_be_short and flag.startswith(word)):
                    raise WumbrError(f"{name}: drop {flag}; {reason}")
    for name in ("rerank_flags", "tune_flags"):
        if flag_value(getattr(settings, name), "--utility") == "none":
            raise WumbrError(f"{name}: the rows with MBR need a utility other than none")


def _check_corpus(settings: Settings) -> None:
    if settings.corpus != "custom":
        for name in ONLY_CUSTOM:
            if getattr(settings, name):
                raise WumbrError(f"{name} is a setting of examples/custom/run.sh; use that")
        return
    for name in ("source", "target"):
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,30}", getattr(settings, name), re.ASCII):
            raise WumbrError(
                f"{name} must be the ending of that language's files, in letters, digits, - and _; "
                f"for train.de, give --set {name}=de"
            )
    if settings.source.lower() == settings.target.lower():
        raise WumbrError("source and target are the same; name the files' two endings")
    if settings.adam_runs and not settings.runs:
        raise WumbrError("adam_runs are the baselines of runs; set runs too")


def _check_together(settings: Settings) -> None:
    members = settings.members
    if not 2 <= members <= 32:
        what = "runs must list 1 to 32" if len(settings.runs) > 1 else "seeds must list 2 to 32"
        raise WumbrError(f"{what}: their number is M, the ensemble's size")
    if 0 in settings.temperatures:
        raise WumbrError("temperatures must be above 0; the best mean stands for 0")
    if settings.sampling_flags and "sampling" not in settings.searches:
        raise WumbrError("sampling_flags has no effect; add sampling to searches, or drop it")
    if settings.tune_flags and "rule" not in settings.extras:
        raise WumbrError("tune_flags has no effect; add rule to extras, or drop it")
    most = MOST_TUNING_HYPOTHESES // (3 * settings.samples)  # a beam, and twice as many references
    if settings.has_extra("rule") and settings.tune_sentences > most:
        raise WumbrError(
            f"a rule is tuned on {MOST_TUNING_HYPOTHESES:,} hypotheses at most; lower samples, or "
            f"set tune_sentences to {most:,} or less"
        )
    if "cycles" in settings.extras and (settings.runs or not settings.adam_flags):
        raise WumbrError(
            "the cycles carry on from an Adam run that the pipeline trains; set adam_flags and no "
            "runs, or drop cycles from extras"
        )
    if not settings.searches:
        raise WumbrError("searches is empty; name sampling, beam or both")
    if 1 in settings.figures and not settings.sweep_searches:
        raise WumbrError("figure 1 has a panel for each of sweep_searches; name one, or drop it")
    epochs = settings.max_epoch - max(settings.first_snapshot_epoch, 1) + 1
    if "snapshot" in settings.posteriors and epochs < members and not settings.runs:
        raise WumbrError(
            f"{members} snapshots do not fit between first_snapshot_epoch and max_epoch; change "
            "one of them, or drop snapshot from posteriors"
        )
