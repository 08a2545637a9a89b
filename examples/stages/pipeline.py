"""Runs an experiment from raw data to its report. Run it again to carry on where it stopped."""

import argparse
import importlib.util
import shutil
import signal
import sys
from pathlib import Path

from corpora import CUSTOM, Corpus
from local import make_slots, run_tasks
from log_warnings import summarise, warn
from own_corpus import find_corpus
from plan import STAGES, plan_tasks
from rehearse import rehearse_once
from settings import ExperimentConfig, load_settings
from slurm import refuse_while_queued, submit
from tasks import Task, Workspace

from fairseq_wumbr.core.errors import WumbrError, exit_on_error


def parse_arguments() -> argparse.Namespace:
    def count(text: str) -> int:
        if not 0 < int(text) <= 1024:
            raise argparse.ArgumentTypeError("must be from 1 to 1024")
        return int(text)

    parser = argparse.ArgumentParser(prog="run.sh", description=__doc__)
    add = parser.add_argument
    add("settings", type=Path, help=argparse.SUPPRESS)
    add("--work", type=Path, metavar="DIR", help="where everything goes (default: in runs/)")
    add("--data", type=Path, metavar="DIR", help="your corpus, or a local copy of a public one")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="change a setting")
    add("--until", choices=STAGES, default=STAGES[-1], help="stop after this stage")
    add("--status", action="store_true", help="list the tasks and their folders; run nothing")
    add("--slurm", action="store_true", help="submit the stages as Slurm job arrays")
    add("--jobs", type=count, help="tasks at once (default: one a GPU; with none, one a core)")
    add("--threads", type=count, help="for each task (default: OMP_NUM_THREADS, or cores / jobs)")
    args = parser.parse_args()
    if args.slurm and (args.jobs or args.threads):
        raise WumbrError("--jobs and --threads do not apply to --slurm; set slurm_flags instead")
    if args.slurm and not shutil.which("sbatch"):
        raise WumbrError("--slurm needs sbatch, which is not on the PATH")
    return args


def check_packages(corpus: Corpus) -> None:
    """Now, and not after days of training."""
    subwords = ["sacremoses", "subword_nmt"] if corpus.archives else ["sentencepiece"]
    if corpus.binarised:
        subwords = ["sacremoses"] if "moses" in corpus.detokenize else []
    for package in ("matplotlib", *subwords):
        if importlib.util.find_spec(package) is None:
            raise WumbrError(
                f"{package} is missing; in the checkout, run: pip install '.[examples,plot]'"
            )


def print_status(workspace: Workspace, tasks: list[Task]) -> None:
    for task in tasks:
        folder = workspace.folder(task)
        state = "done" if workspace.is_done(task) else "ready" if folder else "waiting"
        print(f"{state:8}{folder or workspace.root / task.name}")


def print_warnings(workspace: Workspace) -> None:
    """Those of finished tasks, which may have run under Slurm, or days ago."""
    found = {name: workspace.warnings(task) for name, task in workspace.tasks.items()}
    for line in summarise(found):
        warn(line)


def slurm_flags(settings: ExperimentConfig, tasks: list[Task]) -> dict[str, tuple[str, ...]]:
    """For each stage, whose tasks are one job array."""
    flags = dict.fromkeys(STAGES, settings.slurm_flags)
    for stage in {task.stage for task in tasks if task.gpu}:
        flags[stage] += settings.slurm_gpu_flags
    return flags


def run(args: argparse.Namespace) -> None:
    settings = load_settings(args.settings, args.set)
    planned = plan_tasks(settings, args.data, args.settings.parent / "paper.csv")
    corpus = find_corpus(settings, args.data)
    name = f"{corpus.source}-{corpus.target}" if settings.corpus == CUSTOM else settings.corpus
    root = args.work or Path("runs", name)
    workspace = Workspace(root, planned)
    stages = STAGES[: STAGES.index(args.until) + 1]
    tasks = [task for task in planned if task.stage in stages]
    if args.status:
        print_status(workspace, tasks)
        print_warnings(workspace)
        return
    check_packages(corpus)
    refuse_while_queued(root)
    if "train" in stages:
        rehearse_once(settings, corpus, workspace)
    workspace.point_at_results()
    print_warnings(workspace)
    if args.slurm:
        # Compute nodes often cannot reach the internet.
        run_tasks(workspace, [task for task in tasks if task.stage == "fetch"], [{}])

    todo = [task for task in tasks if not workspace.is_done(task)]
    print(f"{len(tasks) - len(todo)} of {len(tasks)} tasks are done already", flush=True)
    if args.slurm and todo:
        submit(workspace, todo, slurm_flags(settings, todo))
        return
    run_tasks(workspace, todo, make_slots(args.jobs, args.threads))
    if "report" in stages:
        print(f"the report is {root / 'report' / 'report.html'}")


@exit_on_error()
def main() -> None:
    # Unwinding the stack ends the commands that are running.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, lambda number, _frame: sys.exit(128 + number))
    try:
        run(parse_arguments())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        raise WumbrError(str(error)) from None


if __name__ == "__main__":
    main()
