"""Finding out which pairs a call's dropout keeps. The definition leaves the hash to the library."""

import torch

import rapt
from support import oracle
from support.calls import is_packed, token_axis

# The keys that share a channel of the probe's V, each as one binary digit.
DIGITS = 8


def kept_pairs(grid, *, dropout, seed, q_start=None, backend=None):
    """Which pairs of a (..., H, Lq, Lk) grid survive, read from an output with equal weights."""
    *batch, heads, q_length, k_length = grid
    if 0 in grid:
        return torch.zeros(grid, dtype=torch.bool)
    channel, digit = torch.arange(k_length) // DIGITS, torch.arange(k_length) % DIGITS
    v = torch.nn.functional.one_hot(channel).float() * 2 ** digit[:, None]
    out = rapt.attention(
        torch.zeros(*batch, heads, q_length, 1),
        torch.zeros(*batch, 1, k_length, 1),
        v.expand(*batch, 1, -1, -1),
        layout="bhsd",
        q_start=q_start,
        dropout=dropout,
        seed=seed,
        backend=backend,
    )
    numbers = (out * k_length * (1 - dropout)).round().long()
    return (numbers[..., channel] >> digit & 1).bool()


def for_oracle(call):
    """`call` with the pairs that its seed keeps, in place of the seed.

    The probe shares only (seed, b, h, p, j) with the call: it is dense, in fp32, on the default
    back end and hides nothing. So a mask that depends on anything else fails the comparison.
    """
    plain = {name: value for name, value in call.items() if name != "seed"}
    if not call.get("dropout"):
        return plain
    q, k = (call[name].transpose(token_axis(call), -2) for name in "qk")
    grid, q_start = (*q.shape[:-1], k.shape[-2]), call.get("q_start")
    if is_packed(call):
        q_lengths, k_lengths = (
            torch.tensor([span.stop - span.start for span in oracle.spans(call[offsets])])
            for offsets in ("cu_seqlens_q", "cu_seqlens_k")
        )
        grid = (len(q_lengths), len(q), int(q_lengths.max()), int(k_lengths.max()))
        q_start = k_lengths - q_lengths if q_start is None else q_start
    kept = kept_pairs(grid, dropout=call["dropout"], seed=call["seed"], q_start=q_start)
    return plain | {"kept": kept}
