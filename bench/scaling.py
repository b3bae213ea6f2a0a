"""Prints how time and memory grow when the benchmark's lengths are multiplied by ten.

Memory is the peak beyond the inputs and results, so it should grow with the length at most. Time
should grow with the work. It needs Linux and glibc, and about 4 GB.
"""

import argparse
import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

import rapt
from rapt._cli.bench.children import peak_bytes, restart_peak
from rapt._cli.bench.problems import SHAPE_SETS, Dialect, Shape

SHAPES = {
    shape.name: shape
    for kind in ("forward", "programmable", "decode")
    for shape in SHAPE_SETS[kind]
}
MASK_TOKENS = 2**20


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost_of(action: Callable[[], Sequence[Any]], seconds: float) -> Cost:
    """The best time of the calls that fit in `seconds`. `action` returns what it made."""
    extra = 0
    times: list[float] = []
    while not times or sum(times) < seconds:
        # Memory that was freed but kept would hide the peak, and spare small calls their faults.
        ctypes.CDLL(None).malloc_trim(0)
        before = restart_peak()
        start = time.perf_counter()
        made = sum(array.nbytes for array in action())
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            extra = peak_bytes() - before - made
    return Cost(min(times), max(extra, 0) / 1e6)


def passes_of(shape: Shape, seconds: float) -> Iterator[Cost]:
    """The forward pass and, unless the shape is for decoding, the backward one."""
    trains = shape.q_len > 1
    sizes = shape.q_shape, shape.kv_shape, shape.kv_shape
    inputs = [torch.empty(size).uniform_(-1, 1).requires_grad_(trains) for size in sizes]
    options: dict[str, Any] = {"causal": shape.causal}
    if shape.variant is not None:
        options["mask"], options["score_mod"] = shape.functions(Dialect(torch.from_numpy, torch))
    kept: list[torch.Tensor] = []

    def forward() -> list[torch.Tensor]:
        kept[:] = [rapt.attention(*inputs, layout="bhsd", **options)]
        return kept

    yield cost_of(forward, seconds)
    if trains:
        backward = partial(torch.autograd.grad, kept[0], inputs, inputs[0], retain_graph=True)
        yield cost_of(backward, seconds)


def mask_cost(mask: rapt.masks.Mask, tokens: int, seconds: float) -> Cost:
    return cost_of(lambda: [rapt.block_mask(mask, tokens, tokens)], seconds)


def show(name: str, work: float, small: Cost, large: Cost) -> None:
    times = f"{small.seconds:.3g} to {large.seconds:.3g} | {large.seconds / small.seconds:.1f}x"
    memory = f"{small.megabytes:.1f} to {large.megabytes:.1f}"
    print(f"| {name} | {work:.0f}x | {times} | {memory} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--factor", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=1, help="to repeat a short call for")
    arguments = parser.parse_args()
    factor, seconds = arguments.factor, arguments.seconds
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"there is no shape {unknown.pop()}")

    list(passes_of(Shape("warm-up", 1, 4, 4, 256, 256, 64, causal=False), 0))
    print(f"fp32 on {rapt.backends()[0]}, {rapt.get_num_threads()} threads\n")
    print("| Call | Work | Seconds | Time | Extra MB |\n|---|---|---|---|---|")
    for small in (SHAPES[name] for name in arguments.shapes):
        queries = small.q_len * factor if small.q_len > 1 else 1
        large = replace(small, q_len=queries, kv_len=small.kv_len * factor)
        costs = [list(passes_of(shape, seconds)) for shape in (small, large)]
        for which, *both in zip(("forward", "backward"), *costs, strict=False):
            show(f"`{small.name}`, {which}", large.flops / small.flops, *both)
    for name, mask in {"causal": rapt.masks.causal(), "window": rapt.masks.window(256, 0)}.items():
        both = [mask_cost(mask, MASK_TOKENS * times, seconds) for times in (1, factor)]
        show(f"Building a {name} mask", factor, *both)


if __name__ == "__main__":
    main()
