"""`--optimizer ivon` without further flags, and with the flags that Adam left behind."""

import math
import re

import fairseq_cli.train
import pytest
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed.utils import call_main
from hypothesis import given
from hypothesis import strategies as st
from training_rig import (
    COMMON,
    MODEL,
    RELEASED_DEFAULTS,
    assert_same_bits,
    edited,
    learned,
    parse_args,
    stops,
    train,
    translation_trainer,
)

from fairseq_wumbr.posterior import defaults
from fairseq_wumbr.posterior.checkpoint import read_checkpoint
from fairseq_wumbr.posterior.flag_checks import check_flags
from fairseq_wumbr.posterior.hyperparameters import NAMES, Hyperparameters

PLAIN = "--optimizer ivon --disable-validation"
LEFT_OUT = dict.fromkeys(NAMES)


def settings(path):
    state = read_checkpoint(path)
    stored = state["last_optimizer_state"]["settings"]
    assert stored.items() <= dict(state["cfg"]["optimizer"]).items()
    return stored | {"lr": state["cfg"]["optimization"]["lr"][0]}


def test_the_logged_flags_repeat_the_run_which_resumes_without_them(corpus, tmp_path, logs):
    whole = train(corpus, tmp_path / "whole", f"{PLAIN} --max-update 18")
    tokens = len((corpus / "train.src-tgt.tgt").read_text().split()) + 104
    flags, facts = re.search("IVON chose (.*), for (.*)", logs.text).groups()
    assert facts.endswith(f"16 on {tokens} target tokens, in 18 updates of {tokens / 13:.0f}")
    assert settings(whole)["ess"] == pytest.approx(200 * tokens, rel=0.01)
    assert settings(whole)["hessian_estimator"] == "mirrored"

    train(corpus, tmp_path, f"{PLAIN} {flags} --max-update 9")
    resumed = train(corpus, tmp_path, f"{PLAIN} --max-update 18")
    assert stops(resumed) == [9, 18]
    assert_same_bits(learned(resumed), learned(whole))


def test_a_given_flag_is_kept_even_where_it_equals_fairseqs_default(corpus, tmp_path):
    last = train(corpus, tmp_path, f"{PLAIN} --lr 0.25 --beta2 0.5 --ess 1234 --max-update 1")
    assert settings(last).items() >= {"lr": 0.25, "beta2": 0.5, "ess": 1234}.items()


def test_a_run_of_the_last_release_resumes_with_that_releases_defaults(corpus, tmp_path):
    def as_released(state):
        for table in (state["last_optimizer_state"]["settings"], state["cfg"]["optimizer"]):
            del table["hessian_estimator"], table["mirror_interval"]

    flags = f"{PLAIN} --lr 0.25 {RELEASED_DEFAULTS} --max-update"
    whole = train(corpus, tmp_path / "whole", f"{flags} 6")
    half = train(corpus, tmp_path / "half", f"{flags} 3")
    edited(half, tmp_path / "checkpoint_last.pt", as_released)
    resumed = train(corpus, tmp_path, f"{PLAIN} --max-update 6")
    assert stops(resumed) == [3, 6]
    assert_same_bits(learned(resumed), learned(whole))


@pytest.mark.parametrize("scheduler", ["inverse_sqrt", "cosine"])
def test_fine_tuning_takes_a_lower_rate_and_learns_sigma_in_a_short_run(
    corpus, adam_checkpoint, tmp_path, scheduler
):
    flags = f"{PLAIN} --finetune-from-model {adam_checkpoint} --lr-scheduler {scheduler}"
    last = train(corpus, tmp_path, f"{flags} --max-update 26")
    state = read_checkpoint(last)["last_optimizer_state"]
    assert 0 < state["lr"] < settings(last)["lr"] == defaults.FINE_TUNING_RATE
    assert state["initial_share"] < 0.5


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--lr 5e-4", r"--lr 0.0005 is 400 times too low.*drop --lr, to get 0.2"),
        ("--lr 0.005 --ess auto --beta1 0.8", "--lr 0.005 is 40 times too low"),
        ("--lr 5", "--lr 5 is 25 times too high"),
        ("--weight-decay 0.1", "--weight-decay 0.1 is .* drop --weight-decay"),
        ("--weight-decay 0.1 --ess auto:200", "--weight-decay 0.1 is"),
        ("--weight-decay 0", "--weight-decay to be a positive number, not 0; leave the flag out"),
        ("--clip-norm 0.1", "drop --clip-norm"),
    ],
)
def test_flags_that_cannot_train_stop_the_run_before_it_saves(corpus, tmp_path, flags, advice):
    with pytest.raises(SystemExit, match=advice):
        train(corpus, tmp_path, f"{PLAIN} {flags} --max-update 1")
    assert not list(tmp_path.glob("*.pt"))


def test_a_scheduler_with_rates_of_its_own_needs_them_on_ivons_scale(corpus, tmp_path):
    def start(flags):
        arguments = [corpus, "--save-dir", tmp_path, *f"{COMMON} {MODEL} {PLAIN} {flags}".split()]
        call_main(
            convert_namespace_to_omegaconf(parse_args(map(str, arguments))), fairseq_cli.train.main
        )

    with pytest.raises(SystemExit, match="triangular needs --lr; give that and --max-lr"):
        start("--lr-scheduler triangular --max-lr 1e-3")
    with pytest.raises(SystemExit, match="is 200 times too low"):
        start("--lr-scheduler triangular --lr 1e-5 --max-lr 1e-3")


def test_a_small_rate_in_fine_tuning_trains_with_a_warning(corpus, adam_checkpoint, tmp_path, logs):
    flags = f"{PLAIN} --finetune-from-model {adam_checkpoint} --lr 3e-5 --max-update 1"
    assert settings(train(corpus, tmp_path, flags))["lr"] == 3e-5
    assert "--lr 3e-05 is 333 times too low" in logs.text


def test_data_that_cannot_be_counted_exactly_is_estimated(corpus):
    def ess(change):
        trainer, _ = translation_trainer(corpus, optimizer=LEFT_OUT)
        change(trainer)
        trainer.get_train_iterator(1, load_dataset=False)
        return trainer.optimizer.optimizer.settings.ess

    exact = ess(lambda trainer: None)
    two_folders = ess(lambda trainer: setattr(trainer.task.cfg, "data", f"{corpus}:{corpus}"))
    assert two_folders == pytest.approx(2 * exact, rel=0.01)
    frames = ess(lambda trainer: setattr(trainer.task.dataset("train"), "size", lambda _: 16000))
    assert frames == pytest.approx(exact, rel=0.3)


def a_run(units, weights, batch_tokens, **changes):
    shape = {"width": 512, "layers": 12, "is_post_norm": True, "has_warm_up": True}
    fields = shape | {"tokens_per_unit": 1, "updates": 50_000, "is_fine_tuning": False} | changes
    return defaults.Run(units=units, weights=weights, batch_tokens=batch_tokens, **fields)


@pytest.mark.parametrize("run", [a_run(4e6, 39e6, 3600), a_run(1.2e8, 87e6, 25_000)])
@pytest.mark.parametrize(
    "flags",
    [
        {"lr": 0.1, "ess": 1e8, "hess_init": 0.1, "beta2": 0.9999, "weight_decay": 1e-4},
        {"lr": 0.15, "ess": 4e11, "hess_init": 2.4e-5, "weight_decay": 2.4e-8, "clip_radius": 1e-3},
    ],
)
def test_the_papers_recipes_are_not_stopped(run, flags):
    chosen = defaults.choose(run, flags)
    assert chosen.items() >= flags.items()
    check_flags(run, chosen, set(flags), clip_norm=0)


@given(
    st.builds(
        a_run,
        units=st.floats(10, 1e11),
        weights=st.integers(100, 10**10),
        batch_tokens=st.floats(1, 1e7),
        width=st.integers(1, 8192),
        updates=st.integers(1, 10**7),
        is_fine_tuning=st.booleans(),
    )
)
def test_the_defaults_of_any_run_are_valid_and_keep_the_noise_below_the_weights(run):
    chosen = defaults.choose(run, {})
    values = Hyperparameters.from_mapping(chosen)
    check_flags(run, chosen, set(chosen), clip_norm=0)
    widest_sigma = 1 / math.sqrt(values.ess * values.weight_decay)
    assert widest_sigma < 0.5 / math.sqrt(run.width)
    assert 1 - values.beta2**values.mirror_interval < 0.04


def test_h_averages_as_many_pairs_under_a_long_interval_that_was_given():
    chosen = defaults.choose(a_run(4e6, 39e6, 3600, updates=1100), {"mirror_interval": 200})
    assert 1 - chosen["beta2"] ** 200 == pytest.approx(1 / 32, rel=0.05)
