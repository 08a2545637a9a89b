"""`wumbr export`: a slim posterior, or draws as plain checkpoints."""

import argparse
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fairseq_wumbr.core.atomic import atomic_path, check_output_name
from fairseq_wumbr.core.errors import WumbrError, is_out_of_memory, spelled

DEFAULT_SEED = 1  # fairseq's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="an IVON checkpoint or a slim posterior")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="PATH",
        help="the slim posterior's file or, with --posterior-samples, a folder for the draws",
    )
    parser.add_argument("--half", action="store_true", help="store in half precision")
    draws = parser.add_argument_group("draws, the same as fairseq-generate's with these flags")
    draws.add_argument(
        "--posterior-samples",
        type=int,
        metavar="K",
        help="write K draws as plain checkpoints, draw0.pt and so on; 0 writes mean.pt",
    )
    draws.add_argument(
        "--posterior-temperature", type=float, metavar="T", help="multiplies the variance"
    )
    draws.add_argument("--seed", type=int, help=f"default: {DEFAULT_SEED}")
    draws.add_argument(
        "--component",
        type=int,
        metavar="I",
        help="this checkpoint's place in a --path of several, from 0 (the default)",
    )


def run(args: argparse.Namespace) -> None:
    import torch

    _check_flags(args)
    outputs = _outputs(args)
    for path in outputs:
        if path.exists() and os.path.exists(args.checkpoint) and path.samefile(args.checkpoint):
            raise WumbrError(f"{path} is the checkpoint itself; give another --output")
    # No file gets its name until all are whole, so a failed export replaces none of an earlier one.
    with ExitStack() as stack:
        for path, state in zip(outputs, _states(args), strict=True):
            if args.posterior_samples is not None:
                _make_folder(path.parent)
            temporary = stack.enter_context(atomic_path(path))
            try:
                with temporary.open("wb") as file:
                    torch.save(state, file)
            except (OSError, RuntimeError) as error:  # torch reports a failed write as the latter
                if is_out_of_memory(error):
                    raise
                raise WumbrError(f"cannot write {path}; is the disk full?") from None
    print(*outputs, sep="\n")


def _check_flags(args: argparse.Namespace) -> None:
    from fairseq_wumbr.posterior.members import check_samples

    check_output_name(args.output, "--output")
    check_samples(args.posterior_samples)
    for name in ("posterior_temperature", "seed", "component"):
        if getattr(args, name) is not None and not args.posterior_samples:
            raise WumbrError(
                f"{spelled(name)} has no effect when no draws are taken; add --posterior-samples K"
            )
    if (args.component or 0) < 0:
        raise WumbrError(f"--component counts from 0, so it cannot be {args.component}")


def _outputs(args: argparse.Namespace) -> list[Path]:
    if args.posterior_samples is None:
        return [Path(args.output)]
    names = [f"draw{index}.pt" for index in range(args.posterior_samples)] or ["mean.pt"]
    return [Path(args.output, name) for name in names]


def _states(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from fairseq_wumbr.posterior.checkpoint import (
        blaming,
        posterior_in,
        read_checkpoint,
        require_fairseq,
    )
    from fairseq_wumbr.posterior.diagnostics import warn_of_doubts
    from fairseq_wumbr.posterior.gaussian import fp32_weights
    from fairseq_wumbr.posterior.slim import plain_checkpoint, slim_checkpoint

    source = read_checkpoint(args.checkpoint)
    if args.posterior_samples == 0:
        require_fairseq(source, args.checkpoint)
        with blaming(args.checkpoint):
            mean = plain_checkpoint(source, fp32_weights(source["model"]), args.half)
        yield mean
        return
    posterior = posterior_in(source, args.checkpoint)
    if args.posterior_samples is None:
        yield slim_checkpoint(source, posterior, args.half)
        return
    warn_of_doubts(posterior, args.checkpoint)
    seed = DEFAULT_SEED if args.seed is None else args.seed
    temperature = 1.0 if args.posterior_temperature is None else args.posterior_temperature
    for index in range(args.posterior_samples):
        weights = posterior.draw(seed, index, temperature, args.component or 0)
        yield plain_checkpoint(source, weights, args.half)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WumbrError(
            f"cannot make the folder {folder}: {error.strerror}; give another --output"
        ) from None
