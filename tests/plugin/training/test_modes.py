"""Each way of running fairseq's training works, or is refused by name."""

import json

import pytest
from fairseq import checkpoint_utils
from fairseq.optim import OPTIMIZER_REGISTRY
from fairseq.trainer import Trainer
from harness import run
from omegaconf import open_dict
from training_rig import (
    ADAM,
    IVON,
    MODEL,
    Bowl,
    assert_same_bits,
    command_line,
    config,
    learned,
    parse_args,
    train,
    translation_trainer,
)

from fairseq_wumbr.posterior.checkpoint import load_posterior, read_checkpoint

DIAGNOSTICS = {"hess_p01", "hess_p50", "hess_p99", "sigma_p50", "noise_ratio", "clipped_pct"}


def validation_loss(checkpoint):
    return read_checkpoint(checkpoint)["extra_state"]["val_loss"]


def test_the_defaults_train_and_the_log_and_tensorboard_show_the_posterior(corpus, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = (
        f"--user-dir fairseq_wumbr {IVON} --max-epoch 6 --log-interval 13 --log-format json"
        f" --tensorboard-logdir {tmp_path}/board"
    )
    result = run("fairseq-train", *command_line(corpus, tmp_path, flags))
    lines = [line.partition("| train_inner | ")[2] for line in result.stdout.splitlines()]
    records = [json.loads(line) for line in lines if line]
    assert float(records[-1]["loss"]) < float(records[0]["loss"]) - 0.5
    events = EventAccumulator(str(tmp_path / "board" / "train_inner")).Reload()
    for name in DIAGNOSTICS:
        printed = [float(record[name]) for record in records]
        assert [event.value for event in events.Scalars(name)] == pytest.approx(printed)
        assert len(set(printed)) > 1
    assert ".pt: the Hessian is still 96% its initial value" in result.stdout


def test_help_lists_our_flags_and_other_optimizers_keep_their_own(capsys):
    with pytest.raises(SystemExit):
        parse_args(["--help"])
    ours = capsys.readouterr().out.partition("--optimizer ivon (fairseq_wumbr):")[2]
    assert "--ess ESS" in ours and "--mc-samples" in ours
    adam = parse_args(["data", *f"{MODEL} {ADAM}".split()])
    assert adam.weight_decay == 0 and not hasattr(adam, "ess")


def test_a_run_too_short_for_its_beta2_says_so_at_start(corpus, tmp_path, logs):
    train(corpus, tmp_path, f"{IVON} --max-update 2 --beta2 0.95 --no-save")
    assert "after this run's 2 updates: the Hessian is still 90% its initial value" in logs.text


def test_early_stopping_on_bleu_leaves_a_checkpoint_that_loads(corpus, tmp_path):
    flags = (
        f'{IVON} --eval-bleu --eval-bleu-args {{"beam":1,"max_len_b":8}} --patience 1'
        " --best-checkpoint-metric bleu --maximize-best-checkpoint-metric --max-epoch 30"
        " --update-freq 2 --mc-samples 2 --clip-norm 1 --store-ema"
    )
    last = train(corpus, tmp_path, flags)
    assert learned(last)["steps"] < 30 * 7
    assert read_checkpoint(last)["extra_state"]["best"] >= validation_loss(last)
    assert b"numpy" in last.read_bytes()
    # The saved meters hold NumPy values, which torch's restricted loader must be told about.
    checkpoint_utils.load_model_ensemble([str(tmp_path / "checkpoint_best.pt")])


@pytest.mark.parametrize(
    "model",
    [
        "--task language_modeling --arch transformer_lm --decoder-layers 1 --decoder-embed-dim 16"
        " --decoder-ffn-embed-dim 16 --decoder-attention-heads 2 --decoder-input-dim 16"
        " --decoder-output-dim 16 --tokens-per-sample 16 --batch-size 4 --checkpoint-activations",
        # This task has a training step of its own, with one backward pass for each language pair.
        "--task multilingual_translation --lang-pairs src-tgt --arch multilingual_transformer"
        " --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 16 --decoder-embed-dim 16"
        " --encoder-ffn-embed-dim 16 --decoder-ffn-embed-dim 16 --batch-size 8",
        "--arch lstm --encoder-embed-dim 16 --decoder-embed-dim 16 --decoder-out-embed-dim 16"
        " --source-lang src --target-lang tgt --batch-size 8",
    ],
    ids=["language modelling", "multilingual", "lstm"],
)
def test_other_tasks_and_models_learn_a_posterior(corpus, tmp_path, model):
    flags = f"{IVON} --lr 0.5 --max-update"
    early = validation_loss(train(corpus, tmp_path, f"{flags} 2", model))
    last = train(corpus, tmp_path, f"{flags} 30", model)
    assert validation_loss(last) < early - 0.1
    log_sigma = load_posterior(last).log_sigma
    assert len(log_sigma) > 10
    # A bias of the keys shifts all scores alike, so the loss has no curvature in it.
    assert all(each.std() > 0 for name, each in log_sigma.items() if "k_proj.b" not in name)


def test_hydra_trains_the_same_posterior_as_the_flags(corpus, ivon_checkpoint, tmp_path):
    released = read_checkpoint(ivon_checkpoint)["last_optimizer_state"]["settings"]
    layer = {"layers": 1, "embed_dim": 16, "ffn_embed_dim": 32, "attention_heads": 2}
    settings = {
        "common": {"cpu": True, "log_format": "simple"},
        "task": {
            "_name": "translation",
            "data": str(corpus),
            "source_lang": "src",
            "target_lang": "tgt",
        },
        "model": {"base_layers": 0}
        | {
            "_name": "transformer",
            "share_all_embeddings": True,
            "decoder_input_dim": 16,
            "decoder_output_dim": 16,
        }
        | {
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in layer.items()
        },
        "dataset": {"dataset_impl": "raw", "batch_size": 8, "num_workers": 0},
        "criterion": {"_name": "cross_entropy"},
        "optimization": {"lr": [0.15], "max_update": 20},
        "optimizer": {"_name": "ivon", **released, "beta2": 0.98},
        "lr_scheduler": {"_name": "inverse_sqrt", "warmup_updates": 4},
        "checkpoint": {"save_dir": str(tmp_path)},
    }
    (tmp_path / "ivon.yaml").write_text(f"# @package _global_\n{json.dumps(settings)}\n")
    run("fairseq-hydra-train", "--config-dir", tmp_path, "--config-name", "ivon", cwd=tmp_path)
    assert_same_bits(learned(tmp_path / "checkpoint_last.pt"), learned(ivon_checkpoint))


@pytest.mark.parametrize("flags", ["--ddp-backend fully_sharded", "--bf16", "--weight-decay 0"])
def test_a_refusal_comes_before_the_data_is_read(tmp_path, flags):
    with pytest.raises(SystemExit, match=f"^error: IVON .*{flags.split()[0]}"):
        train(tmp_path / "no data", tmp_path, f"{IVON} {flags}")


@pytest.mark.parametrize(
    ("group", "option", "value"),
    [
        ("distributed_training", "ddp_backend", "fully_sharded"),
        ("distributed_training", "ddp_backend", "slowmo"),
        ("distributed_training", "zero_sharding", "os"),
        ("distributed_training", "pipeline_model_parallel", True),
        ("optimization", "use_bmuf", True),
        ("common", "model_parallel_size", 2),
        ("common", "bf16", True),
        ("common", "memory_efficient_bf16", True),
        ("common", "memory_efficient_fp16", True),
        ("common", "tpu", True),
        ("common", "quantization_config_path", "quantization.yaml"),
        ("checkpoint", "no_save_optimizer_state", True),
        ("checkpoint", "write_checkpoints_asynchronously", True),
        ("optimizer", "mc_samples", 0),
    ],
)
def test_the_trainer_refuses_a_mode_by_name(group, option, value):
    with pytest.raises(SystemExit, match=f"^error: IVON .*--{option.replace('_', '-')}"):
        Trainer(config(**{group: {option: value}}), None, Bowl(), None)


def test_mixtures_of_experts_and_composite_optimizers_are_refused():
    cfg = config()
    cfg.model.base_layers = 1
    with pytest.raises(SystemExit, match="--base-layers"):
        Trainer(cfg, None, Bowl(), None)
    cfg = config()
    with open_dict(cfg):
        cfg.optimizer = {"_name": "composite", "groups": {"all": {"optimizer": {"_name": "ivon"}}}}
    with pytest.raises(SystemExit, match="--optimizer composite"):
        Trainer(cfg, None, Bowl(), None)


def test_another_optimizers_trainer_is_left_alone(corpus):
    ours, _ = translation_trainer(corpus)
    cfg = config()
    with open_dict(cfg):
        cfg.optimizer = {"_name": "adam", "lr": [0.1], "tpu": False, "adam_betas": [0.9, 0.98]}
    task = type(ours.task).setup_task(ours.cfg.task)
    trainer = Trainer(cfg, task, task.build_model(cfg.model), task.build_criterion(cfg.criterion))
    assert isinstance(trainer.optimizer, OPTIMIZER_REGISTRY["adam"])
    assert all(weight.requires_grad for weight in trainer.model.parameters())
    for theirs, patched in ((trainer, ours), (task, ours.task)):
        assert not vars(theirs).keys() & dir(type(theirs))
        assert vars(patched).keys() & dir(type(patched))
