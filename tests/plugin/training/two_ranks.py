"""Run by torchrun for test_distributed.py: each rank saves what it ended up with."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from fairseq.trainer import Trainer
from training_rig import IVON, MIRRORED, assert_learns_the_bowl, snapshot, stops, toy_trainer, train

corpus, output = map(Path, sys.argv[1:])
dist.init_process_group("gloo")
rank = dist.get_rank()
results = {}
# All ranks' together, with one end token for each sentence.
TARGET_TOKENS = len((corpus / "train.src-tgt.tgt").read_text().split()) + 104

trainers = []
begin_epoch = Trainer.begin_epoch
Trainer.begin_epoch = lambda trainer, epoch: (trainers.append(trainer), begin_epoch(trainer, epoch))


def translate(name, backend, updates):
    flags = f"{IVON} --update-freq 2 --mc-samples 2 --ddp-backend {backend} --max-update {updates}"
    train(
        corpus,
        output / name,
        f"{flags} --ess auto:10000 --hessian-estimator mirrored --mirror-interval 2",
    )
    results[name] = snapshot(trainers[-1])
    assert trainers[-1].optimizer.optimizer.settings.ess == 10000 * TARGET_TOKENS
    dist.barrier()


translate("pytorch_ddp", "pytorch_ddp", 6)
translate("legacy_ddp", "legacy_ddp", 6)
translate("resumed", "pytorch_ddp", 3)
translate("resumed", "pytorch_ddp", 6)
assert stops(output / "resumed/checkpoint_last.pt") == [3, 6]
# Once more, as a requeued job: both ranks must see that the run is finished.
translate("resumed", "pytorch_ddp", 6)
assert stops(output / "resumed/checkpoint_last.pt") == [3, 6]

for backend in ("pytorch_ddp", "legacy_ddp"):
    options = {"distributed_world_size": 2, "distributed_rank": rank, "ddp_backend": backend}
    # With so short a memory, one pair in an update would leave the mean of h noisy and too high.
    optimizer = MIRRORED | {"mc_samples": 3} if backend == "legacy_ddp" else {}
    trainer = toy_trainer(distributed_training=options, optimizer=optimizer)
    trainer.reset_dummy_batch({"size": 5})
    draws = []
    trainer.get_model().register_forward_pre_hook(
        lambda model, _, draws=draws: draws.append(model.steep.detach().clone())
    )
    trainer.train_step([{"size": 1}])
    if backend == "legacy_ddp":  # the one under which fairseq survives a lack of memory on one rank
        trainer.train_step([{"size": 1, "out_of_memory": rank == 1}, {"size": 1}])
    # The second rank has run out of data, and gets fairseq's dummy batch.
    batches = [{"size": 3}] if rank == 0 else [None] if backend == "legacy_ddp" else [{"size": 1}]
    assert_learns_the_bowl(trainer, batches)
    results[f"bowl {backend}"] = snapshot(trainer)
    results[f"first draw {backend}"] = draws[0]

torch.save(results, output / f"rank{rank}.pt")
dist.destroy_process_group()
