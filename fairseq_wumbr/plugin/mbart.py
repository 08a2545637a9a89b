"""Makes `--task translation_from_pretrained_bart` run, in training and in decoding."""

from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask


def repair_task() -> None:
    """In fairseq 0.12 the task reads `self.args`, which its base class now calls `self.cfg`."""
    if not hasattr(TranslationFromPretrainedBARTTask, "args"):
        TranslationFromPretrainedBARTTask.args = _Alias()


class _Alias:
    """Not a property, so that a subclass can still set `self.args`."""

    def __get__(self, task: TranslationFromPretrainedBARTTask | None, kind: type) -> object:
        return self if task is None else task.cfg
