"""Times the COMET matrix of one pool, beside mbrs, on the same model, threads and device.

    python benchmarks/speed/comet_utility.py DATA [--model Unbabel/wmt22-comet-da]

Without --model it builds a model of COMET-22's shape with random weights, which takes as long
to run as the real one and needs no download beyond XLM-R's tokenizer.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import comet
import numpy as np
import torch
import yaml
from mbrs.metrics import MetricCOMET

from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.utilities.comet import Comet
from fairseq_wumbr.utilities.protocol import Comparison, Matrix


def build_model(folder: Path, encoder: str) -> Path:
    """Save a random regression model as COMET publishes them; return the checkpoint."""
    torch.manual_seed(0)
    settings = {
        "pretrained_model": encoder,
        "layer_transformation": "sparsemax",
        "layer_norm": False,
    }
    model = comet.models.RegressionMetric(load_pretrained_weights=False, **settings)
    checkpoint = folder / "checkpoints/model.ckpt"
    checkpoint.parent.mkdir()
    saved = {"state_dict": model.state_dict(), "hyper_parameters": settings}
    torch.save({**saved, "pytorch-lightning_version": "2.0.0"}, checkpoint)
    (folder / "hparams.yaml").write_text(yaml.safe_dump({"class_identifier": "regression_metric"}))
    return checkpoint


def load_mbrs(checkpoint: str) -> MetricCOMET:
    # mbrs takes only hub names.
    with mock.patch("mbrs.metrics.comet.download_model", return_value=checkpoint):
        return MetricCOMET(MetricCOMET.Config())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder that holds samples1024.txt")
    parser.add_argument("--model", help="a COMET model's hub name or checkpoint file")
    parser.add_argument("--encoder", default="xlm-roberta-large", help="of the built model")
    parser.add_argument("--size", type=int, default=80, help="distinct hypotheses in the pool")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    args = parser.parse_args()

    # The file has no source; a sample of the same length costs as much to encode.
    source, *samples = read_lines(args.data / "samples1024.txt")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = args.model or str(build_model(Path(folder), args.encoder))
        if not Path(checkpoint).is_file():
            checkpoint = comet.download_model(checkpoint)
        ours, peer = Comet(checkpoint), load_mbrs(checkpoint)

    runs: dict[str, Callable[[list[str]], Matrix]] = {
        "mbrs": lambda texts: 100 * peer.pairwise_scores(texts, texts, source).cpu().numpy(),
        "ours": lambda texts: ours.matrices([Comparison(texts, texts, source)])[0],
    }
    seconds = dict.fromkeys(runs, float("inf"))
    matrices = {name: run(samples[-2:]) for name, run in runs.items()}  # warms both up
    for repeat in range(args.repeats):
        # Other strings each time, since we remember embeddings.
        pool = samples[repeat * args.size : (repeat + 1) * args.size]
        for name, run in runs.items():
            start = time.perf_counter()
            matrices[name] = run(pool)
            seconds[name] = min(seconds[name], time.perf_counter() - start)

    model = args.model or f"random, on {args.encoder}"
    print(f"Model: {model}. Device: {peer.device}, {torch.get_num_threads()} thread(s).\n")
    print("| Work | mbrs | Ours | Ratio | Largest difference |\n|---|---|---|---|---|")
    print(
        f"| COMET matrix, {len(pool)} × {len(pool)} | {seconds['mbrs']:.2f} s "
        f"| {seconds['ours']:.2f} s | {seconds['mbrs'] / seconds['ours']:.2f}× "
        f"| {np.abs(matrices['mbrs'] - matrices['ours']).max():.1e} |"
    )


if __name__ == "__main__":
    main()
