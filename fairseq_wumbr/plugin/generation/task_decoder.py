"""Runs a task's own `inference_step`, which is where it adds start tokens and language tags."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import CheckpointId
from fairseq_wumbr.decoding.engine import Batch
from fairseq_wumbr.generation.generator import PosteriorSequenceGenerator, Printed, batch_of


@dataclass(frozen=True)
class TaskDecoder:
    """`stock` is the generator that the task would have used.

    `signature` and `checkpoints` are the pool file's.
    """

    task: Any
    models: list[Any]
    stock: Any
    generator: PosteriorSequenceGenerator
    signature: str
    checkpoints: list[CheckpointId]
    reads_text: bool

    def step(
        self, sample: Any, ids: Tensor, answer: Callable[[Batch], list[Printed]], **forced: Any
    ) -> Any:
        """What the task makes of `answer`, which does the search that the task asks for."""
        calls = []

        def generate(_models: object, sample: Any, **arguments: Any) -> list[Printed]:
            calls.append(batch_of({**sample, "id": ids}, **arguments))
            if len(calls) > 1 or len(calls[0].source) != len(ids):
                raise self._not_one_search()
            return answer(calls[0])

        stand_in = _StandIn(self.stock, generate)
        result = self.task.inference_step(stand_in, self.models, sample, **forced)
        if not calls:
            raise self._not_one_search()
        return result

    def batch(self, sample: Any, ids: Tensor, **forced: Any) -> Batch:
        """The search that the task would ask for."""

        def interrupt(batch: Batch) -> list[Printed]:
            raise _Asked(batch)

        try:
            self.step(sample, ids, interrupt, **forced)
        except _Asked as asked:
            return asked.args[0]
        raise self._not_one_search()

    def _not_one_search(self) -> WumbrError:
        return WumbrError(
            f"--mbr-aggregation cannot serve {type(self.task).__name__}, which does not search"
            " once for each sentence; drop the flag"
        )


class _Asked(BaseException):
    """Not an `Exception`, which a task might catch."""


class _StandIn:
    """Looks like the task's generator, and calls `generate` in its place."""

    def __init__(self, stock: Any, generate: Callable[..., list[Printed]]) -> None:
        vars(self).update(_stock=stock, generate=generate)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __setattr__(self, name: str, value: object) -> None:
        raise WumbrError(
            f"--mbr-aggregation cannot serve a task that changes its generator's {name} between"
            " batches; drop the flag"
        )
