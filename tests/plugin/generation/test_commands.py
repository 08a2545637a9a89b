"""What only a process of its own can show, and the Python API beside it."""

import json
import signal
import subprocess

import pytest
from decoding_rig import Run, generate_words
from harness import BIN, run

from fairseq_wumbr import Translator, WumbrError

FLAGS = "--mbr-aggregation seq --sampling --beam 4 --nbest 4"


def command(name, corpus, checkpoint, flags, **options):
    words = generate_words(corpus, checkpoint, f"--user-dir fairseq_wumbr {flags}")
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
    typed = "\ufeff" + "\r\n".join([*lines, "", "w1"])
    printed = command("fairseq-interactive", corpus, ivon_checkpoint, flags, input=typed).stdout
    interactive, expected = Run(printed, pool), generate(FLAGS)
    assert [record["source"] for record in interactive.records] == [*lines, "", "w1"]
    assert interactive.hypotheses()[:8] == expected.hypotheses()
    assert interactive.outputs == [record["output"] for record in interactive.records]


def test_a_mistake_is_one_message_and_leaves_no_file(corpus, ivon_checkpoint, tmp_path):
    flags = f"{FLAGS} --mbr-output {tmp_path / 'pool.jsonl'} --max-source-positions 4"
    done = command(
        "fairseq-interactive",
        corpus,
        ivon_checkpoint,
        flags,
        input="w1\nw1 w2 w3 w4\n",
        check=False,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: line 2 is longer than")
    assert not list(tmp_path.iterdir())


def test_a_terminated_run_leaves_no_file(corpus, ivon_checkpoint, tmp_path):
    flags = f"--user-dir fairseq_wumbr {FLAGS} --mbr-output {tmp_path / 'pool.jsonl'}"
    words = [BIN / "fairseq-interactive", *generate_words(corpus, ivon_checkpoint, flags)]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(words, **pipes, stderr=subprocess.STDOUT, text=True) as process:
        assert any("Type the input sentence" in line for line in process.stdout)
        assert list(tmp_path.iterdir())
        # Python misses a signal that lands just before a blocking read, so end that read.
        process.send_signal(signal.SIGTERM)
        process.communicate("w1\n", timeout=120)
    assert process.returncode == 1
    assert not list(tmp_path.iterdir())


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
