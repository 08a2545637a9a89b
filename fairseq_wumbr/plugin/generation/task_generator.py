"""Reads off the generator that a task builds: its end token, its tags and whether it is plain."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from fairseq import search as stock_search
from fairseq.sequence_generator import SequenceGenerator, SequenceGeneratorWithAlignment

from fairseq_wumbr.core.errors import WumbrError, spelled

# (models, generation flags) -> the task's own generator
Build = Callable[[list[Any], Namespace], Any]

# We do the sampling ourselves, whichever engine runs.
NO_SAMPLING = {"sampling": False, "sampling_topk": -1, "sampling_topp": -1}
# The flags that replace the search, with the values that switch them off.
NO_STRATEGY = {
    "constraints": None,
    "diverse_beam_groups": -1,
    "diversity_rate": -1,
    "match_source_len": False,
    "prefix_allowed_tokens_fn": None,
}


def own_generator(build: Build, models: list[Any], generation: Any, task: str) -> Any:
    """The task's generator for these flags. Refuses a task that ignores one of them."""
    if not all(hasattr(model, "encoder") and hasattr(model, "decoder") for model in models):
        raise WumbrError(f"MBR needs a model with an encoder and a decoder, unlike --task {task}'s")
    try:
        generator = build(models, Namespace(**{**generation, **NO_SAMPLING}))
    except (ValueError, Warning) as error:  # speech_to_text raises both
        raise WumbrError(f"--task {task}: {error}") from None
    if not isinstance(generator, SequenceGenerator):
        raise WumbrError(
            f"--mbr-aggregation cannot serve --task {task}, whose {type(generator).__name__} is no"
            " SequenceGenerator; drop one of them"
        )
    ignored = [] if _has_own_search(generator) else _strategies(generation)
    if generation["print_alignment"] and not isinstance(generator, SequenceGeneratorWithAlignment):
        ignored.append("print_alignment")
    if generation["lm_path"] and generator.lm_model is None:
        ignored.append("lm_path")
    if ignored:
        raise WumbrError(f"--task {task} ignores {spelled(ignored[0])}; drop the flag")
    if generation["sampling"] and _has_own_search(generator):
        raise WumbrError(f"--task {task} has its own search, which cannot sample; drop --sampling")
    return generator


def peculiarity(generator: Any, generation: Any) -> str | None:
    """What the task has put into its generator beyond the flags, if anything."""
    if type(generator) is not SequenceGenerator:
        return f"the task searches with a {type(generator).__name__}"
    if _has_own_search(generator):
        return f"the task searches with a {type(generator.search).__name__}"
    plain = {
        "beam_size": min(generation["beam"], generator.vocab_size - 1),
        "max_len_a": generation["max_len_a"],
        "max_len_b": generation["max_len_b"],
        "min_len": generation["min_len"],
        "normalize_scores": not generation["unnormalized"],
        "len_penalty": generation["lenpen"],
        "unk_penalty": generation["unkpen"],
        "temperature": generation["temperature"],
    }
    changed = [name for name, value in plain.items() if getattr(generator, name) != value]
    for name in ("token_indices_to_suppress", "lm_model"):
        if getattr(generator, name, None) is not None:
            changed.append(name)
    if generator.repeat_ngram_blocker is not None and not generation["no_repeat_ngram_size"]:
        changed.append("no_repeat_ngram_size")
    return f"the task sets its generator's {changed[0]}" if changed else None


def tag_symbols(task: Any, generator: Any) -> set[str]:
    """What the task strips from its output, and the tags of all its other languages."""
    symbols = {generator.tgt_dict[token] for token in generator.symbols_to_strip_from_output}
    for language in getattr(task, "langs", None) or ():
        symbols |= {f"__{language}__", f"[{language}]"}
    return symbols


def _has_own_search(generator: Any) -> bool:
    return type(generator.search) is not stock_search.BeamSearch


def _strategies(generation: Mapping[str, Any]) -> list[str]:
    return [name for name, off in NO_STRATEGY.items() if generation.get(name, off) != off]
