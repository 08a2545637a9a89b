"""A guess at a layout that we do not read unasked. It is only ever shown to the user."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.formats.names import RANKED_ID

# What other tools call each part, the likeliest first.
_NAMES = {
    "hypothesis": "translations hypotheses hyps candidates predictions generations samples "
    "completions outputs responses resps nbest output hypothesis hyp predict prediction pred "
    "translation mt candidate generated_text translation_text output_text rec_text pred_text "
    "completion response content transcript transcription answer system sys text sentence",
    "reference": "references refs reference ref labels label targets target tgt trg gold",
    "source": "source src prompt input inputs instruction messages request",
    "id": "custom_id source_id src_id sentence_id sent_id segment_id seg_id utterance_id utt_id "
    "uttid utt key id idx index audio_filepath file path",
    "score": "scores score costs cost sequences_scores confidence",
    "logprob": "cumulative_logprob logprob log_prob logp",
}
NAMES = {part: names.split() for part, names in _NAMES.items()}
_SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class Wanted:
    """What the command needs from a file.

    `role` is `hypothesis` or `reference`. `lists` says that the one file must hold several
    hypotheses for each source, and `counted` that -n gives their number. With `verbatim`, a
    structure that is no known format is text.
    """

    role: str = "hypothesis"
    lists: bool = False
    counted: bool = False
    verbatim: bool = False


@dataclass(frozen=True)
class Guess:
    """`options` holds the fields of `ReadOptions` that would read the file, if there are any.

    `first_text` is what they take for its first text. `as_it_stands` is the `--format` that reads
    the file with the structure left in.
    """

    cause: str
    options: Mapping[str, str | bool] = field(default_factory=dict)
    first_text: str = ""
    as_it_stands: str = "text"

    @property
    def shown_text(self) -> str:
        cut = len(self.first_text) > _SHOWN_CHARACTERS
        return repr(self.first_text[:_SHOWN_CHARACTERS] + ("..." if cut else ""))


class LayoutError(WumbrError):
    """A file that needs options to be read. Whoever knows the command can spell it out."""

    def __init__(self, path: str, name: str, guess: Guess):
        super().__init__(f"{name}: {guess.cause}")
        self.path = path
        self.guess = guess


def name_rank(name: str, part: str) -> int | None:
    """The place of a column's name or a key among NAMES[part]. `Ref_2` counts as `ref`."""
    plain = re.sub(r"[ -]", "_", name.strip().lower()).rstrip("0123456789_")
    return NAMES[part].index(plain) if plain in NAMES[part] else None


def score_options(field: str, name: str, scores: Sequence[float]) -> dict[str, str | bool]:
    """Positive scores are usually costs, as Sockeye's and Nematus's are."""
    if all(score <= 0 for score in scores):
        return {"score_field": field}
    is_gain = re.search("conf|prob|reward|bleu|chrf|comet", name.lower()) or min(scores) < 0
    return {"score_field": field, "better_scores": "higher" if is_gain else "lower"}


def id_options(field: str, ids: Sequence[str], wanted: Wanted) -> dict[str, str | bool]:
    """None at all where the numbers are ranks within each list, and no ids of sources."""
    is_scattered = len(list(groupby(ids))) > len(set(ids))
    if is_scattered and wanted.counted and all(each.rstrip(".").isdecimal() for each in ids):
        return {}
    if wanted.lists and len(set(ids)) == len(ids) and _are_ranked(ids):
        return {"id_field": field, "ranked_ids": True}
    return {"id_field": field}


def _are_ranked(ids: Sequence[str]) -> bool:
    ranks: dict[str, list[str]] = {}
    for each in ids:
        if not (match := RANKED_ID.fullmatch(each)):
            return False
        ranks.setdefault(match[1], []).append(match[2])
    return 1 < len(ranks) < len(ids) and all("1" in each or "0" in each for each in ranks.values())
