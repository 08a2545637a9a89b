"""The warning of a GPU that torch cannot use. A few lines of C stand in for NVIDIA's driver."""

import re
import sysconfig

import pytest
import torch
from decoding_rig import generate_words, run_generate
from fairseq.distributed import utils as distributed_utils
from fairseq_cli import train
from harness import run
from training_rig import IVON, command_line, parse

from fairseq_wumbr.plugin import unused_gpu

DRIVER = """
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv("STATUS")); }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("VERSION")); return 0; }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    compiler = sysconfig.get_config_var("CC").split()
    run(*compiler, "-shared", "-fPIC", "-x", "c", "-o", path, "-", input=DRIVER)
    return str(path)


@pytest.fixture
def machine(library, monkeypatch, tmp_path):
    def arrange(build="13.0", driver=12040, status=0, card="0x030200", visible="0"):
        device = tmp_path / "pci" / "0000:01:00.0"
        device.mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text(f"{card}\n")
        monkeypatch.setattr(unused_gpu, "PCI_DEVICES", device.parent)
        monkeypatch.setattr(unused_gpu, "DRIVER", library if driver else str(tmp_path / "none.so"))
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        for name, value in (
            ("VERSION", driver),
            ("STATUS", status),
            ("CUDA_VISIBLE_DEVICES", visible),
        ):
            monkeypatch.setenv(name, str(value))
        unused_gpu._warn_once.cache_clear()

    yield arrange
    unused_gpu._warn_once.cache_clear()


def said(caplog):
    return [each.getMessage() for each in caplog.records if each.name == unused_gpu.__name__]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (
            {},
            "CUDA 13.0, and the driver serves only 12.4; run .*'torch<2.11'",
        ),
        ({"driver": 11080}, "serves only 11.8; install a newer driver"),
        (
            {"build": None, "driver": 13000},
            "without CUDA; run .*pip install 'torch>=2.11'",
        ),
        ({"build": None}, "without CUDA; run .*pip install 'torch<2.11'"),
        ({"build": None, "driver": 11080}, "install a newer driver, and a CUDA build"),
        ({"build": "12.8"}, "torch.cuda.init"),  # a driver serves later minor versions too
        ({"driver": None}, "is missing; install NVIDIA's driver"),
        ({"status": 803}, "CUDA error 803"),
    ],
)
def test_it_names_the_fault_and_the_cure(machine, caplog, state, words):
    machine(**state)
    unused_gpu.warn_of_unused_gpu(False)
    (message,) = said(caplog)
    assert re.search(words, message)


@pytest.mark.parametrize(
    "state",
    [
        {"visible": ""},
        {"visible": "-1"},
        {"status": 100},
        {"driver": None, "card": "0x040300"},  # a sound card
        {"status": 34, "card": "0x040300"},  # the toolkit's stub of a driver
    ],
)
def test_it_is_silent_where_no_gpu_is_offered(machine, caplog, state):
    machine(**state)
    unused_gpu.warn_of_unused_gpu(False)
    assert not said(caplog)


@pytest.mark.parametrize("cpu", [False, True])
@pytest.mark.parametrize("command", ["train", "generate"])
def test_the_commands_warn_once(machine, corpus, ivon_checkpoint, tmp_path, caplog, command, cpu):
    machine(build=None)
    if command == "train":
        cfg = parse(command_line(corpus, tmp_path, f"{IVON} --max-update 1 --no-save"))
        cfg.common.cpu = cpu
        distributed_utils.call_main(cfg, train.main)
    else:
        words = generate_words(corpus, ivon_checkpoint, "--mbr-aggregation tok --beam 1")
        run_generate([word for word in words if cpu or word != "--cpu"], tmp_path / "pool")
    assert len(said(caplog)) == (0 if cpu else 1)
