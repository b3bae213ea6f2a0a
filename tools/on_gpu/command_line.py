"""What the sweep and the stress share: their options, and the first look at the machine."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from on_gpu import children
from on_gpu.cases import HEAD_SIZES, OPTIONS, PADDED_SIZES, SCALES, Case, groups_of_cases
from on_gpu.trials import Trials, describe_machine
from rapt._cli.arguments import positive_int

# Autograd imports the last of these at its first use, which would cost each child a second.
SLOW_IMPORTS = (
    "rapt._arrays.torch",
    "rapt._cli.bench.gpu",
    "torch.fx.experimental.symbolic_shapes",
)


def make_parser(description: str | None, jobs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--kernels", nargs="+", choices=SCALES, default=list(SCALES), help="the kernels to take")
    sizes = " ".join(map(str, HEAD_SIZES))
    add(
        "--head-sizes",
        nargs="+",
        type=int,
        choices=PADDED_SIZES,
        help=f"if None, {sizes}; rehearsing, 32",
    )
    add("--extras", nargs="+", choices=OPTIONS, default=list(OPTIONS), help="the kinds of call")
    add("--jobs", type=positive_int, default=jobs, help="the children that run side by side")
    add("--child-seconds", type=positive_int, default=90, help="how long a child may be silent")
    add("--rehearse", type=Path, metavar="STAND_IN", help="run small, on this stand-in driver")
    return parser


def start(arguments: argparse.Namespace) -> tuple[Trials, dict[str, Any], list[list[Case]]]:
    """Returns the tasks for this machine, its description, and the cases that were asked for."""
    children.preload(SLOW_IMPORTS)
    task = partial(describe_machine, arguments.rehearse)
    outcome = children.run_alone(task, arguments.child_seconds)
    if outcome.failure:
        sys.exit(f"The GPU cannot be used: {outcome.failure}")
    trials = Trials(outcome.value["architecture"], arguments.rehearse)
    head_sizes = arguments.head_sizes or ([32] if arguments.rehearse else HEAD_SIZES)
    groups = list(groups_of_cases(arguments.kernels, head_sizes, arguments.extras))
    print(in_words(outcome.value), flush=True)
    return trials, outcome.value, groups


def in_words(setup: dict[str, Any]) -> str:
    return (
        "{gpu}, driver for CUDA {driver}, NVRTC {nvrtc}, PyTorch {torch} (and its flash kernels), "
        "cuDNN {cudnn}"
    ).format(**setup)
