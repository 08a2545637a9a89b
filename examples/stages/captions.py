"""The report's words on how its systems were made. Each must be true of the settings in use."""

import shlex
from collections.abc import Collection

from corpora import Corpus
from settings import ExperimentConfig
from wumbr_flags import mbr_settings, with_tokenizer

from fairseq_wumbr.evaluation.options import METRICS

# The rule's references, under beam search: so many times N samples, with this --sampling-epsilon.
RULE_REFERENCES, RULE_EPSILON = 2, 0.02

# The flags under which samples are no longer those of the model's own distribution.
RESHAPING = {
    "--sampling-epsilon": "Epsilon sampling",
    "--sampling-topp": "Nucleus sampling",
    "--sampling-topk": "Top-k sampling",
    "--temperature": "Sampling with a temperature",
}
POSTERIORS = {
    "unimodal": "Unimodal is M draws from the best run's posterior.",
    "snapshot": "Snapshot is M of the best run's epochs.",
    "mixture": "Mixture is the weights of M runs.",
    "average": "Averaged epochs is the mean of the best run's weights over several epochs.",
    "long": "The long run is one run, trained for as many epochs as the M runs together.",
    "adams": "The Adam ensemble is the Adam runs, combined as by tok.",
    "cycles": "The Adam cycles are M restarts of the rate, one after another, combined as by tok.",
}


def search_title(settings: ExperimentConfig, search: str) -> str:
    given = {word.partition("=")[0] for word in (*settings.decode_flags, *settings.sampling_flags)}
    if search == "beam":
        diverse = given & {"--diverse-beam-groups", "--diversity-rate"}
        return "Diverse beam search" if diverse else "Beam search"
    titles = [title for flag, title in RESHAPING.items() if flag in given]
    if len(titles) > 1:
        return "Truncated sampling"
    return titles[0] if titles else "Ancestral sampling"


def table_caption(settings: ExperimentConfig, search: str, shown: Collection[str]) -> str:
    """`shown` has the posteriors, aggregations and estimators of the table's rows."""
    sizes = f"M = {settings.members} members and N = {settings.samples} hypotheses for each search"
    sentences = [f"{sizes}, unless a label differs.", _utility(settings)]
    sentences.append("The best mean is the weights of the best run.")
    sentences += [text for posterior, text in POSTERIORS.items() if posterior in shown]
    if "blocks" in shown:
        sentences.append(
            "Under seq each member searches alone; blocks compares hypotheses within a member, "
            "and pooled across all."
        )
    if "tok" in shown:
        sentences.append("Under tok one search uses the members' mean probability.")
    if "rule" in shown:
        rule = "The rule is tuned on the validation set"
        if search == "beam":
            rule += (
                f", with {RULE_REFERENCES * settings.samples} samples (epsilon {RULE_EPSILON}) as "
                "the utility's references"
            )
        sentences.append(f"{rule}.")
    return " ".join(sentences)


def figure_captions(settings: ExperimentConfig) -> dict[str, str]:
    method = f"The estimator is pooled. {_utility(settings)}"
    scaling = (
        f"{search_title(settings, 'sampling')}. {method} Smaller pools are parts of larger ones."
    )
    if "mixture" in settings.posteriors:
        scaling += " The mixture adds the runs from best to worst."
    return {
        "diversity": f"Each member searches alone. {method} The best mean has as many hypotheses "
        "as the ensembles.",
        "coverage": method,
        "scaling": scaling,
    }


def decoding_settings(settings: ExperimentConfig, corpus: Corpus) -> dict[str, str]:
    """Rows for the table of hyperparameters."""
    rows = {
        "Decoding": (*corpus.detokenize, *settings.decode_flags),
        "Sampling": settings.sampling_flags,
        "Reranking": with_tokenizer("rerank", settings.rerank_flags, corpus.tokenize),
        "Tuning": settings.tune_flags,
    }
    return {title: shlex.join(flags) for title, flags in rows.items() if flags}


def _utility(settings: ExperimentConfig) -> str:
    mbr = mbr_settings("rerank", settings.rerank_flags)
    text = f"MBR's utility is {METRICS.get(str(mbr.utility), mbr.utility)}"
    if mbr.weighting == "model":
        text += ", with references weighted by their probability"
    if mbr.approximation:
        text += f", approximated by {mbr.approximate}"
    return f"{text}."
