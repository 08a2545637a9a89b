"""A new run that starts from another run's checkpoint."""

import shutil

import pytest
from training_rig import IVON, MODEL, assert_same_bits, edited, learned, stops, train

# The loss falls, so when it is to be maximised the first validation stays the best.
IMPATIENT = f"{IVON} --patience 1 --maximize-best-checkpoint-metric --validate-interval-updates 2"


@pytest.fixture(scope="module")
def stopped_early(corpus, tmp_path_factory):
    path = train(corpus, tmp_path_factory.mktemp("parent"), IMPATIENT)
    assert stops(path) == [4]
    return path


def test_the_parents_patience_and_best_score_do_not_carry_over(corpus, stopped_early, tmp_path):
    flags = f"{IMPATIENT} --restore-file {stopped_early} --reset-dataloader"
    assert stops(train(corpus, tmp_path, flags)) == [4, 8]  # as stock fairseq counts with Adam
    assert (tmp_path / "checkpoint_best.pt").exists()


def test_nor_do_they_for_other_validation_data_in_the_same_folder(corpus, stopped_early, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "data")
    shutil.copy(stopped_early, tmp_path)
    assert stops(train(data, tmp_path, IMPATIENT)) == [4]  # the data has only moved
    for side in ("src", "tgt"):
        shutil.copy(data / f"test.src-tgt.{side}", data / f"valid.src-tgt.{side}")
    assert stops(train(data, tmp_path, IMPATIENT)) == [4, 8]
    assert (tmp_path / "checkpoint_best.pt").exists()


@pytest.mark.parametrize("limit", ["--max-update 20", "--max-epoch 1", "--stop-min-lr 1"])
def test_a_new_run_with_nothing_to_train_is_an_error(corpus, ivon_checkpoint, tmp_path, limit):
    with pytest.raises(SystemExit, match=f"last.pt: it has reached {limit} already"):
        train(corpus, tmp_path, f"{IVON} --restore-file {ivon_checkpoint} {limit}")


def test_a_requeued_job_goes_on_from_its_own_checkpoint(corpus, ivon_checkpoint, tmp_path):
    flags = (
        f"{IVON} --restore-file {ivon_checkpoint} --reset-optimizer --reset-dataloader"
        " --save-interval-updates 2 --max-update 4"
    )
    last = train(corpus, tmp_path, flags)
    whole = learned(last)
    shutil.copy(tmp_path / "checkpoint_1_2.pt", last)  # as if it had been killed
    assert stops(train(corpus, tmp_path, flags)) == [20, 2, 4]
    assert_same_bits(learned(last), whole)
    with pytest.raises(SystemExit, match=f"would overwrite the run in --save-dir {tmp_path}"):
        train(corpus, tmp_path, f"{flags} --max-update 5")


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("--no-scale-embedding", "--no-scale-embedding was False and is now True"),
        ("--encoder-attention-heads 4", "--encoder-attention-heads was 2 and is now 4"),
        ("--activation-fn gelu", "--activation-fn was relu and is now gelu"),
    ],
)
def test_fine_tuning_refuses_another_meaning(corpus, adam_checkpoint, tmp_path, flags, change):
    with pytest.raises(SystemExit, match=f"another model: {change}; use the flags"):
        train(corpus, tmp_path, f"{IVON} --finetune-from-model {adam_checkpoint} {flags}")


def test_a_flag_that_an_old_checkpoint_lacks_has_its_default(corpus, adam_checkpoint, tmp_path):
    def make_old(state):
        del state["cfg"]["model"]._name, state["cfg"]["model"].no_scale_embedding

    old = edited(adam_checkpoint, tmp_path / "old.pt", make_old)
    with pytest.raises(SystemExit, match="--no-scale-embedding was False and is now True"):
        train(corpus, tmp_path, f"{IVON} --finetune-from-model {old} --no-scale-embedding")


def test_fine_tuning_may_untie_and_regularise(corpus, ivon_checkpoint, tmp_path):
    flags = f"{IVON} --finetune-from-model {ivon_checkpoint} --dropout 0.3 --max-update 1"
    untied = MODEL.replace("--share-all-embeddings", "")
    assert stops(train(corpus, tmp_path, flags, untied)) == [20, 1]
