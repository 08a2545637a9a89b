"""What the report says about how its systems were made. Each sentence follows the settings."""

import shlex
from collections.abc import Collection

from settings import Settings

# Under beam search, a tuned rule's pseudo-references are so many times N samples, drawn with this
# --sampling-epsilon.
RULE_REFERENCES, RULE_EPSILON = 2, 0.02

# The flags under which samples are no longer those of the model's own distribution.
RESHAPING = {
    "--sampling-epsilon": "Epsilon sampling",
    "--sampling-topp": "Nucleus sampling",
    "--sampling-topk": "Top-k sampling",
    "--temperature": "Sampling with a temperature",
}
# A table's caption explains each of these that its rows use.
TERMS = {
    "mean": "The best mean is the weights of the best run.",
    "unimodal": "Unimodal is M draws from the best run's posterior.",
    "snapshot": "Snapshot is M of the best run's epochs.",
    "mixture": "Mixture is the weights of M runs.",
    "average": "Averaged epochs is the mean of the best run's weights over several epochs.",
    "long": "The long run is one run, trained for as many epochs as the M runs together.",
    "adams": "The Adam ensemble is the Adam runs, combined as by tok.",
    "cycles": "The Adam cycles are M restarts of the rate, one after another, combined as by tok.",
    "blocks": "Under seq each member searches alone; blocks compares hypotheses within a member, "
    "and pooled across all.",
    "tok": "Under tok one search uses the members' mean probability.",
    "builtin": "Plain beam search is 5 wide, and the built-in rule has a search of its own.",
    "rule": "The tuned rule is fitted on the validation set.",
}
RECIPES = {
    "default": "the default recipe",
    "paper": "the paper's recipe",
    "last release": "the last release's default recipe",
}


def recipe(settings: Settings) -> str:
    if settings.runs:
        return "The runs were trained outside the pipeline."
    changed = settings.ivon_flags and settings.recipe != "last release"
    changes = f", changed by {shlex.join(settings.ivon_flags)}" if changed else ""
    return f"IVON was trained with {RECIPES[settings.recipe]}{changes}."


def search_title(settings: Settings, search: str) -> str:
    given = {word.partition("=")[0] for word in (*settings.decode_flags, *settings.sampling_flags)}
    if search == "beam":
        diverse = given & {"--diverse-beam-groups", "--diversity-rate"}
        return "Diverse beam search" if diverse else "Beam search"
    titles = [title for flag, title in RESHAPING.items() if flag in given]
    if len(titles) > 1:
        return "Truncated sampling"
    return titles[0] if titles else "Ancestral sampling"


def table_caption(settings: Settings, search: str, shown: Collection[str]) -> str:
    """`shown` has the posteriors, aggregations and estimators of the table's rows."""
    sentences = [f"{_sizes(settings)}, unless a label differs.", _utility(settings)]
    sentences += [text for term, text in TERMS.items() if term in shown]
    if "rule" in shown and search == "beam":
        count = RULE_REFERENCES * settings.samples
        sentences.append(f"Its pseudo-references are {count} samples (epsilon {RULE_EPSILON}).")
    return " ".join(sentences)


def figure_captions(settings: Settings) -> dict[str, str]:
    method = f"The estimator of seq is blocks. {_utility(settings)}"
    scaling = f"{method} Where it can be, a smaller pool is part of a larger one."
    if "mixture" in settings.posteriors:
        scaling += " The mixture adds the runs' means from best to worst."
    if {"mixture", "unimodal"} <= set(settings.posteriors):
        scaling += f" Above M = {settings.members}, its members are draws from every run."
    return {
        "diversity": f"{_sizes(settings)}. {TERMS['tok']} {_utility(settings)}",
        "coverage": f"{_sizes(settings)}. {method}",
        "scaling": scaling,
    }


def _sizes(settings: Settings) -> str:
    return f"M = {settings.members} members and N = {settings.samples} hypotheses for each search"


def _utility(settings: Settings) -> str:
    flags = shlex.join(settings.rerank_flags)
    return f"MBR has the flags {flags}." if flags else "MBR's utility is BLEU."
