"""`run.sh --slurm` against a real Slurm of one node, started here on loopback."""

import getpass
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from archive_rig import pack_real_text
from harness import run
from pipeline_rig import BARE, TINY, command, pipeline, report_of, wait_until, write_toy_corpus

from fairseq_wumbr.formats.pool_file import read_pool_file

TIED = "decoder-input-output-embed"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scancel", "sinfo")

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MinJobAge=3600
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=test Nodes=ALL Default=YES State=UP
"""


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def ask(*command):
    return run(*command, check=False).stdout.split()


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"needs {missing[0]}: install slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack:
        # A socket's path must be short, which pytest's folders are not.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        text = CONFIGURATION.format(host=host, user=user, folder=folder, ports=free_ports(2))
        (folder / "slurm.conf").write_text(text)
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(*command):
            daemon = subprocess.Popen(command)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        paths = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        start("munged", "--foreground", *(f"--{k}={folder / name}" for k, name in paths.items()))
        wait_until((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%t") == ["idle"], 60)
        stack.callback(wait_until, lambda: not queue(), 60)
        stack.callback(ask, "scancel", "--partition=test")
        yield


def queue():
    return ask("sh", "-c", "sleep 0.5; squeue --noheader --format=%F")


def validation_bleu(folder):
    """Each epoch's, as fairseq logged it."""
    log = (folder / "log.txt").read_text(encoding="utf-8")
    return list(map(float, re.findall(r"'valid' subset \| loss .* \| bleu ([\d.]+)", log)))


@pytest.mark.slow
@pytest.mark.parametrize(("corpus", "shards"), [("iwslt14", 1), ("wmt14", 2)])
def test_from_archives_to_the_report_despite_an_early_stop(
    cluster, data_dir, tmp_path, corpus, shards
):
    data, work = tmp_path / "the archives", tmp_path / "my runs"
    test = pack_real_text(corpus, data_dir, data)
    # So few updates do not raise BLEU, and patience ends training before the first snapshot.
    settings = {name: TINY[name] for name in ("seeds", "report_flags")} | BARE
    settings |= {"subwords": 300, "max_epoch": 5, "first_snapshot_epoch": 4, "patience": 1}
    settings |= {"posteriors": "snapshot", "searches": "beam", "samples": 5, "shards": shards}
    settings |= {"model_flags": TINY["model_flags"].replace("all-embeddings", TIED)}
    settings |= {"decode_flags": "--max-len-b 8 --batch-size 2", "slurm_gpu_flags": "--nice=5"}
    settings |= {"slurm_flags": "--time 1-0 --mem 2G --nodes 1 --ntasks 1"}
    pipeline(corpus, work, data, settings, "--slurm", "--only", "table4")

    report = report_of(work)
    bleu = {name: validation_bleu(work / "train" / name) for name in ("ivon-1", "ivon-2")}
    for *rising, last in bleu.values():  # each run stopped at its first epoch that was no better
        assert rising == sorted(set(rising)) and last <= rising[-1]
    best = max(bleu, key=lambda name: max(bleu[name]))
    assert f"the snapshots are left out: {best} stopped after epoch {len(bleu[best])}," in report
    assert "| Beam search: best mean, N = 5 |" in report and "seq, snapshot" not in report
    pool = work / ("decode" if shards == 1 else "merge") / "beam-mean-M1-N5/pool.jsonl.gz"
    assert sorted(record.pool.id for record in read_pool_file(pool)) == list(range(len(test["de"])))
    jobs = run(
        "squeue", "--states=all", "--noheader", "--Format=comment:60,nice,timelimit,minmemory"
    )
    asked = {line.split()[0]: line.split()[1:] for line in jobs.stdout.splitlines()}
    assert asked["rule_train_ivon_1"] == ["5", "1-00:00:00", "2G"]
    assert asked["rule_report"] == ["0", "1-00:00:00", "2G"]


@pytest.mark.slow
def test_jobs_in_the_queue_are_not_submitted_twice_or_left_behind(cluster, tmp_path):
    data, work = write_toy_corpus(tmp_path / "raw"), tmp_path / "work"
    job = ("multi30k", work, data, TINY | BARE | {"slurm_flags": "--hold"})
    words = command(*job, "--slurm", "--until", "prepare")

    stopped = subprocess.Popen(words)
    wait_until(queue)
    stopped.terminate()
    stopped.wait()
    wait_until(lambda: not queue(), 120)

    killed = subprocess.Popen(words, start_new_session=True)
    wait_until(queue)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.wait()
    assert f"scancel {queue()[0]}" in run(*words, check=False).stderr


@pytest.mark.slow
def test_flags_that_slurm_refuses_are_found_before_any_work(cluster, tmp_path):
    settings = {**TINY, "slurm_gpu_flags": "--partition none"}
    data = write_toy_corpus(tmp_path / "raw")
    result = pipeline("multi30k", tmp_path / "work", data, settings, "--slurm", check=False)
    assert "invalid partition" in result.stderr.lower()
    assert not (tmp_path / "work").exists()
