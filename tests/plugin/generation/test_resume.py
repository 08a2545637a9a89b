"""`--mbr-resume` ends with what a run that was never stopped ends with."""

import signal
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
from decoding_rig import Run, configuration, generate_words
from decoding_rig import generate as generate_in_process
from fairseq_cli import generate as generate_command
from harness import run

from fairseq_wumbr import WumbrError
from fairseq_wumbr.decoding.scheduler import Scheduler
from fairseq_wumbr.formats.pool_file import pool_writer
from fairseq_wumbr.formats.resume_file import ResumeFile

FLAGS = "--mbr-aggregation seq --sampling --beam 3 --nbest 3 --batch-size 2 --mbr-print-confidence"
# Runs a command, and kills it at the given call of one of our functions.
KILLER = """
import importlib, os, pkgutil, signal, sys
command, owner, name, fatal = (sys.argv.pop(1) for _ in range(4))
main, owner = importlib.import_module(command).cli_main, pkgutil.resolve_name(owner)
stock, calls = getattr(owner, name), []
def counted(*args, **kwargs):
    calls.append(1)
    if len(calls) == int(fatal):
        os.kill(os.getpid(), signal.SIGKILL)
    return stock(*args, **kwargs)
setattr(owner, name, counted)
main()
"""
SEARCH = "fairseq_wumbr.decoding.scheduler:Scheduler run"


def kill(command, words, where, **options):
    program = [sys.executable, "-c", KILLER, f"fairseq_cli.{command}", *where.split()]
    done = run(*program, *words, check=False, **options)
    assert done.returncode == -signal.SIGKILL, done.stderr


@pytest.fixture
def searches(monkeypatch):
    stock, calls = Scheduler.run, []
    monkeypatch.setattr(Scheduler, "run", lambda *args: calls.append(1) or stock(*args))
    return calls


@pytest.mark.parametrize(
    ("where", "left"),
    [
        (f"{SEARCH} 3", 2),
        *(
            pytest.param(where, 0, marks=pytest.mark.slow)
            for where in (
                "pathlib:Path replace 1",  # as the pool file is renamed
                "fairseq_wumbr.formats.resume_file:ResumeFile remove 1",
            )
        ),
    ],
)
def test_a_killed_run_carries_on(
    generate, corpus, ivon_checkpoint, adam_checkpoint, tmp_path, searches, where, left
):
    whole, flags = generate(FLAGS), f"{FLAGS} --mbr-resume"
    (folder := tmp_path / "killed").mkdir()
    pool, kept = folder / "pool.jsonl", folder / "pool.jsonl.resume"
    kill("generate", generate_words(corpus, ivon_checkpoint, f"{flags} --mbr-output {pool}"), where)
    before = kept.read_bytes()
    for path, other, message in (
        (ivon_checkpoint, "--remove-bpe", "--post-process was None and is now subword_nmt"),
        (adam_checkpoint, "", "the checksum of --path was"),
    ):
        with pytest.raises(WumbrError, match=f"{kept} is from another run: {message}"):
            generate_in_process(corpus, path, f"{flags} {other}", pool)
    assert kept.read_bytes() == before

    searches.clear()
    resumed = generate_in_process(corpus, ivon_checkpoint, f"{flags} --log-interval 7", pool)
    assert len(searches) == left
    assert resumed.printed == whole.printed
    assert pool.read_bytes() == whole.pool.read_bytes()
    assert list(folder.iterdir()) == [pool]


@pytest.mark.slow
def test_interactive_resumes_only_on_the_same_input(corpus, ivon_checkpoint, tmp_path):
    def words(name, more=""):
        flags = f"{FLAGS} --buffer-size 2 --mbr-output {tmp_path / name} {more}"
        return generate_words(corpus, ivon_checkpoint, flags)

    typed = (corpus / "test.src-tgt.src").read_text()
    whole = run("fairseq-interactive", *words("whole.gz"), input=typed)
    resuming = words("pool.gz", "--mbr-resume")
    kill("interactive", resuming, f"{SEARCH} 3", input=typed)
    other = run("fairseq-interactive", *resuming, input=f"w1 {typed}", check=False)
    assert other.returncode == 1 and "is from a run on other input" in other.stderr
    resumed = run("fairseq-interactive", *resuming, input=typed)
    assert "resuming after the 2 batches" in resumed.stderr
    for kind in "DPQ":
        assert Run(resumed.stdout, None).lines(kind) == Run(whole.stdout, None).lines(kind) != []
    assert (tmp_path / "pool.gz").read_bytes() == (tmp_path / "whole.gz").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pool.gz", "whole.gz"]


def test_interactive_keeps_its_batches_when_the_input_is_short(corpus, adam_checkpoint, tmp_path):
    pool, kept = tmp_path / "pool", tmp_path / "pool.resume"
    flags = f"{FLAGS} --buffer-size 2 --max-source-positions 5 --mbr-output {pool} --mbr-resume"
    words = generate_words(corpus, adam_checkpoint, flags)
    first = run("fairseq-interactive", *words, input="w1\n" * 4 + "w2 " * 9, check=False)
    assert first.returncode == 1 and "error: line 5 is longer than the limit" in first.stderr
    before = kept.read_bytes()
    second = run("fairseq-interactive", *words, input="w1\n" * 2, check=False)
    assert second.returncode == 1 and "error: the input ended early" in second.stderr
    assert list(tmp_path.iterdir()) == [kept] and kept.read_bytes() == before


def test_a_live_job_with_the_same_output_is_left_alone(corpus, adam_checkpoint, tmp_path):
    pool = tmp_path / "pool"
    with pool_writer(pool) as live:
        live.write_line("{}")
        generate_in_process(corpus, adam_checkpoint, f"{FLAGS} --mbr-resume", pool)
    assert pool.read_text() == "{}\n"


OWN_UTILITY = """
import itertools
calls = itertools.count()
def utility(candidates, references, source):
    if next(calls) == 2:
        raise KeyboardInterrupt
    return [[1] * len(references)] * len(candidates)
"""


def test_a_changed_function_or_an_appended_output_is_refused(
    corpus, adam_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (module := tmp_path / "stopping.py").write_text(OWN_UTILITY)
    flags = f"{FLAGS} --mbr-utility stopping:utility --mbr-output pool --mbr-resume"
    parser = generate_command.options.get_generation_parser()
    words = generate_words(corpus, adam_checkpoint, flags)
    args = generate_command.options.parse_args_and_arch(parser, words)

    def generate(mode):
        with open("printed", mode) as printed, redirect_stdout(printed):
            generate_command.main(configuration(args))

    with pytest.raises(KeyboardInterrupt):
        generate("w")
    with pytest.raises(WumbrError, match="redirect with > and not >>"):
        generate("a")
    module.write_text(OWN_UTILITY.replace("[1]", "[2]"))
    with pytest.raises(WumbrError, match=r"the checksum of stopping\.py was"):
        generate("w")
    module.write_text(OWN_UTILITY)
    generate("w")
    assert len(Run((tmp_path / "printed").read_text(), None).outputs) == 8


def test_empty_input_does_not_replace_a_finished_pool(tmp_path):
    file = ResumeFile(str(tmp_path / "pool.resume"), {})
    file.check_complete()
    (tmp_path / "pool").write_text("{}\n")
    with pytest.raises(WumbrError, match="pool would be emptied"):
        file.check_complete()


def test_another_writer_is_noticed_without_a_lock(tmp_path):
    # The locks of one process do not exclude each other.
    first, second = (ResumeFile(str(tmp_path / "pool.resume"), {}) for _ in range(2))
    first.append({})
    with pytest.raises(WumbrError, match="another run is writing"):
        second.append({})


def test_a_file_cut_at_any_byte_keeps_its_whole_batches(tmp_path):
    path, entries = tmp_path / "pool.resume", [{"text": "ä\n\u2028"}, {"text": "b"}]
    file = ResumeFile(str(path), {"--beam": "2"})
    for entry in entries:
        file.append(entry)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        file = ResumeFile(str(path), {"--beam": "2"})
        stored = max(0, whole[:size].count(b"\n") - 1)
        assert list(iter(file.read_next, None)) == entries[:stored]
        for entry in entries[stored:]:
            file.append(entry)
        assert list(file.entries_so_far()) == entries
        assert path.read_bytes() == whole

    path.write_bytes(whole.replace(b'"b"', b'"c"'))
    assert ResumeFile(str(path), {"--beam": "2"}).stored == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes\n", "is no resume file"),
        ('{"format": "wumbr-resume", "version": 2, "run": {}}\n', "has version 2"),
        ('{"format": "wumbr-resume", "vers\n', "is damaged"),
    ],
)
def test_other_files_are_left_alone(tmp_path, content, message):
    (path := tmp_path / "pool.resume").write_text(content)
    with pytest.raises(WumbrError, match=f"{path} {message}"):
        ResumeFile(str(path), {})
    assert path.read_text() == content


def test_two_runs_do_not_share_a_file(tmp_path):
    path = str(tmp_path / "pool.resume")
    held = ResumeFile(path, {})
    code = f"from fairseq_wumbr.formats.resume_file import ResumeFile; ResumeFile({path!r}, {{}})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"another run is writing {held.path}" in done.stderr
