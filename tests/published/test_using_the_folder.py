"""Translating with an imported model, binarising text for it, and fine-tuning it."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import fairseq_cli.generate
import fairseq_cli.interactive
import fairseq_cli.train
import numpy as np
import pytest
from command_rig import read_records, write, wumbr
from decoding_rig import Run
from fairseq import checkpoint_utils, options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.logging import metrics
from fairseq.models.transformer import TransformerModel
from harness import run as run_command
from published_rig import FAMILIES, SOURCE_WORDS, TARGET_WORDS, Original, publish, sentences

from fairseq_wumbr import Translator, WumbrError
from fairseq_wumbr.published.imported_model import find_imported_model

SOURCES, TARGETS = sentences(SOURCE_WORDS, 6, seed=2), sentences(TARGET_WORDS, 6, seed=2)
NLLB = ["-s", "eng_Latn", "-t", "deu_Latn"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("in.txt", SOURCES)


def languages_of(family, imported):
    given = FAMILIES[family].languages or (None, None)
    return find_imported_model([imported(family)]).languages(*given)


def preprocess(family, imported, sources=SOURCES, targets=TARGETS):
    source, target = languages_of(family, imported)
    write(f"text.{source}", sources), write(f"text.{target}", targets)
    sets = [f"--{split}pref=text" for split in ("train", "valid", "test")]
    return wumbr("preprocess", imported(family), "-s", source, "-t", target, *sets, "--output=bin")


def generate(*words):
    args = options.parse_args_and_arch(options.get_generation_parser(), list(map(str, words)))
    args.num_workers, printed = 0, io.StringIO()
    with contextlib.redirect_stdout(printed):
        fairseq_cli.generate.main(args)
    return Run(printed.getvalue(), None)


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        (
            "nllb",
            "",
            "give --source-lang and --target-lang in its own codes, such as eng_Latn, deu",
        ),
        ("nllb", "-s eng_Latn", "is multilingual"),
        ("nllb", "-s eng_Latn -t de", "no --target-lang de; its nearest codes are deu_Latn"),
        ("nllb", "-s zho_hans -t eng_Latn", "nearest codes are zho_Hans, zho_Hant"),
        ("nllb", "-s es -t eng_Latn", "nearest codes are spa_Latn"),  # not Estonian, est_Latn
        ("nllb", "-s ja -t eng_Latn", "nearest codes are jpn_Jpan"),  # not Javanese, jav_Latn
        ("nllb", "-s fa-IR -t eng_Latn", "nearest codes are pes_Arab"),
        ("nllb", "-s english -t deu_Latn", "nearest codes are eng_Latn"),
        ("m2m100", "-s spa_Latn -t en", "nearest codes are es,"),
        ("mbart50", "-s en -t de_DE", "nearest codes are en_XX"),
        ("m2m100", "-s deu_Latn -t en", "nearest codes are de,"),
        ("fsmt", "-s de -t en", "translates only en into de"),
        ("bart", "--subword-model in.txt", "has its own tokenizer"),
        ("bart", "--fairseq-flags=--bpe=bytes", "has its own tokenizer; drop --bpe"),
    ],
)
def test_mistakes(family, flags, message, imported):
    assert message in wumbr("translate", imported(family), "in.txt", *flags.split()).error


def test_the_models_settings_are_defaults_that_flags_override(imported):
    own = Translator(imported("bart")).signature
    assert "|N:8|" in own and "|lenpen:2|minlen:5|maxlen:0x+12|no_repeat_ngram_size:3|" in own
    flags = ["--lenpen=1", "--no-repeat-ngram-size=0", "--max-len-b=3", "--beam=2"]
    typed = Translator(imported("bart"), flags=flags).signature
    assert "|N:2|" in typed and "epsilon:0.02|minlen:3|maxlen:0x+3|seed" in typed


def test_the_settings_file(imported, tmp_path):
    folder = shutil.copytree(imported("bart"), tmp_path / "model")
    file, text = folder / "wumbr.json", (folder / "wumbr.json").read_text()
    file.write_text(text.replace('"beam": 4', '"beam": 11'))
    assert "|N:11|" in Translator(folder).signature
    for changed, message in [
        (text.replace('"version": 1', '"version": 2'), "has the version 2"),
        (text.replace('"lenpen"', '"penalty"'), "unknown field `penalty`"),
        (text[:40], "cannot read .*wumbr.json"),
    ]:
        file.write_text(changed)
        with pytest.raises(WumbrError, match=message):
            Translator(folder)
    file.unlink()
    with pytest.raises(WumbrError, match=r"but not its wumbr\.json"):
        Translator(folder)


def test_nothing_is_cut_silently(imported):
    result = wumbr("translate", imported("bart"), write("long.txt", ["a dog", "the dog " * 600]))
    assert "line 2 is longer than the limit" in result.error
    result = wumbr("translate", imported("nllb"), "in.txt", *NLLB, "--beam=1")
    assert any("was cut off at 13 tokens" in each for each in result.warnings)
    assert not wumbr("translate", imported("nllb"), "in.txt", *NLLB, "--max-len-b=5").warnings


def test_the_usual_limit_of_200_rises_for_a_long_source(tmp_path):
    folder = publish("nllb", tmp_path / "published")
    assert not wumbr("import", folder, "--output", "model").error
    # No output can end before the first limit.
    flags = [*NLLB, "--min-len=199", "--mbr-reference-samples=1"]
    results = Translator("model", beam=1, flags=flags).translate(["a dog", "a dog " * 40])
    short, long = (each.pool.hypotheses[0] for each in results)
    assert round(short.logprob / short.score) == 200 < round(long.logprob / long.score)


def test_rules_confidence_and_int8(imported):
    translate = ["translate", imported("nllb"), "in.txt", *NLLB]
    lines = wumbr(*translate, "--word-confidence", "--output=pool.jsonl").lines
    records = read_records("pool.jsonl")
    assert [each["source"] for each in records] == SOURCES
    assert "|languages:eng_Latn-deu_Latn|" in records[0]["signature"]
    for line, record in zip(lines, records, strict=True):
        assert "".join(word["text"] for word in record["words"]) == line.replace(" ", "")
        assert record["confidence"]["predicted"] > 0
        assert not any("_Latn" in each["text"] for each in record["hypotheses"])
    assert wumbr("rerank", "pool.jsonl").lines == lines

    write("many.txt", sentences(SOURCE_WORDS, 40)), write("ref.txt", sentences(TARGET_WORDS, 40))
    translate[2] = "many.txt"
    assert wumbr(*translate, "--output=dev.jsonl").lines
    assert not wumbr("tune", "dev.jsonl", "--reference=ref.txt", "--output=rule.json").error
    expected = wumbr("rerank", "dev.jsonl", "--rule=rule.json").lines
    assert wumbr(*translate, "--rule=rule.json").lines == expected
    assert "languages was" in wumbr(*translate, "-t", "fra_Latn", "--rule=rule.json").error

    def best_scores(*flags):
        results = Translator(imported("nllb"), flags=[*NLLB, *flags]).translate(SOURCES)
        return [each.pool.hypotheses[0].score for each in results]

    exact = best_scores()
    assert best_scores("--mbr-decoder=stock") == pytest.approx(exact, abs=1e-4)
    # Rounding may lead a search elsewhere, but not for most sources.
    errors = np.abs(np.subtract(best_scores("--mbr-precision=int8"), exact))
    assert 0 < np.median(errors) < 0.05


def backwards(family, imported):
    """The flags that decode the binarised targets, and those that name the languages."""
    assert not preprocess(family, imported).error
    source, target = languages_of(family, imported)
    languages = ["-s", target, "-t", source]
    model = ["--path", imported(family) / "model.pt", "--mbr-aggregation", "seq"]
    return ["bin", *model, "--mbr-output", "pool.jsonl", *languages], languages


@pytest.mark.parametrize("family", ["nllb", "mbart"])
def test_binarised_data_serves_the_other_direction_too(family, imported):
    words, languages = backwards(family, imported)
    generate(*words)
    found = Run("", Path("pool.jsonl")).hypotheses("logprob")
    results = Translator(imported(family), flags=languages).translate(TARGETS)
    assert np.allclose(found, [[one.logprob for one in each.pool.hypotheses] for each in results])


def test_but_not_if_sources_and_targets_have_their_tags_at_different_ends(imported):
    with pytest.raises(WumbrError, match="was binarised as a target"):
        generate(*backwards("nllb_legacy", imported)[0])


@pytest.mark.parametrize("family", ["bart", "mbart", "nllb_legacy", "fsmt"])
def test_fairseq_generate_agrees_with_translate(family, imported):
    assert not preprocess(family, imported).error
    run = generate("bin", "--path", imported(family) / "model.pt", "--mbr-aggregation=seq")
    source, target = languages_of(family, imported)
    expected = wumbr("translate", imported(family), "in.txt", "-s", source, "-t", target).lines
    assert run.outputs == expected and any(expected)


def test_stock_generation_finds_the_same_beam_given_the_tag(imported):
    assert not preprocess("nllb", imported).error
    words = ["bin", "--path", imported("nllb") / "model.pt", "--beam=1", "--max-len-b=9"]
    stock, ours = generate(*words, "--prefix-size=1"), generate(*words, "--mbr-aggregation=seq")
    not_text = {"<unk>", *find_imported_model(["bin"]).settings.language_tags}
    for (_, theirs), (_, own) in zip(stock.lines("H"), ours.lines("H"), strict=True):
        assert theirs.startswith("deu_Latn ")
        assert [piece for piece in theirs.split() if piece not in not_text] == own.split()


@pytest.mark.parametrize(
    ("command", "family", "flags", "advice"),
    [
        ("generate", "nllb", [], "add --mbr-aggregation seq, or --prefix-size 1 to take it"),
        ("interactive", "nllb", ["--prefix-size=1"], "add --mbr-aggregation seq\n"),
        ("generate", "mbart", ["--prefix-size=1"], "add --mbr-aggregation seq\n"),
    ],
)
def test_a_stock_command_does_not_search_without_the_tag(command, family, flags, advice, imported):
    """A new process, since no flag of ours loads the plugin there."""
    assert not preprocess(family, imported).error
    words = ["bin", "--path", imported(family) / "model.pt", *flags]
    done = run_command(f"fairseq-{command}", *words, input="", check=False)
    assert done.returncode == 1 and "H-" not in done.stdout
    assert advice in done.stderr and "Traceback" not in done.stderr


def test_data_without_tags_gets_them(imported, tmp_path):
    """As `spm_encode` and `fairseq-preprocess` would leave it."""
    import sentencepiece

    folder = imported("nllb")
    model = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))
    (tmp_path / "own").mkdir()
    for code, lines in (("eng_Latn", SOURCES), ("deu_Latn", TARGETS)):
        shutil.copy(folder / "dict.source.txt", f"own/dict.{code}.txt")
        pieces = model.encode(lines, out_type=str)
        write(f"own/test.eng_Latn-deu_Latn.{code}", map(" ".join, pieces))
    run = generate("own", "--path", folder / "model.pt", "--dataset-impl=raw", "--mbr-rule=builtin")
    assert run.outputs == wumbr("translate", folder, "in.txt", *NLLB).lines


def test_preprocess_refuses_files_that_do_not_match(imported, tmp_path):
    assert (
        "has 6 lines, and text.de has 5" in preprocess("fsmt", imported, targets=TARGETS[1:]).error
    )
    assert "is empty" in preprocess("fsmt", imported, [], []).error
    assert "nothing to binarise" in wumbr("preprocess", imported("fsmt"), "--output=bin").error
    assert not (tmp_path / "bin").exists()


@pytest.mark.parametrize("family", ["bart", "mbart", "nllb"])
def test_fine_tuning_starts_from_transformers_loss_and_gives_a_posterior(
    family, published, imported, tmp_path
):
    plain = [(s, t) for s, t in zip(SOURCES, TARGETS, strict=True) if "<s>" not in s + t]
    assert not preprocess(family, imported, *zip(*plain, strict=True)).error
    words = [
        "bin",
        *(tmp_path / "bin/train.flags").read_text().split(),
        *f"--finetune-from-model {imported(family)}/model.pt --optimizer ivon --lr 1e-9".split(),
        *["--max-tokens=999", "--max-update=2", "--save-dir=tuned", "--num-workers=0"],
    ]
    vars(checkpoint_utils.save_checkpoint).clear()
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    fairseq_cli.train.main(convert_namespace_to_omegaconf(args))
    metrics.reset()

    # The rate is so low that the validation loss is still the published model's.
    languages = FAMILIES[family].languages
    original, total, count = Original(published(family), languages), 0, 0
    if languages:
        original.tokenizer.tgt_lang = languages[1]
    for source, target in plain:
        batch = original.tokenizer(source, text_target=target, return_tensors="pt")
        total += original.model(**batch).loss.item() * batch.labels.numel()
        count += batch.labels.numel()
    state = checkpoint_utils.load_checkpoint_to_cpu("tuned/checkpoint_last.pt")
    assert state["extra_state"]["val_loss"] == pytest.approx(total / count / 0.693147, abs=2e-3)

    # The checkpoint finds its tokenizer, languages and settings through its data folder.
    flags = ["-s", languages[0], "-t", languages[1]] if languages else []
    expected = wumbr("translate", imported(family), "in.txt", *flags).lines
    assert wumbr("translate", "tuned", "in.txt", "--posterior-samples=0").lines == expected
    (result,) = Translator("tuned", flags=["--posterior-samples=2"]).translate(SOURCES[:1])
    assert {each.member for each in result.pool.hypotheses} == {0, 1}


def test_fairseq_interactive_reads_raw_text(imported, capsys):
    folder = imported("mbart50")
    languages = ["-s", "pl_PL", "-t", "de_DE"]
    words = [str(folder), f"--path={folder}/model.pt", "--input=in.txt", "--mbr-aggregation=seq"]
    args = options.parse_args_and_arch(
        options.get_interactive_generation_parser(), words + languages
    )
    fairseq_cli.interactive.main(args)
    outputs = Run(capsys.readouterr().out, None).outputs
    assert outputs == wumbr("translate", folder, "in.txt", *languages).lines and any(outputs)


def test_a_large_models_first_line_is_not_kept_waiting(imported, monkeypatch):
    """The second line stops the job, so only an earlier chunk's lines are printed."""
    write("long.txt", ["a dog", "the dog " * 600])
    assert not wumbr("translate", imported("bart"), "long.txt").stdout
    monkeypatch.setattr("fairseq_wumbr.cli.translate.LARGE_MODEL", 1000)
    assert wumbr("translate", imported("bart"), "long.txt").stdout.count("\n") == 1


def test_the_hub_interface_does_not_translate_without_tags(imported):
    hub = TransformerModel.from_pretrained(str(imported("nllb")), mbr_aggregation="seq")
    with pytest.raises(WumbrError, match=r"translate with fairseq_wumbr\.Translator"):
        hub.translate("▁a ▁dog")


def test_the_checkpoints_own_settings_come_before_the_datas(imported):
    preprocess("nllb", imported)
    settings = Path(shutil.copytree(imported("nllb"), "own"), "wumbr.json")
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"generation": {"lenpen": 3}})
    )
    signature = Translator("own", "bin").signature
    assert "lenpen:3" in signature and "eng_Latn-deu_Latn" in signature


def test_what_cannot_share_tokens_is_refused(imported):
    preprocess("nllb", imported)
    for model, data in [(["nllb_legacy"], "bin"), (["nllb", "nllb_legacy"], None)]:
        with pytest.raises(WumbrError, match='differ in "layout"'):
            Translator(list(map(imported, model)), data, flags=NLLB)


def test_another_task_would_lose_the_tags_and_is_refused(imported):
    with pytest.raises(WumbrError, match=r"--task translation_lev lacks the tokenizer and tags"):
        Translator(imported("nllb"), flags=[*NLLB, "--task", "translation_lev"])
