"""Times ring attention against one process, a thread to each, and measures each rank's memory.

    torchrun --standalone --nproc-per-node 2 bench/ring.py

The two take turns, so that their ratio comes from one run. A rank's processor time tells its share
of the work even where there are fewer cores than ranks. It needs Linux and glibc.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

import rapt
import rapt.distributed
from rapt._cli.bench.children import peak_bytes, restart_peak

HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 64


def train(attend: Callable[..., torch.Tensor], arrays: Sequence[torch.Tensor]) -> torch.Tensor:
    """Both passes, of which the second starts from the last array. Returns dK."""
    inputs = [x.detach().requires_grad_() for x in arrays[:3]]
    return torch.autograd.grad(attend(*inputs, causal=True), inputs, arrays[3])[1]


def cost_of(action: Callable[[], object]) -> list[float]:
    """The most that any rank takes, in seconds, processor seconds and megabytes."""
    ctypes.CDLL(None).malloc_trim(0)  # Memory that was freed but kept would hide the peak.
    dist.barrier()
    memory, processor, start = restart_peak(), time.process_time(), time.perf_counter()
    action()
    times = time.perf_counter() - start, time.process_time() - processor
    costs = torch.tensor([*times, (peak_bytes() - memory) / 1e6])
    dist.all_reduce(costs, dist.ReduceOp.MAX)
    return costs.tolist()


def compare(length: int, rounds: int) -> str:
    torch.manual_seed(0)
    whole = [torch.randn(1, length, heads, HEAD_SIZE) for heads in (HEADS, *[KV_HEADS] * 2, HEADS)]
    ring = partial(train, rapt.distributed.attention, [rapt.distributed.shard(x) for x in whole])
    alone = partial(train, rapt.attention, whole)
    torch.testing.assert_close(rapt.distributed.gather(ring()), alone(), atol=1e-4, rtol=1e-4)

    contenders = alone if dist.get_rank() == 0 else (lambda: None), ring
    samples = [[cost_of(contender) for contender in contenders] for _ in range(rounds)]
    (seconds, work, megabytes), (ring_seconds, ring_work, ring_megabytes) = (
        [statistics.median(each) for each in zip(*costs, strict=True)]
        for costs in zip(*samples, strict=True)
    )
    return (
        f"{length:7} {seconds:9.3f} {ring_seconds:8.3f} {seconds / ring_seconds:8.2f}x "
        f"{ring_work / work:11.0%} {megabytes:9.0f} {ring_megabytes:8.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lengths", nargs="*", type=int, default=[1024, 4096, 16384])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    lines = [compare(length, arguments.rounds) for length in arguments.lengths]
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, causal, fp32, both passes, {rapt.backends()[0]}")
        print(
            " Tokens  Alone, s  Ring, s  Speed-up  Rank's work  Alone, MB  Rank, MB",
            *lines,
            sep="\n",
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
