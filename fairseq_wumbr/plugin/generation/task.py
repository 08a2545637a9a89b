"""The task `translation_mbr`, which stands for the user's own task with our generator in it."""

import argparse
from typing import Any

from fairseq import tasks, utils
from fairseq.data.data_utils import infer_language_pair
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory
from fairseq_wumbr.plugin.generation.checkpoints import checkpoint_paths
from fairseq_wumbr.plugin.generation.flags import DEFAULT_TASK, TASK
from fairseq_wumbr.plugin.generation.task_wrapper import TaskWrapper
from fairseq_wumbr.plugin.generation.trained_task import check_trained_task


@tasks.register_task(TASK)
class MbrTask(tasks.LegacyFairseqTask):
    """Decode with several members of a posterior, and choose by minimum Bayes risk.

    It has no dataclass, so fairseq hands it every flag. `mbr_task` names the user's task.
    """

    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        tasks.get_task(parser.get_default("mbr_task") or DEFAULT_TASK).add_args(parser)

    @classmethod
    def setup_task(cls, args: argparse.Namespace, **kwargs: Any) -> TaskWrapper:
        if not hasattr(args, "mbr_task"):
            raise SystemExit(f"error: --task {TASK} is for decoding; train with --task translation")
        paths = checkpoint_paths(args.path, args.checkpoint_suffix)
        try:
            _check_language_pair(args)
            for path in paths:
                check_trained_task(path, args)
            task = tasks.setup_task(_own_config(args), **kwargs)
        except WumbrError:
            raise
        except Exception as error:  # a task objects to its flags with whatever comes to hand
            if is_out_of_memory(error):
                raise
            raise WumbrError(_why_not(args.mbr_task, error)) from error
        return TaskWrapper(task, args, paths)


def _check_language_pair(args: argparse.Namespace) -> None:
    if getattr(args, "source_lang", None) and getattr(args, "target_lang", None):
        return
    if args.mbr_task == DEFAULT_TASK:
        if None in infer_language_pair(utils.split_paths(args.data)[0]):
            raise WumbrError(
                f"no file in {args.data} shows the language pair; give --source-lang and"
                " --target-lang"
            )
    elif hasattr(args, "lang_pairs"):  # the task would set itself up for training
        raise WumbrError(f"--task {args.mbr_task} needs --source-lang and --target-lang; give both")


def _own_config(args: argparse.Namespace) -> Any:
    """What the user's task would get without MBR."""
    name = args.mbr_task
    flags = argparse.Namespace(**{**vars(args), "task": name, "_name": name})
    # Composing takes a second. It serves references to other groups, which the default task has
    # only under names that are flags too.
    if name == DEFAULT_TASK or name not in tasks.TASK_DATACLASS_REGISTRY:
        return flags
    return convert_namespace_to_omegaconf(flags).task


def _why_not(name: str, error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return (
            f"cannot read {error.filename}: {error.strerror}; give the folder that"
            " fairseq-preprocess wrote"
        )
    detail = str(error).partition("\n")[0]
    return f"--task {name} cannot start ({detail}); give it the data and flags of its training"
