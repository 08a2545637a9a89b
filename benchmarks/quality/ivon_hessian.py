"""IVON's learned h against autograd's Hessian diagonal, for a trained translation model.

    python benchmarks/quality/ivon_hessian.py BIN CHECKPOINT... [--weights 60] [--sentences 128]

The Hessian is that of the training loss, with dropout and label smoothing, at the mean. Each of its
entries costs a backward pass, so the script takes a random sample of weights and of sentences.
"""

import argparse
import logging
import statistics

import torch
from fairseq import checkpoint_utils
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq_wumbr.posterior.checkpoint import learned_state, read_checkpoint


def hessian_ratios(data: str, path: str, weights: int, sentences: int) -> list[float]:
    """(h + δ) / (Hessian + δ) for each sampled weight, which is the ratio of the precisions."""
    (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task([path], {"data": data})
    learned = learned_state(read_checkpoint(path))
    decay = learned.group["weight_decay"]
    task.load_dataset("train")
    dataset = task.dataset("train")
    torch.manual_seed(1)
    batch = dataset.collater([dataset[int(i)] for i in torch.randperm(len(dataset))[:sentences]])
    with sdpa_kernel(SDPBackend.MATH):  # the fused attention has no second derivative
        loss, size, _ = task.build_criterion(cfg.criterion)(model.train(), batch)
    parameters = {name: p for name, p in model.named_parameters() if name in learned.hess}
    gradients = torch.autograd.grad(loss / size, list(parameters.values()), create_graph=True)

    names, sizes = list(parameters), torch.tensor([float(p.numel()) for p in parameters.values()])
    ratios = []
    for tensor in torch.multinomial(sizes, weights, replacement=True).tolist():
        name, index = names[tensor], int(torch.randint(int(sizes[tensor]), ()))
        entry = gradients[tensor].flatten()[index]
        (row,) = torch.autograd.grad(entry, parameters[name], retain_graph=True)
        exact = max(row.flatten()[index].item(), 0)
        ratios.append((learned.hess[name].flatten()[index].item() + decay) / (exact + decay))
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--weights", type=int, default=60)
    parser.add_argument("--sentences", type=int, default=128)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    print("| Checkpoint | Median ratio | Quartiles |\n|---|--:|--:|")
    for path in args.checkpoints:
        ratios = hessian_ratios(args.data, path, args.weights, args.sentences)
        low, median, high = statistics.quantiles(ratios)
        print(f"| {path} | {median:.2f} | {low:.2f} to {high:.2f} |", flush=True)


if __name__ == "__main__":
    main()
