"""One line, instead of a traceback, when a run diverges or runs out of memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fairseq_wumbr.core.errors import WumbrError, exit_on_error, is_out_of_memory


@contextmanager
def explaining_memory() -> Iterator[None]:
    """fairseq skips a batch that is too large for a GPU, and crashes on any other shortage."""
    with exit_on_error():
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise WumbrError(
                "out of memory; lower --max-tokens or --batch-size and raise --update-freq to"
                " match, or train a smaller model"
            ) from None


def explained_step(trainer: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with explaining_memory():
        try:
            return step(*args, **kwargs)
        except Exception as error:
            if divergence := _divergence_behind(error):
                raise WumbrError(_diverged(trainer, divergence)) from None
            raise


def _divergence_behind(error: BaseException | None) -> BaseException | None:
    """fairseq repeats the batch to find the layer at fault, with hooks that can fail themselves."""
    while error is not None and not isinstance(error, FloatingPointError):
        error = error.__context__
    return error


def _diverged(trainer: Any, error: BaseException) -> str:
    detail = str(error).partition("\n")[0]
    crash = os.path.join(trainer.cfg.checkpoint.save_dir, "crash.pt")
    return (
        f"training diverged in update {trainer.get_num_updates() + 1} ({detail}); lower --lr or"
        f" --clip-radius, or raise --ess. The state before that update is in {crash}"
    )
