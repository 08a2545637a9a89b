"""`run.sh --slurm` against a real Slurm of one node, started here on loopback."""

import getpass
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import run
from pipeline_rig import BARE, TEST_SIZE, TINY, pipeline, unfinished, wait_until, write_toy_corpus

from fairseq_wumbr.formats.pool_file import read_pool_file

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "squeue", "scancel", "sinfo")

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
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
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


@pytest.mark.slow
def test_a_cancelled_job_is_resubmitted_and_shards_are_merged(cluster, tmp_path):
    data, work = write_toy_corpus(tmp_path / "raw data"), tmp_path / "my runs"
    job = ("multi30k", work, data, {**TINY, **BARE, "shards": 2, "max_epoch": 8})

    def submit():
        printed = pipeline(*job, "--slurm").stdout
        return dict(re.findall(r"submitted (\w+) as job (\d+)", printed))

    jobs = submit()
    assert " ".join(jobs) == "prepare train choose decode merge rerank experiment report"
    twice = pipeline(*job, "--slurm", check=False)
    assert twice.returncode == 1
    assert f"scancel {jobs['prepare']} {jobs['train']}" in twice.stderr

    first = work / "train/ivon-1/checkpoint1.pt"
    wait_until(first.exists)
    saved = first.stat().st_mtime_ns
    run("scancel", f"{jobs['train']}_0")
    # The other seed finishes, and Slurm drops the stages that wait for the array.
    wait_until(lambda: not queue())
    left = unfinished(*job)
    assert {"train/ivon-1", "report"} <= left
    assert "train/ivon-2" not in left

    assert "prepare" not in submit()
    wait_until(lambda: not queue(), 600)
    assert unfinished(*job) == set()
    assert first.stat().st_mtime_ns == saved
    assert len(json.loads((work / "train/ivon-1/run.json").read_text())["scores"]) == 8
    merged = read_pool_file(work / "merge/sampling-seq-mixture-M2-N4/pool.jsonl.gz")
    assert [record.pool.id for record in merged] == list(range(TEST_SIZE))
    assert "seq, mixture, pooled" in (work / "report/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_refused_submission_leaves_nothing_in_the_queue(cluster, tmp_path):
    settings = {**TINY, "slurm_flags": "--hold", "slurm_gpu_flags": "--partition none"}
    data = write_toy_corpus(tmp_path / "raw")
    result = pipeline("multi30k", tmp_path / "work", data, settings, "--slurm", check=False)
    assert "submitted prepare" in result.stdout
    assert "invalid partition" in result.stderr.lower()
    assert queue() == []


@pytest.mark.slow
def test_reranking_with_a_model_gets_the_gpu_flags(cluster, tmp_path):
    settings = {**TINY, **BARE, "slurm_flags": "--hold", "slurm_gpu_flags": "--comment gpu"}
    settings["rerank_flags"] = "--utility operator:add --device cuda"
    pipeline("multi30k", tmp_path / "work", write_toy_corpus(tmp_path / "raw"), settings, "--slurm")
    marked = {job for job in ask("squeue", "--noheader", "--format=%j:%k") if job.endswith(":gpu")}
    assert marked == {"wumbr-train:gpu", "wumbr-decode:gpu", "wumbr-rerank:gpu"}
