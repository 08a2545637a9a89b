"""The hallucination score: the cosine between the embeddings of a source and its translation."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fairseq_wumbr.utilities.pretrained import choose_device, loading


class Labse:
    """`model` is the hub name or the folder of any multilingual sentence-transformers model."""

    def __init__(self, model: str, device: str | None = None) -> None:
        chosen = choose_device(device)
        with loading("LaBSE", model):
            from sentence_transformers import SentenceTransformer

            self._model = SentenceTransformer(model, device=str(chosen))

    def score(self, pairs: Sequence[tuple[str, ...]]) -> NDArray[np.float64]:
        """100 times the cosine of each (source, translation). Memory grows with their number."""
        distinct = dict.fromkeys(text for pair in pairs for text in pair)
        row = {text: index for index, text in enumerate(distinct)}
        unit = self._model.encode(list(row), normalize_embeddings=True, show_progress_bar=False)
        return np.array([100 * float(unit[row[a]] @ unit[row[b]]) for a, b in pairs])
