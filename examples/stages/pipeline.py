"""Runs an experiment from raw data to its report. Run it again to carry on where it stopped."""

import argparse
import fcntl
import math
import shutil
import signal
import sys
from pathlib import Path

import last_release
from check import check_commands, disk_needed
from corpora import CUSTOM, find_corpus
from launch import SNAKEMAKE_LOG, check_slurm, run_snakemake, slurm_resources
from log_warnings import read_warnings, summarise, warn
from plan import STAGES, plan_steps
from settings import load_settings
from steps import DONE, LOG, PLAN, Step, hash_of, identity, link, run_step

from fairseq_wumbr.core.errors import WumbrError, exit_on_error, handle_stop_signals
from fairseq_wumbr.report.experiment import PARTS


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
    add("--dry-run", action="store_true", help="check the settings and print each command")
    add("--only", action="append", choices=PARTS, help="make only this table or figure")
    add("--until", choices=STAGES, default=STAGES[-1], help="stop after this stage")
    add("--status", action="store_true", help="list the steps and their folders; run nothing")
    add("--slurm", action="store_true", help="run each step as a Slurm job")
    add("--jobs", type=count, help="steps at once (default: one a GPU; with none, one a core)")
    add("--threads", type=count, help="for each step (default: OMP_NUM_THREADS, or cores / jobs)")
    args = parser.parse_args()
    if args.slurm and (args.jobs or args.threads):
        raise WumbrError("--jobs and --threads do not apply to --slurm; set slurm_flags instead")
    return args


def name_folders(work: Path, steps: dict[str, Step]) -> list[Step]:
    """Give each step its folder. Returns the steps that have yet to run."""
    for step in steps.values():
        inputs = {name: identity(work / steps[each].folder) for name, each in step.inputs.items()}
        own = f"{step.name}.{hash_of([step.command, step.files, inputs])[:10]}"
        step.folder = last_release.finished_folder(work, step, inputs) or own
    return [step for step in steps.values() if not (work / step.folder / DONE).exists()]


def update_links(work: Path, steps: dict[str, Step], todo: list[Step]) -> None:
    """Link to finished steps, and remove links to results of other settings or inputs."""
    for step in steps.values():
        path = work / step.name
        if path.exists() and not path.is_symlink():
            raise WumbrError(f"{path} is in the way; move it, or choose another --work folder")
        if step not in todo:
            link(path, work / step.folder)
        elif not last_release.is_old(path):  # that release's results stay until they are replaced
            path.unlink(missing_ok=True)


def print_status(work: Path, steps: dict[str, Step], todo: list[Step]) -> None:
    unfinished = {step.name for step in todo}
    for step in steps.values():
        state = "waiting" if unfinished.intersection(step.inputs.values()) else "ready"
        print(f"{state if step.name in unfinished else 'done':8}{work / step.folder}")


def print_warnings(work: Path, steps: dict[str, Step]) -> None:
    """Repeat the warnings of all finished steps, which may have run under Slurm, or days ago."""
    logs = {name: read_warnings(work / step.folder / LOG) for name, step in steps.items()}
    for line in summarise(logs):
        warn(line)


def describe_disk(work: Path, needed: float) -> str:
    existing = next(folder for folder in (work, *work.resolve().parents) if folder.exists())
    needed, free = math.ceil(needed / 1e8) / 10, shutil.disk_usage(existing).free / 1e9
    return f"They need up to {needed:,} GB of disk, and {free:,.0f} GB are free." if needed else ""


def failure(work: Path, step: Step) -> str:
    log = work / f"{step.folder}.partial" / LOG
    last_line = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
    return f"{step.name} failed; see {log}\n  {last_line[:1000]}"


def check_finished(work: Path, left: list[Step]) -> None:
    """Name the steps that failed: those that Snakemake started, and that are not done."""
    started, failures = (work / PLAN).stat().st_mtime, []
    for step in left:
        log = work / f"{step.folder}.partial" / LOG
        if log.exists() and log.stat().st_mtime >= started:
            failures.append(failure(work, step))
    if left:
        raise WumbrError("\n".join(failures) or f"Snakemake stopped; see {work / SNAKEMAKE_LOG}")


def run(args: argparse.Namespace) -> None:
    settings = load_settings(args.settings, args.set)
    slurm_resources(settings.slurm_flags + settings.slurm_gpu_flags)  # refuses bad flags early
    corpus = find_corpus(settings, args.data, needs_data=not args.dry_run)
    name = f"{corpus.source}-{corpus.target}" if settings.corpus == CUSTOM else settings.corpus
    work = args.work or Path("runs", name)
    settings = last_release.keep_ivon_flags(work, settings)
    whole = plan_steps(settings, corpus, args.settings.parent / "paper.csv", args.only)
    unfinished = name_folders(work, whole)
    stages = STAGES[: STAGES.index(args.until) + 1]
    steps = {name: step for name, step in whole.items() if step.stage in stages}
    todo = [step for step in unfinished if step.name in steps]

    if args.status:
        print_status(work, steps, todo)
        print_warnings(work, steps)
        return
    if args.slurm:
        check_slurm(work, settings)
    disk = ""
    if "train" in stages or args.dry_run:  # the steps after --until are checked too
        parameters = check_commands(settings, corpus, unfinished)
        disk = describe_disk(work, disk_needed(settings, corpus, todo, parameters))
    if args.dry_run:
        for step in todo:
            inputs = "".join(f", in/{name} is {each}" for name, each in step.inputs.items())
            print(f"# {step.name}{inputs if step.stage != 'experiment' else ''}")
            print(step.command_line)
        print(f"\nThe settings are in order. {len(todo)} of {len(steps)} steps would run. {disk}")
        return

    work.mkdir(parents=True, exist_ok=True)
    with (work / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise WumbrError(f"another run.sh is working in {work}; wait, or stop it") from None
        except OSError:
            warn(f"{work} cannot be locked, so start only one run.sh in it at a time")
        # The data is fetched here, since compute nodes often cannot reach the internet, and
        # since the names of all later folders depend on its content.
        if steps["fetch"] in todo and not run_step(work, steps["fetch"], steps):
            raise WumbrError(failure(work, steps["fetch"]))
        todo = name_folders(work, steps)
        update_links(work, steps, todo)
        print(f"{len(todo)} of {len(steps)} steps have yet to run. {disk}", flush=True)
        if todo:
            if args.slurm:
                print(f"Leave this command running. {work / SNAKEMAKE_LOG} shows its jobs.")
            run_snakemake(work, list(steps.values()), todo, args, settings)
        print_warnings(work, steps)
        if todo:
            check_finished(work, name_folders(work, steps))
    if "report" in steps:
        print(f"the report is {work / 'report' / 'report.html'}")


@exit_on_error()
def main() -> None:
    handle_stop_signals()
    try:
        run(parse_arguments())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        raise WumbrError(str(error)) from None


if __name__ == "__main__":
    main()
