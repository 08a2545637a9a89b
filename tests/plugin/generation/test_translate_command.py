"""`wumbr translate`, and finding what a model needs to read raw text."""

import io
import os
import shutil
import subprocess
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import pytest
import sentencepiece
from command_rig import read_records, write, wumbr
from fairseq.data import encoders
from fairseq.models.transformer import TransformerModel
from harness import BIN
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe
from training_rig import edited

from fairseq_wumbr import Translator, WumbrError
from fairseq_wumbr.plugin.generation import model_folder, raw_text
from fairseq_wumbr.plugin.loading import forgetting_checkpoints

SHORT = "--cpu", "--max-len-b", 12
TEXT = [
    "The dog's owner, a tall man, walks home.",
    "Two well-known singers are singing, and the crowd listens.",
    'She says "hello" to the walking dogs, then walks on.',
] * 3 + ["Zebras graze."]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with forgetting_checkpoints():
        yield


@pytest.fixture
def sources(corpus):
    return (corpus / "test.src-tgt.src").read_text().splitlines()


def train_pieces(path, lines, size, kind="bpe"):
    with open(path, "wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


def without_its_data(state):
    state["cfg"]["task"].update(data="/gone", source_lang=None, target_lang=None)


@pytest.fixture
def published(corpus, adam_checkpoint):
    """The Adam model with each word as one SentencePiece piece, far from its training data."""
    folder = Path("published")
    folder.mkdir()
    edited(adam_checkpoint, folder / "model.pt", without_its_data)
    for path in corpus.glob("dict.*.txt"):
        (folder / path.name).write_text(path.read_text().replace("w", "▁w"), encoding="utf-8")
    lines = (corpus / "train.src-tgt.src").read_text().splitlines()
    train_pieces(folder / "sentencepiece.bpe.model", lines, 30, "word")
    return folder


def test_each_line_gets_what_fairseq_generate_gives(published, generate, adam_checkpoint, sources):
    expected = generate("--mbr-aggregation seq", adam_checkpoint)
    lines = [*sources, "", "w1 ☃\tw2\u2028w3", "  "]
    Path("in").write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")
    done = wumbr("translate", published, "in", *SHORT, "--print-confidence", "--output", "pool")
    ids, confidences, outputs = zip(*(line.split("\t") for line in done.lines), strict=True)
    assert ids == tuple(map(str, range(11))) and list(outputs[:8]) == expected.outputs
    assert confidences[8] == "100.00" and "--mbr-" not in done.stderr
    assert [bool(output) for output in outputs[8:]] == [False, True, False]
    predicted = [record["confidence"]["predicted"] for record in expected.records]
    assert list(map(float, confidences[:8])) == pytest.approx(predicted, abs=0.006)
    assert [(r["source"], r["total"]) for r in read_records("pool")] == [(s, 11) for s in lines]
    assert wumbr("rerank", "pool", "--print", "tsv").lines == done.lines


@pytest.mark.parametrize("file", ["-", "/dev/stdin"])
def test_a_line_is_answered_before_the_next_is_sent(file, ivon_checkpoint, generate, sources):
    expected = generate("--mbr-aggregation seq").outputs
    command = [BIN / "wumbr", "translate", ivon_checkpoint, file, *map(str, SHORT)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as process:
        for source, output in zip(sources[:2], expected, strict=False):
            print(source, file=process.stdin, flush=True)
            assert process.stdout.readline() == f"{output}\n"
        assert process.communicate("\n".join(sources[2:]))[0].splitlines() == expected[2:]
    assert process.returncode == 0


def test_a_long_line_stops_the_job_which_then_resumes(adam_checkpoint, sources, monkeypatch):
    write("in", [*sources * 5, "w1 " * 2000, "w2"])
    job = "translate", adam_checkpoint, "in", *SHORT, "--output", "pool", "--resume"
    stopped = wumbr(*job)
    assert stopped.error.startswith("error: in, line 41 is longer than the limit")
    assert sorted(os.listdir()) == ["in", "pool.resume"]
    assert "the signature was" in wumbr(*job, "--beam", 3).error
    kept = Path("pool.resume").read_bytes()
    write("in", [])
    assert "in ends after 0 lines, and pool.resume has" in wumbr(*job).error
    assert sorted(os.listdir()) == ["in", "pool.resume"]
    assert Path("pool.resume").read_bytes() == kept

    translate, asked = Translator.translate, []

    def counting(self, sources, **options):
        asked.extend(sources)
        return translate(self, sources, **options)

    write("in", [*sources * 5, "w1 " * 2000, "w2", "w3"])
    monkeypatch.setattr(Translator, "translate", counting)
    resumed = wumbr(*job, "--keep-skipped")
    assert len(asked) == 43 - 32
    assert resumed.stdout.startswith(stopped.stdout) and len(stopped.stdout.splitlines()) == 32
    assert [bool(line) for line in resumed.lines] == [True] * 40 + [False, True, True]
    assert sorted(os.listdir()) == ["in", "pool"]
    assert wumbr("rerank", "pool").lines == resumed.lines


def test_bare_carriage_returns_are_not_taken_for_one_line(adam_checkpoint):
    Path("in").write_bytes(b"w1\rw2\r")
    assert "in: lines end in a bare" in wumbr("translate", adam_checkpoint, "in", *SHORT).error


def test_text_that_is_split_otherwise_than_in_training_is_refused(published):
    train_pieces(other := "other.model", TEXT, 60)
    with pytest.raises(WumbrError, match="--sentencepiece-model did not make the source"):
        Translator(published, sentencepiece_model=other, flags=["--cpu"])
    with pytest.raises(
        WumbrError, match="raw text cannot be read by a model that expects SentencePiece"
    ):
        Translator(published, flags=["--cpu", "--remove-bpe=sentencepiece"]).translate(["w1 w2"])

    options = {"source_lang": "src", "target_lang": "tgt", "mbr_aggregation": "seq"}
    hub = TransformerModel.from_pretrained(str(published), data_name_or_path=".", **options)
    assert hub.translate("▁w1 ☃ ☃", max_len_b=3)
    with pytest.raises(WumbrError, match="raw text cannot be read"):
        hub.translate("w1 w2", max_len_b=3)


@pytest.mark.parametrize(
    ("remove", "flags", "message"),
    [
        ("model.pt", "", "published holds no checkpoint"),
        ("dict.*", "", "no dict.*.txt beside published/model.pt"),
        ("*.model", "", "no SentencePiece model in published made them"),
        ("none", "--subword-model in", "in is not the SentencePiece model that made"),
        ("none", "--output published/model.pt", "--output published/model.pt would replace"),
        ("none", "--output published/dict.src.txt", "would replace an input"),
        ("none", "--output published/sentencepiece.bpe.model", "would replace an input"),
        ("none", "--fairseq-flags=--remove-bpe", "this command reads raw text"),
        ("none", "--fairseq-flags=--bpe=sentencepiece", "cannot build its --bpe"),
        ("none", "--utility blue", "error: --utility: unknown utility"),
        ("none", "--word-confidence", "--word-confidence needs a pool file"),
    ],
)
def test_mistakes(published, remove, flags, message):
    for path in published.glob(remove):
        path.unlink()
    result = wumbr("translate", published, write("in", ["w1"]), "--cpu", *flags.split())
    assert message in result.error and not result.stdout


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("any.pt", "any.pt"),
        ("checkpoint1.pt checkpoint_best.pt checkpoint_last.pt", "checkpoint_best.pt"),
        ("model1.pt model2.pt notes.pt", "model1.pt model2.pt"),
        ("checkpoint1.pt checkpoint2.pt", None),
    ],
)
def test_which_checkpoints_a_folder_means(names, chosen):
    for name in names.split():
        Path(name).touch()
    if chosen is None:
        with pytest.raises(WumbrError, match="name one, or several"):
            model_folder.find_checkpoints(".")
    else:
        assert model_folder.find_checkpoints(".") == chosen.split()


def test_the_direction_is_told_from_the_dictionaries_or_left_open(published):
    checkpoint = str(published / "model.pt")
    assert model_folder.find_languages(checkpoint, published) is None

    def widen_source(state):
        table = state["model"]["encoder.embed_tokens.weight"]
        state["model"]["encoder.embed_tokens.weight"] = table[[*range(len(table)), 0]]

    wider = str(edited(published / "model.pt", published / "wider.pt", widen_source))
    with (published / "dict.tgt.txt").open("a") as dictionary:
        dictionary.write("extra 1\n")
    assert model_folder.find_languages(wider, published) == ("tgt", "src")


def test_only_the_subword_model_that_made_the_dictionary_is_taken():
    folder = Path("run/bin")
    folder.mkdir(parents=True)
    right = train_pieces("right.model", TEXT, 60)
    symbols = list(dict.fromkeys(p for line in right.encode(TEXT, out_type=str) for p in line))
    train_pieces("run/bin/larger.model", TEXT, 200)
    train_pieces("run/bin/other.model", ["Ganz andere Wörter stehen hier."], 60)
    with pytest.raises(WumbrError, match="no SentencePiece model in run/bin made them"):
        raw_text.find_subword_model(symbols, symbols, [folder])
    shutil.copy("right.model", "run")
    assert raw_text.find_subword_model(symbols, symbols, [folder]).samefile("run/right.model")


@pytest.mark.parametrize(
    ("symbols", "tokenised"),
    [
        ("the . , dog", True),
        ("the dog, dog . ,", False),
        ("▁the ▁. ▁, s ,", True),
        ("▁the . , s ▁,", False),
        ("a b , c", False),
    ],
)
def test_commas_show_whether_the_text_was_tokenised(symbols, tokenised):
    assert (raw_text.moses_settings(symbols.split(), ("en", "de")) is not None) == tokenised


@pytest.mark.parametrize("counts", [False, True], ids=["subword-nmt", "fastBPE"])
def test_moses_and_bpe_prepare_text_as_training_did(counts):
    moses = Namespace(tokenizer="moses", source_lang="en", target_lang="de")
    tokenised = list(map(encoders.build_tokenizer(moses).encode, TEXT))
    codes = io.StringIO()
    learn_bpe(tokenised, codes, 100)
    pieces = list(map(BPE(codes).process_line, tokenised))
    header, *merges = codes.getvalue().splitlines()
    write("bpecodes", [f"{merge} 7" for merge in merges] if counts else [header, *merges])

    symbols = list(dict.fromkeys(" ".join(pieces).split()))
    tokenizer = encoders.build_tokenizer(raw_text.moses_settings(symbols, ("en", "de")))
    found = raw_text.find_subword_model(symbols, symbols, [Path()])
    with ExitStack() as files:
        bpe = encoders.build_bpe(raw_text.subword_settings(found, symbols, files))
    assert [bpe.encode(tokenizer.encode(line)) for line in TEXT] == pieces
    assert not raw_text.is_lower_cased(symbols)
    assert raw_text.is_lower_cased(["__DE__", *map(str.lower, symbols)])
    assert raw_text.moses_settings(["wal@@", "ks,", "owner,", ",", "home."], None) is None
