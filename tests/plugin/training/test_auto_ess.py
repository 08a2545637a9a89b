"""`--ess auto`, against counts taken from the text files."""

import json

import pytest
import task_rig
from harness import run
from hypothesis import given
from hypothesis import strategies as st
from training_rig import (
    IVON,
    assert_same_bits,
    learned,
    stops,
    toy_trainer,
    train,
    translation_trainer,
)

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.plugin.training.settings import auto_ratio
from fairseq_wumbr.posterior.checkpoint import read_checkpoint


def target_tokens(corpus, longest=99):
    """With their end tokens."""
    lines = (corpus / "train.src-tgt.tgt").read_text().splitlines()
    return sum(length for line in lines if (length := len(line.split()) + 1) <= longest)


def stored(path):
    state = read_checkpoint(path)
    ess = state["last_optimizer_state"]["settings"]["ess"]
    assert state["cfg"]["optimizer"]["ess"] == ess
    return ess


def test_it_trains_as_its_number_does_and_keeps_that_on_resuming(corpus, tmp_path, logs):
    flags, ess = f"{IVON} --update-freq 2 --disable-validation", 20 * target_tokens(corpus)
    plain = train(corpus, tmp_path / "plain", f"{flags} --ess {ess} --max-update 4")
    assert stored(plain) == stored(train(corpus, tmp_path, f"{flags} --ess auto --max-update 2"))
    assert f"--ess auto is {ess}: 20 times {ess // 20} target tokens" in logs.text

    resumed = train(corpus, tmp_path, f"{flags} --ess auto:7 --max-update 4")
    assert stops(resumed) == [2, 4] and stored(resumed) == ess
    assert f"the resumed run keeps its {ess}" in logs.text
    assert_same_bits(learned(resumed), learned(plain))


def test_fine_tuning_counts_again_and_sentence_avg_counts_sentences(
    corpus, ivon_checkpoint, tmp_path
):
    flags = f"{IVON} --ess auto:200 --sentence-avg --finetune-from-model {ivon_checkpoint}"
    assert stored(train(corpus, tmp_path, f"{flags} --max-update 1")) == 200 * 104


@pytest.mark.parametrize("precision", [{}, {"fp16": True, "fp16_no_flatten_grads": True}])
def test_sentences_that_are_too_long_do_not_count(corpus, precision):
    trainer, _ = translation_trainer(corpus, optimizer={"ess": "auto"}, common=precision)
    trainer.task.cfg.max_target_positions = 6
    trainer.get_train_iterator(1)
    assert trainer.optimizer.optimizer.settings.ess == 20 * target_tokens(corpus, longest=6)


@pytest.mark.slow
def test_hydra_takes_it(corpus, tmp_path):
    model = {"_name": "transformer_lm", "decoder_layers": 1, "decoder_ffn_embed_dim": 16}
    model |= {f"decoder_{part}_dim": 16 for part in ("embed", "input", "output")}
    settings = {
        "common": {"user_dir": "fairseq_wumbr", "cpu": True},
        "task": {"_name": "language_modeling", "data": str(corpus), "tokens_per_sample": 16},
        "model": model,
        "dataset": {"dataset_impl": "raw", "batch_size": 4, "num_workers": 0},
        "criterion": {"_name": "cross_entropy"},
        "optimization": {"lr": [0.15], "max_update": 1},
        "optimizer": {"_name": "ivon", "ess": "auto"},
        "lr_scheduler": {"_name": "inverse_sqrt", "warmup_updates": 4},
        "checkpoint": {"save_dir": str(tmp_path)},
    }
    (tmp_path / "ivon.yaml").write_text(f"# @package _global_\n{json.dumps(settings)}\n")
    run("fairseq-hydra-train", "--config-dir", tmp_path, "--config-name", "ivon", cwd=tmp_path)
    assert stored(tmp_path / "checkpoint_last.pt") == 20 * target_tokens(corpus)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pairs"), [("multilingual", 2), ("m2m", 2), ("speech", 1)])
def test_other_tasks_count_each_pairs_targets(name, pairs, tmp_path):
    data, recipe = task_rig.write_data(tmp_path), task_rig.RECIPES[name]
    model = f"{recipe.both} {recipe.training} {task_rig.LAYERS}"
    flags = f"{IVON} --ess auto:1 --max-update 1 --disable-validation"
    words = len((data / "train.txt").read_text().split())
    # Tasks differ in whether their sizes include the tag and the end token.
    extra = stored(train(data, tmp_path / "run", flags, model)) / pairs - words
    assert extra / task_rig.SIZES["train"] in (0, 1, 2)


def test_what_cannot_be_counted_is_refused(corpus):
    auto = {"ess": "auto"}
    sharded, _ = translation_trainer(corpus, optimizer=auto)
    sharded.task.cfg.data = f"{corpus}:{corpus}"
    other_loss, _ = translation_trainer(corpus, optimizer=auto)
    del other_loss.get_criterion().sentence_avg
    other_sizes, _ = translation_trainer(corpus, optimizer=auto)
    other_sizes.task.dataset("train").size = lambda index: 16000
    for trainer, reason in {
        sharded: "several folders",
        other_loss: "what CrossEntropyCriterion divides",
        other_sizes: "does not tell the lengths",
    }.items():
        with pytest.raises(SystemExit, match=f"^error: --ess auto cannot count .*{reason}"):
            trainer.get_train_iterator(1, load_dataset=False)
    with pytest.raises(SystemExit, match="do not come from Trainer"):
        toy_trainer(optimizer=auto).train_step([{"size": 1}])


@pytest.mark.parametrize(
    "value", ["Auto", "auto:", "auto:0", "auto:nan", "auto:inf", "1e7x", "nan"]
)
def test_a_bad_value_is_refused_before_the_data_is_read(value, tmp_path):
    with pytest.raises(SystemExit, match=r"^error: IVON needs .*--ess"):
        train(tmp_path / "no data", tmp_path, f"{IVON} --ess {value}")


@given(st.floats(1e-3, 1e9), st.text("auto:1e.-", max_size=8))
def test_a_value_is_a_number_a_ratio_or_an_error(number, text):
    assert auto_ratio(f"auto:{number}") == number
    assert auto_ratio(number) is auto_ratio(str(number)) is None
    try:
        ratio = auto_ratio(text)
    except WumbrError:
        return
    assert (ratio is not None) == text.startswith("auto")
