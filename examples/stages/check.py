"""Refuses settings that would fail later, perhaps after days of training, or make a label untrue.

These checks are quick. rehearse.py has those that need fairseq, a model or a checkpoint.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from design import Design
from settings import ExperimentConfig
from wumbr_flags import REQUIRED, mbr_settings, parse

from fairseq_wumbr.cli.report import read_neural
from fairseq_wumbr.cli.tune_job import MAX_HYPOTHESES as MAX_DEV_HYPOTHESES
from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.core.pool import MAX_HYPOTHESES
from fairseq_wumbr.mbr.feature_names import MODEL_FEATURES, is_computed

_OWN = "the pipeline sets it for each task"
_EPOCHS = "the pipeline needs each epoch validated and saved"
# For each setting, the flags that it may not hold, and why.
_TRAINING = {
    "--max-epoch": "the setting max_epoch is for that",
    "--patience": "the setting patience is for that",
    "--seed": "the setting seeds is for that",
    **dict.fromkeys(("--optimizer", "--save-dir", "--restore-file"), _OWN),
    **dict.fromkeys(("--disable-validation", "--no-save", "--no-epoch-checkpoints"), _EPOCHS),
}
_DECODING = {
    **dict.fromkeys(("--beam", "--nbest"), "the setting samples is for that"),
    **dict.fromkeys(("--num-shards", "--shard-id"), "the setting shards is for that"),
    "--sampling": "the setting searches is for that",
    "--mbr-utility": "give --utility in rerank_flags instead",
    **dict.fromkeys(("--path", "--gen-subset", "--results-path", "--mbr-output"), _OWN),
    **dict.fromkeys(("--mbr-aggregation", "--mbr-rule", "--mbr-member-weights"), _OWN),
    **dict.fromkeys(("--posterior-samples", "--posterior-temperature"), _OWN),
}
RESERVED = {
    **dict.fromkeys(("model_flags", "train_flags", "ivon_flags", "adam_flags"), _TRAINING),
    **dict.fromkeys(("decode_flags", "sampling_flags", "detokenize_flags"), _DECODING),
}
# The same for `wumbr`, whose flags may be abbreviated, by their names once parsed.
_INPUT = ("files", "source", "members", "samples", "member_weights", "pseudo_references")
RESERVED_NAMES = {
    "rerank": (
        *(*_INPUT, "estimator", "rule", "abstain", "feature_file"),
        *("nbest", "print", "output", "features", "word_confidence"),
    ),
    "tune": (*_INPUT, "reference", "output", "feature_file"),
    "report": ("output",),
}


@contextmanager
def blaming(settings: str) -> Iterator[None]:
    try:
        yield
    except WumbrError as error:
        raise WumbrError(f"{settings}: {error}") from None


def check_settings(settings: ExperimentConfig) -> None:
    for name, reserved in RESERVED.items():
        for flag in (word.partition("=")[0] for word in getattr(settings, name)):
            if flag in reserved:
                raise WumbrError(f"{name}: drop {flag}; {reserved[flag]}")
    for command in REQUIRED:
        with blaming(f"{command}_flags"):
            given, usual = parse(command, getattr(settings, f"{command}_flags")), parse(command, [])
            for name in RESERVED_NAMES[command]:
                if getattr(given, name) != getattr(usual, name):
                    raise WumbrError(f"drop {spelled(name)}; {_OWN}")

    with blaming("report_flags"):
        read_neural(parse("report", settings.report_flags))
    with blaming("rerank_flags"):
        if not mbr_settings("rerank", settings.rerank_flags).terms:
            raise WumbrError("the rows with MBR need a utility; name one other than none")
    with blaming("tune_flags"):
        rule = mbr_settings("tune", settings.tune_flags)
        if not rule.terms:
            raise WumbrError("a rule is compared with plain MBR; name a --utility other than none")
        decoded = shlex.join(settings.decode_flags)
        for name in rule.features:
            if name in MODEL_FEATURES and name not in decoded:
                raise WumbrError(f"{name} needs --mbr-features {name} in decode_flags; add that")
            if not (is_computed(name) or name in MODEL_FEATURES):
                raise WumbrError(f"there is no feature {name}; docs/tune.md lists them")


def check_design(settings: ExperimentConfig, design: Design) -> None:
    for pool in design.pools.values():
        size = pool.searches * pool.samples
        if size > MAX_HYPOTHESES:
            names = "samples, or give fewer seeds"
            if size > settings.members * settings.samples:
                names = "scaling_members or scaling_samples"
            raise WumbrError(
                f"decode/{pool.name} would have {size:,} hypotheses for each sentence, and the "
                f"limit is {MAX_HYPOTHESES:,}; lower {names}"
            )
        most = MAX_DEV_HYPOTHESES // (size + pool.references)
        if pool.dev and settings.tune_sentences > most:
            raise WumbrError(
                f"a rule is tuned on {MAX_DEV_HYPOTHESES:,} hypotheses at most; lower samples, or "
                f"set tune_sentences to {most:,} or less"
            )
    if any(system.estimator == "blocks" for system in design.systems.values()):
        with blaming("rerank_flags, in the rows of seq with blocks"):
            mbr_settings("rerank", ["--estimator", "blocks", *settings.rerank_flags])
