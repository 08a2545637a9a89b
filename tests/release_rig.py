"""The files that a release wrote, and what its commands made of them.

`python tests/release_rig.py FOLDER` records it for a new release. A recorded folder never changes.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from decoding_rig import generate
from harness import run
from training_rig import ADAM, train, write_corpus

DECODES = {
    "seq": "--mbr-aggregation seq --sampling --beam 3 --nbest 3 --posterior-samples 2",
    "tok": "--mbr-aggregation tok --beam 3 --mbr-reference-samples 4 --mbr-utility chrf --seed 2",
}
# Arguments of `wumbr`, run in the release's folder. OUT is a file that the command writes.
RUNS = {
    "rerank": "rerank seq.jsonl --utility bleu:0.5,chrf:0.5 --estimator blocks --output OUT",
    "nbest": "rerank tok.jsonl --utility bleu --weighting model --nbest 2 --print nbest",
    "subset": "rerank seq.jsonl --members 1 --samples 2 --utility none",
    "marian": "rerank marian.nbest --output OUT",
    "fit": "abstain fit seq.jsonl --coverage 0.5 --output OUT",
    "abstain": "rerank seq.jsonl --abstain threshold.json",
    "evaluate": "evaluate seq.jsonl tok.jsonl --reference reference.txt --resamples 20",
    "curve": "abstain curve seq.jsonl --reference reference.txt",
}


def write_checkpoints(corpus, folder):
    """An IVON checkpoint and a slim posterior of version 1, written out key by key."""
    state = torch.load(train(corpus, folder, f"{ADAM} --max-update 1"), weights_only=True)
    tied = dict.fromkeys(
        ("decoder.embed_tokens.weight", "decoder.output_projection.weight"),
        "encoder.embed_tokens.weight",
    )
    model, hess = state["model"], {}
    for name in sorted(model):
        if name.endswith((".weight", ".bias")) and name not in tied:
            rng = np.random.RandomState(zlib.crc32(name.encode()))
            mean = rng.normal(name.endswith("norm.weight"), 0.2, model[name].shape)
            model[name].copy_(torch.from_numpy(mean))
            hess[name] = torch.from_numpy(rng.uniform(0.5, 2, model[name].shape)).float()
    heads = torch.cat([model[name].flatten()[:256] for name in hess])
    common = {
        "tied": tied,
        "initial_share": 0.1,
        "fingerprint": zlib.crc32(heads.numpy().tobytes()),
    }
    optimizer = {
        "ivon_version": 1,
        "hess": hess,
        "momentum": {name: torch.zeros_like(each) for name, each in hess.items()},
        "settings": {"ess": 1e3, "weight_decay": 0.01, "beta1": 0.9, "clip_radius": 0.01},
        "steps": 5000,
    }
    torch.save(state | {"last_optimizer_state": optimizer | common}, folder / "ivon.pt")
    log_sigma = {name: -0.5 * torch.log(1e3 * (each + 0.01)) for name, each in hess.items()}
    slim = {"version": 1, "log_sigma": log_sigma, "edited": False}
    del state["last_optimizer_state"]
    torch.save(state | {"wumbr_posterior": slim | common}, folder / "slim.pt")
    return folder / "ivon.pt", folder / "slim.pt"


def wumbr(arguments, folder, scratch):
    """What the command prints, followed by what it writes."""
    out = scratch / "out"
    out.unlink(missing_ok=True)
    words = [out if word == "OUT" else word for word in arguments.split()]
    printed = run("wumbr", *words, cwd=folder).stdout
    return printed + (out.read_text() if out.exists() else "")


def record(folder, scratch):
    corpus = write_corpus(scratch)
    with contextlib.redirect_stdout(io.StringIO()):
        checkpoint, _ = write_checkpoints(corpus, scratch)
    for name, decode in DECODES.items():
        generate(corpus, checkpoint, decode, folder / f"{name}.jsonl")
    (folder / "reference.txt").write_text((corpus / "test.src-tgt.tgt").read_text())
    (folder / "threshold.json").write_text(wumbr(RUNS["fit"], folder, scratch))
    outputs = {name: wumbr(arguments, folder, scratch) for name, arguments in RUNS.items()}
    (folder / "outputs.json").write_text(json.dumps(outputs, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(os.path.abspath(sys.argv[1])), Path(temporary))
