"""Prints the error of Rapt and of PyTorch's SDPA in each type, against the formula in float64.

Inputs are unit-normal and rounded to the type first, so the figures are the kernels' error and the
last rounding alone. Each is the root mean square of the error, over that of the exact result.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import rapt

HEADS, HEAD_SIZE = 4, 64
TYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16
# The queries, the keys, and what the queries are multiplied by.
CASES = {"Causal": (1024, 1024, 1), "Peaked": (1024, 1024, 8), "Decoding": (1, 32768, 1)}


def formula(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = q @ k.mT / HEAD_SIZE**0.5
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1) > 0, -torch.inf)
    return torch.matmul(scores.softmax(-1), v)


def results(attend: Callable[..., Tensor], arrays: list[Tensor]) -> list[Tensor]:
    """The output and the gradients of q, k and v. The last array is the output's gradient."""
    inputs = [x.detach().requires_grad_() for x in arrays[:3]]
    out = attend(*inputs)
    return [x.detach().double() for x in (out, *torch.autograd.grad(out, inputs, arrays[3]))]


def row(case: str, dtype: torch.dtype) -> str:
    queries, keys, spread = CASES[case]
    torch.manual_seed(0)
    lengths = queries, keys, keys, queries
    drawn = [torch.randn(1, HEADS, length, HEAD_SIZE, dtype=torch.float64) for length in lengths]
    arrays = [x.to(dtype) for x in (spread * drawn[0], *drawn[1:])]
    causal = queries > 1
    exact = results(partial(formula, causal=causal), [x.double() for x in arrays])
    ours = results(partial(rapt.attention, layout="bhsd", causal=causal), arrays)
    theirs = results(partial(scaled_dot_product_attention, is_causal=causal), arrays)
    cells = [
        " / ".join(f"{(x - right).norm() / right.norm():.1e}" for x in both)
        for right, *both in zip(exact, ours, theirs, strict=True)
    ]
    return f"| {str(dtype).removeprefix('torch.')} | {case} | {' | '.join(cells)} |"


def main() -> None:
    print(f"Rapt on {rapt.backends()[0]} / SDPA of PyTorch {torch.__version__}\n")
    print("| Type | Case | Output | dQ | dK | dV |\n|---|---|---|---|---|---|")
    for dtype in TYPES:
        for case in CASES:
            print(row(case, dtype), flush=True)


if __name__ == "__main__":
    main()
