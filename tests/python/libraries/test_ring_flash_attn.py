"""ring-flash-attn, unchanged, under `rapt run` on two processes, against attention in float64."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from support.flash_attn import each_sequence
from support.processes import DEADLINE_SECONDS
from support.ranks import LOOPBACK

LENGTHS = [8, 36, 20]


def plain(inputs, dout, lengths, causal, dtype):
    qkv = [x.to(dtype).requires_grad_() for x in inputs]
    out = torch.cat(each_sequence(*(x.split(lengths) for x in qkv), causal=causal)[0])
    return [x.double() for x in (out, *torch.autograd.grad(out, qkv, dout.to(dtype)))]


def test_every_schedule_gives_plain_attention_and_its_gradients(tmp_path):
    torch.manual_seed(0)
    # The library's sums would share memory with its buffers in float32.
    *inputs, dout = (torch.randn(sum(LENGTHS), heads, 16).bfloat16() for heads in (4, 2, 2, 4))
    torch.save([LENGTHS, *inputs, dout], tmp_path / "inputs")
    program = Path(__file__).with_name("ring_flash_attn_program.py")
    finished = subprocess.run(
        [sys.executable, "-m", "rapt", "run", program, tmp_path],
        env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert finished.returncode == 0, finished.stderr
    assert "flash_attn: " in finished.stderr

    ranks = [torch.load(tmp_path / f"rank {rank}") for rank in range(2)]
    assert len(ranks[0]) == 7
    for name in ranks[0]:
        call = inputs, dout, LENGTHS if "varlen" in name else [sum(LENGTHS)], "not" not in name
        tokens, shares = zip(*(rank[name] for rank in ranks), strict=True)
        truths, rounded = plain(*call, torch.float64), plain(*call, torch.bfloat16)
        for parts, truth, rough in zip(zip(*shares, strict=True), truths, rounded, strict=True):
            # flash-attn's own bound is twice the error of the formula in the same type.
            error = (torch.cat(parts) - truth[torch.cat(tokens)]).abs().max()
            assert error <= 2 * (rough - truth).abs().max(), name
