"""Runs each of ring-flash-attn's schedules on two ranks, and saves what they give in a folder."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import modeling_flash_attention_utils, utils

# ring-flash-attn needs two names that PyTorch 2.16 and Transformers 5.27 no longer have there.
vars(torch.jit).setdefault("script", lambda function: function)
vars(modeling_flash_attention_utils).setdefault(
    "is_flash_attn_greater_or_equal_2_10", utils.is_flash_attn_greater_or_equal_2_10
)

import ring_flash_attn as ring  # noqa: E402

RANKS = 2


def schedules(rank, lengths):
    """For each: the tokens that this rank holds, and its function of them."""
    tokens, offsets = torch.arange(sum(lengths)), torch.tensor([0, *lengths]).cumsum(0).int()
    own_offsets = offsets // RANKS, max(lengths) // RANKS

    def half(x):
        return x.chunk(RANKS)[rank]

    def zigzag(x):
        quarters = x.chunk(2 * RANKS)
        return torch.cat((quarters[rank], quarters[-1 - rank]))

    def of_each(share):
        return torch.cat([share(x) for x in tokens.split(lengths)])

    def dense(function, causal=True):
        return lambda *qkv: function(*(x[None] for x in qkv), causal=causal)[0]

    def varlen(function):
        return lambda *qkv: function(*qkv, *own_offsets, causal=True)

    def llama3(*qkv):
        *sizes, keys = ring.llama3_flash_attn_prepare_cu_seqlens(offsets, True, rank, RANKS)
        return ring.llama3_flash_attn_varlen_func(*qkv, *sizes, 1, keys, causal=True)

    return {
        "ring, not causal": (half(tokens), dense(ring.ring_flash_attn_func, False)),
        "ring": (half(tokens), dense(ring.ring_flash_attn_func)),
        "zigzag": (zigzag(tokens), dense(ring.zigzag_ring_flash_attn_func)),
        "stripe": (tokens[rank::RANKS], dense(ring.stripe_flash_attn_func)),
        "varlen ring": (of_each(half), varlen(ring.ring_flash_attn_varlen_func)),
        "varlen zigzag": (of_each(zigzag), varlen(ring.zigzag_ring_flash_attn_varlen_func)),
        "varlen llama3": (half(tokens), llama3),
    }


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=RANKS)
    lengths, *inputs, dout = torch.load(folder / "inputs")
    results = {}
    for name, (own, attend) in schedules(rank, lengths).items():
        qkv = [x[own].requires_grad_() for x in inputs]
        out = attend(*qkv)
        results[name] = own, [out.detach(), *torch.autograd.grad(out, qkv, dout[own])]
    torch.save(results, folder / f"rank {rank}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), RANKS, start_method="fork")
