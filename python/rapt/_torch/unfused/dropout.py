"""The hash of src/portable/dropout.hpp, in the signed integers that every device has."""

import torch
from torch import Tensor


def _shifted(x: Tensor, count: int) -> Tensor:
    """Shifted right as an unsigned integer is."""
    return (x >> count) & ((1 << (8 * x.itemsize - count)) - 1)


def _absorb(state: Tensor | int, steps: Tensor) -> Tensor:
    x = (steps + 1) * (0x9E3779B97F4A7C15 - 2**64) + state
    x = (x ^ _shifted(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shifted(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shifted(x, 31)


def keeps(chance: float, seed: int, b: Tensor, h: Tensor, p: Tensor, j: Tensor) -> Tensor:
    row = _absorb(_absorb(_absorb(_absorb(seed, torch.zeros_like(b)), b), h), p)
    x = (row.int() ^ _absorb(~seed, j).int()) * (0x85EBCA6B - 2**32)
    draw = (x ^ _shifted(x, 15) ^ (row >> 32).int()) * (0xC2B2AE35 - 2**32)
    threshold = min(int(chance * 2**32 + 0.5), 2**32 - 1)
    # With the top bit flipped, signed integers have the order of unsigned ones.
    return (draw ^ -(2**31)) >= threshold - 2**31
