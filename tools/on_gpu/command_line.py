"""What the sweep, the stress and the ladder share: options, and a first look at the machine."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from on_gpu import children
from on_gpu.cases import FAMILIES, HEAD_SIZES, OPTIONS, PADDED_SIZES, SCALES, Case, groups_of_cases
from on_gpu.trials import Trials, describe_machine
from rapt._cli.arguments import positive_int

# Autograd imports the last of these at its first use, which would cost each child a second.
SLOW_IMPORTS = (
    "rapt._arrays.torch.kind",
    "rapt._cli.bench.gpu",
    "torch.fx.experimental.symbolic_shapes",
)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--child-seconds", type=positive_int, default=90, help="how long a child may be silent")
    add("--rehearse", type=Path, metavar="STAND_IN", help="run small, on this stand-in driver")
    return parser


def make_parser_of_cases(description: str | None, jobs: int) -> argparse.ArgumentParser:
    parser = make_parser(description)
    add = parser.add_argument
    add("--family", choices=FAMILIES, default="sm80", help="the back end, without its cuda-")
    add("--kernels", nargs="+", choices=SCALES, help="if None, all of the family's")
    sizes = " ".join(map(str, HEAD_SIZES))
    add(
        "--head-sizes",
        nargs="+",
        type=int,
        choices=PADDED_SIZES,
        help=f"if None, {sizes}; rehearsing, the smallest",
    )
    add("--extras", nargs="+", choices=OPTIONS, default=list(OPTIONS), help="the kinds of call")
    add("--jobs", type=positive_int, default=jobs, help="the children that run side by side")
    return parser


def look_at_machine(arguments: argparse.Namespace, family: str) -> tuple[Trials, dict[str, Any]]:
    """Returns the tasks for this machine, and its description."""
    children.preload(SLOW_IMPORTS)
    task = partial(describe_machine, f"cuda-{family}", arguments.rehearse)
    outcome = children.run_alone(task, arguments.child_seconds)
    if outcome.failure:
        sys.exit(f"The GPU cannot be used: {outcome.failure}")
    print(in_words(outcome.value), flush=True)
    return Trials(outcome.value["architecture"], arguments.rehearse), outcome.value


def start(arguments: argparse.Namespace) -> tuple[Trials, dict[str, Any], list[list[Case]]]:
    """Returns those, and the cases that were asked for."""
    family = FAMILIES[arguments.family]
    kernels = arguments.kernels or family.kernels
    sizes = arguments.head_sizes or (family.padded_sizes[:1] if arguments.rehearse else HEAD_SIZES)
    for asked, known in ((kernels, family.kernels), (sizes, family.padded_sizes)):
        if strays := [each for each in asked if each not in known]:
            expected = ", ".join(map(str, known))
            sys.exit(f"{arguments.family} has no rows for {strays[0]}; expected any of {expected}")
    groups = list(groups_of_cases(arguments.family, kernels, sizes, arguments.extras))
    if not any(groups):
        sys.exit(f"No call reaches those kernels of {arguments.family}. See docs/tuning.md.")
    return *look_at_machine(arguments, arguments.family), groups


def in_words(setup: dict[str, Any]) -> str:
    return (
        "{gpu}, driver for CUDA {driver}, NVRTC {nvrtc}, PyTorch {torch} (and its flash kernels), "
        "cuDNN {cudnn}"
    ).format(**setup)
