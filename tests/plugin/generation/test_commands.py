"""What only a process of its own can show, and the Python API beside it."""

import functools
import json
import signal
import subprocess

import pytest
from decoding_rig import Run, generate_words
from harness import BIN, run

from fairseq_wumbr import Translator, WumbrError

FLAGS = "--mbr-aggregation seq --sampling --beam 4 --nbest 4"


def command(name, corpus, checkpoint, flags, **options):
    words = generate_words(corpus, checkpoint, flags)
    return run(name, *words, **options)


def test_the_same_command_twice_gives_the_same_bytes(corpus, ivon_checkpoint, generate, tmp_path):
    pool = tmp_path / "first.jsonl"
    flags = f"{FLAGS} --mbr-output {pool}"
    first = command("fairseq-generate", corpus, ivon_checkpoint, flags, cwd=tmp_path)
    second = generate(FLAGS)
    assert pool.read_bytes() == second.pool.read_bytes()
    assert Run(first.stdout, pool).lines("D") == second.lines("D")
    assert len(second.outputs) == 8


def test_interactive_numbers_sentences_across_buffers(corpus, ivon_checkpoint, generate, tmp_path):
    lines = (corpus / "test.src-tgt.src").read_text().splitlines()
    pool = tmp_path / "interactive.jsonl"
    flags = f"{FLAGS} --buffer-size 3 --batch-size 2 --mbr-output {pool}"
    flags += " --max-source-positions 9 --skip-invalid-size-inputs-valid-test"
    typed = "\ufeff" + "\r\n".join([*lines, "", "w2 " * 9, "w1"])
    done = command("fairseq-interactive", corpus, ivon_checkpoint, flags, input=typed)
    interactive, expected = Run(done.stdout, pool), generate(FLAGS)
    assert [record.get("source") for record in interactive.records] == [*lines, "", None, "w1"]
    assert [bool(text) for text in interactive.outputs[7:]] == [True, False, False, True]
    assert interactive.records[9]["skipped"] and "line 10, which is longer than" in done.stderr
    assert interactive.hypotheses()[:8] == expected.hypotheses()
    assert interactive.outputs == [record["output"] for record in interactive.records]


@pytest.mark.parametrize(
    ("raised", "message"),
    [
        ("bytearray(2**60)", "error: out of memory; lower --max-tokens"),
        pytest.param("[]", "error: ", marks=pytest.mark.slow),
    ],
)
def test_a_failure_is_one_message_and_leaves_no_file(
    corpus, ivon_checkpoint, tmp_path, raised, message
):
    (tmp_path / "own.py").write_text(f"def utility(*_):\n    return {raised}\n")
    (out := tmp_path / "out").mkdir()
    flags = f"{FLAGS} --mbr-output {out / 'pool.jsonl'} --mbr-utility own:utility"
    options = {"input": "w1\n", "check": False, "cwd": tmp_path}
    done = command("fairseq-interactive", corpus, ivon_checkpoint, flags, **options)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(message)
    assert not list(out.iterdir())


@pytest.mark.parametrize(
    ("before", "number", "left"),
    [
        ([], signal.SIGHUP, []),
        pytest.param([], signal.SIGINT, [], marks=pytest.mark.slow),
        pytest.param([], signal.SIGTERM, [], marks=pytest.mark.slow),
        pytest.param(["nohup"], signal.SIGHUP, ["pool.jsonl"], marks=pytest.mark.slow),
    ],
)
def test_a_signal_leaves_no_partial_file(corpus, ivon_checkpoint, tmp_path, before, number, left):
    flags = f"{FLAGS} --mbr-output {tmp_path / 'pool.jsonl'}"
    words = [*before, BIN / "fairseq-interactive", *generate_words(corpus, ivon_checkpoint, flags)]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    # The tests may themselves run under nohup.
    default = functools.partial(signal.signal, number, signal.SIG_DFL)
    with subprocess.Popen(
        words, **pipes, stderr=subprocess.STDOUT, text=True, preexec_fn=default
    ) as process:
        assert any("Type the input sentence" in line for line in process.stdout)
        assert list(tmp_path.iterdir())
        # Python misses a signal that lands just before a blocking read, so end that read.
        process.send_signal(number)
        printed, _ = process.communicate("w1\n", timeout=120)
    assert [path.name for path in tmp_path.iterdir()] == left
    assert (process.returncode == 0) == bool(left)
    assert left or f"error: stopped by {number.name}\n" in printed


def test_translator_agrees_with_the_command(corpus, ivon_checkpoint, generate):
    flags = ["-s", "src", "-t", "tgt", "--max-len-b", "12", "--cpu"]
    translator = Translator(ivon_checkpoint, corpus, beam=4, sampling=True, flags=flags)
    lines = (corpus / "test.src-tgt.src").read_text().splitlines()
    decisions = translator.translate(lines[:3]) + translator.translate(lines[3:])
    expected = generate(FLAGS)
    assert [decision.output for decision in decisions] == expected.outputs
    assert (
        translator.signature == json.loads(expected.pool.read_text().splitlines()[0])["signature"]
    )
    with pytest.raises(WumbrError, match="--bean"):
        Translator(ivon_checkpoint, corpus, flags=["--bean", "3"])
