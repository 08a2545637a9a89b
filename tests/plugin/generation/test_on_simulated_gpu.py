"""fairseq's commands on the simulated GPU: their answers, and what they ask of the device."""

import contextlib
import io
import threading

import pytest
import torch
import training_rig
from decoding_rig import configuration, generate_words
from fairseq import options
from fairseq_cli import interactive
from gpu_rig import LENGTHS, generate_on, launches, train_six_layers, waits
from simulated_gpu import MixedDevices, SimulatedGpu
from training_rig import IVON, assert_same_bits, learned, stops, train

from fairseq_wumbr.decoding import torch_ops
from fairseq_wumbr.decoding.ops import Workspace
from fairseq_wumbr.posterior import arithmetic

SEQ = "--mbr-aggregation seq --posterior-samples 4"
TOK = "--mbr-aggregation tok --posterior-samples 4"
SAMPLING = "--sampling --beam 5 --nbest 5"


@pytest.fixture
def on_gpu(corpus, ivon_checkpoint, tmp_path):
    def run(flags, checkpoint=ivon_checkpoint):
        gpu = SimulatedGpu()
        pool = tmp_path / "gpu.jsonl"
        pool.unlink(missing_ok=True)
        return gpu, generate_on(gpu, corpus, checkpoint, flags, pool)

    return run


@pytest.fixture(scope="module")
def six_layers(tmp_path_factory):
    return train_six_layers(tmp_path_factory.mktemp("six"))


@pytest.fixture
def train_on_gpu(corpus, monkeypatch):
    command_line = training_rig.command_line

    def without_cpu(*args):
        return [word for word in command_line(*args) if word != "--cpu"]

    def run(folder, flags):
        with monkeypatch.context() as patch, SimulatedGpu() as gpu:
            patch.setattr(training_rig, "command_line", without_cpu)
            return gpu, train(corpus, folder, f"{IVON} --beta2 0.5 --update-freq 2 {flags}")

    return run


@pytest.mark.parametrize("precision", ["", "--fp16 --fp16-init-scale 4"], ids=["fp32", "fp16"])
def test_ivon_trains_resumes_and_decodes(train_on_gpu, on_gpu, tmp_path, precision):
    gpu, whole = train_on_gpu(tmp_path / "whole", f"{precision} --max-update 3")
    assert {"normal_", "native_layer_norm_backward"} <= {event.name for event in gpu.events}
    for updates in (2, 3):
        _, resumed = train_on_gpu(tmp_path / "resumed", f"{precision} --max-update {updates}")
    assert stops(resumed) == [2, 3]
    state = learned(whole)
    assert_same_bits(learned(resumed), state)
    hessian = state["hess decoder.layers.0.fc1.weight"]
    assert hessian.isfinite().all() and hessian.std() > 0
    assert len(on_gpu(f"{SEQ} --beam 2 {precision[:6]}", whole)[1].outputs) == 8


def test_a_tensor_left_on_the_host_fails_training_and_decoding(
    train_on_gpu, on_gpu, tmp_path, monkeypatch
):
    monkeypatch.setattr(Workspace, "send", lambda self, tensor: tensor)
    with pytest.raises(MixedDevices):
        on_gpu(f"{SEQ} --beam 2")
    monkeypatch.setattr(arithmetic, "fill_normal", lambda out, key: out.add_(torch.ones(out.shape)))
    with pytest.raises(MixedDevices):
        train_on_gpu(tmp_path, "--max-update 1")


@pytest.mark.parametrize(
    "flags",
    [
        f"{SEQ} --beam 3 --mbr-reference-samples 4 --mbr-features ensemble_logprob --batch-size 4",
        f"{TOK} {SAMPLING} --sampling-topp 0.9 --prefix-size 2 --no-repeat-ngram-size 2",
        f"--mbr-aggregation seq --posterior-samples 2 {SAMPLING} --mbr-decoder stock",
    ],
)
def test_the_device_finds_what_the_cpu_finds(on_gpu, generate, flags):
    (gpu, ours), expected = on_gpu(flags), generate(flags)
    assert launches(gpu.events) > 100
    assert ours.hypotheses() == expected.hypotheses()
    for kind in "ST":
        assert ours.lines(kind) == expected.lines(kind)
    assert ours.outputs == expected.outputs
    for one, other in zip(ours.hypotheses("logprob"), expected.hypotheses("logprob"), strict=True):
        assert one == pytest.approx(other, abs=1e-4)


@pytest.mark.parametrize(
    "search", ["--beam 5 --mbr-utility bleu", SAMPLING], ids=["beam", "sampling"]
)
@pytest.mark.parametrize("members", [SEQ, TOK], ids=["seq", "tok"])
def test_a_step_of_six_layers_takes_200_launches_and_one_wait(on_gpu, six_layers, members, search):
    gpu, _ = on_gpu(f"{members} {search} {LENGTHS} --fp16", six_layers)
    steps = gpu.steps()
    assert 14 <= len(steps) <= 22  # so the members went together
    assert all(event.priced for step in steps for event in step)
    assert max(map(launches, steps)) <= 200
    assert set(map(waits, steps)) == {1}
    assert any(event.name == "zero_" for step in steps for event in step)  # the tables have grown


def test_no_step_copies_each_row_s_keys_and_values(on_gpu, monkeypatch):
    def largest_copy():
        gpu, run = on_gpu(f"{SEQ} --beam 3 {LENGTHS}")
        copies = [e for e in gpu.steps()[8] if e.name in ("gather", "index", "index_select")]
        return max(event.size for event in copies), run.hypotheses()

    masked, expected = largest_copy()
    monkeypatch.setattr(torch_ops, "MASKED_ROWS", 2)
    gathered, found = largest_copy()
    members, rows, tokens, width = 4, 8 * 3, 10, 16
    assert gathered == members * rows * tokens * 2 * width * 4
    assert masked < gathered / 4
    assert found == expected


def test_printing_does_not_wait_for_the_device(on_gpu):
    def waits_of_the_command(flags):
        """In its own thread, from the first step on."""
        gpu, run = on_gpu(f"{flags} --beam 2 --batch-size 4 --remove-bpe")
        first = [event.name for event in gpu.events].index("_log_softmax")
        own = [event for event in gpu.events[first:] if event.thread == threading.get_ident()]
        last = max(i for i, event in enumerate(own) if event.name == "_log_softmax")
        return waits(own[last:]), sum(len(text.split()) for (text,) in run.lines("S"))

    stock, tokens = waits_of_the_command("")  # after the last of the two batches
    assert stock > tokens
    # Ours searches the second batch in another thread, so this is after the first.
    assert waits_of_the_command(SEQ)[0] <= 24 < tokens


def test_interactive_prints_from_the_host(corpus, ivon_checkpoint, generate, tmp_path):
    flags = f"{SEQ} --beam 2"
    words = generate_words(corpus, ivon_checkpoint, flags)[:-1]
    words += [
        "--input",
        str(corpus / "test.src-tgt.src"),
        "--buffer-size",
        "8",
        "--batch-size",
        "8",
    ]
    args = options.parse_args_and_arch(options.get_interactive_generation_parser(), words)
    cfg = configuration(args)
    with SimulatedGpu() as gpu, contextlib.redirect_stdout(io.StringIO()) as printed:
        interactive.main(cfg)
    outputs = [line.split("\t")[2] for line in printed.getvalue().splitlines() if line[:2] == "D-"]
    assert outputs == generate(flags).outputs
    last = max(i for i, event in enumerate(gpu.events) if event.name == "_log_softmax")
    assert waits(gpu.events[last:]) <= 4
