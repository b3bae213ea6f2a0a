"""Checks that an installed Rapt works with PyTorch, and on its threads, whichever came first."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

THREADS = 3
SHAPE = (4, 256, 4, 32)


def threads_started_by(work: Callable[[], object]) -> int:
    before = set(os.listdir("/proc/self/task"))
    work()
    return len(set(os.listdir("/proc/self/task")) - before)


def use_rapt() -> None:
    import rapt

    if not Path(rapt.__file__).is_relative_to(sys.prefix):
        sys.exit(f"rapt was imported from {rapt.__file__}, outside the environment")
    rapt.set_num_threads(THREADS)
    x = np.ones(SHAPE, np.float32)
    rapt.attention(x, x, x)


def check_gradients() -> None:
    import torch

    import rapt

    torch.manual_seed(0)
    q, k, v = inputs = [torch.randn(2, 2, 40, 16, requires_grad=True) for _ in range(3)]
    ours = rapt.attention(q, k, v, layout="bhsd", causal=True)
    theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    grad_out = torch.randn_like(ours)
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out, inputs, grad_out)) for out in (ours, theirs))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", choices=["rapt", "torch"], help="the one to import first")
    if parser.parse_args().first == "rapt":
        use_rapt()  # It starts a pool of its own, which it must then leave idle.

    import torch

    torch.set_num_threads(THREADS)
    # OpenMP starts its threads when first needed. If Rapt's call starts them, and so leaves PyTorch
    # none to start, they are the same threads. The caller is one of them.
    by_rapt = threads_started_by(use_rapt)
    by_torch = threads_started_by(lambda: torch.ones(1_000_000).exp())
    if (by_rapt, by_torch) != (THREADS - 1, 0):
        sys.exit(f"Rapt started {by_rapt} threads, and then PyTorch {by_torch}")
    check_gradients()


if __name__ == "__main__":
    main()
