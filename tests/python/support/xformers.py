"""One bias of each of xFormers' classes, beside its documented meaning."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

QUERIES, KEYS = [3, 0, 5, 1, 4], [6, 2, 5, 8, 0]
PADDING, PAGE = 8, 4
STARTS, STORED = [9, 0, 7, 12, 3], 20  # Out of order, and overlapping.
FIRST_SLOTS = [2, 5, 3, 0, 8]
TABLE = [[7, 2], [0, 9], [4, 1], [3, 8], [5, 6]]
DENSE = 5, 9

# Whether query i of m sees key j of n.
BANDS = {
    "all": lambda i, j, m, n: True,
    "top left": lambda i, j, m, n: j <= i,
    "bottom right": lambda i, j, m, n: n - j >= m - i,
    "3 from top left": lambda i, j, m, n: i - 3 < j <= i,
    "3 from bottom right": lambda i, j, m, n: m - i <= n - j < m - i + 3,
    "2 and 1": lambda i, j, m, n: m - i - 1 <= n - j <= m - i + 2,
}


def _runs(starts, lengths):
    return [range(start, start + n) for start, n in zip(starts, lengths, strict=False)]


def _end_to_end(lengths):
    return _runs(itertools.accumulate([0, *lengths]), lengths)


def _in_pages(runs):
    pairs = zip(TABLE, runs, strict=True)
    return [[pages[n // PAGE] * PAGE + n % PAGE for n in run] for pages, run in pairs]


# How many keys are stored, and each sequence's own.
STORAGES = {
    "dense": (DENSE[1], [range(DENSE[1])]),
    "packed": (sum(KEYS), _end_to_end(KEYS)),
    "padded": (5 * PADDING, _runs(range(0, 5 * PADDING, PADDING), KEYS)),
    "gappy": (STORED, _runs(STARTS, KEYS)),
    "paged": (10 * PAGE, _in_pages(_runs([0] * 5, KEYS))),
    "paged gappy": (10 * PAGE, _in_pages(_runs(FIRST_SLOTS, KEYS))),
}


class Case(NamedTuple):
    storage: str
    band: str
    make: Callable  # It is given the module of biases.

    def visible(self):
        """(queries, stored keys)."""
        stored, keys = STORAGES[self.storage]
        rows = _end_to_end(DENSE[:1] if self.storage == "dense" else QUERIES)
        seen = torch.zeros(rows[-1].stop, stored, dtype=torch.bool)
        for own_rows, own_keys in zip(rows, keys, strict=True):
            for (i, row), (j, key) in itertools.product(enumerate(own_rows), enumerate(own_keys)):
                seen[row, key] = BANDS[self.band](i, j, len(own_rows), len(own_keys))
        return seen

    def inputs(self, heads=(2,), dtype=torch.float64):
        queries, keys = self.visible().shape
        batch = 2 if self.storage == "dense" else 1
        shapes = (queries, *heads, 8), (keys, *heads, 8), (keys, *heads, 4)
        return [torch.randn(batch, *shape, dtype=dtype) for shape in shapes]


def _blocks(b):
    return b.BlockDiagonalMask.from_seqlens(QUERIES, KEYS)


def _table():
    return torch.tensor(TABLE, dtype=torch.int32)


_PADDED = QUERIES, PADDING, KEYS
_GAPPY = QUERIES, [*STARTS, STORED], KEYS
_SPREAD = QUERIES, [*(16 * b + slot for b, slot in enumerate(FIRST_SLOTS)), 80], KEYS

CASES = {
    "LowerTriangularMask": Case("dense", "top left", lambda b: b.LowerTriangularMask()),
    "LowerTriangularFromBottomRightMask": Case(
        "dense", "bottom right", lambda b: b.LowerTriangularFromBottomRightMask()
    ),
    "LowerTriangularFromBottomRightLocalAttentionMask": Case(
        "dense",
        "3 from bottom right",
        lambda b: b.LowerTriangularFromBottomRightMask().make_local_attention(3),
    ),
    "LocalAttentionFromBottomRightMask": Case(
        "dense", "2 and 1", lambda b: b.LocalAttentionFromBottomRightMask(2, window_right=1)
    ),
    "BlockDiagonalMask": Case("packed", "all", _blocks),
    "BlockDiagonalCausalMask": Case("packed", "top left", lambda b: _blocks(b).make_causal()),
    "BlockDiagonalCausalFromBottomRightMask": Case(
        "packed", "bottom right", lambda b: _blocks(b).make_causal_from_bottomright()
    ),
    "BlockDiagonalCausalLocalAttentionMask": Case(
        "packed", "3 from top left", lambda b: _blocks(b).make_local_attention(3)
    ),
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": Case(
        "packed",
        "3 from bottom right",
        lambda b: _blocks(b).make_local_attention_from_bottomright(3),
    ),
    "BlockDiagonalPaddedKeysMask": Case(
        "padded", "all", lambda b: b.BlockDiagonalPaddedKeysMask.from_seqlens(*_PADDED)
    ),
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": Case(
        "padded",
        "bottom right",
        lambda b: b.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*_PADDED),
    ),
    "BlockDiagonalLocalAttentionPaddedKeysMask": Case(
        "padded",
        "2 and 1",
        lambda b: b.BlockDiagonalPaddedKeysMask.from_seqlens(*_PADDED).make_local_attention(2, 1),
    ),
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": Case(
        "padded",
        "3 from bottom right",
        lambda b: b.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(*_PADDED, 3),
    ),
    "BlockDiagonalGappyKeysMask": Case(
        "gappy", "all", lambda b: b.BlockDiagonalGappyKeysMask.from_seqlens(*_GAPPY)
    ),
    "BlockDiagonalCausalWithOffsetGappyKeysMask": Case(
        "gappy",
        "bottom right",
        lambda b: b.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens(*_GAPPY),
    ),
    "BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask": Case(
        "gappy",
        "2 and 1",
        lambda b: (
            b.BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask.from_seqlens_local_gappy(
                *_GAPPY, 2, 1, "cpu"
            )
        ),
    ),
    "PagedBlockDiagonalPaddedKeysMask": Case(
        "paged",
        "all",
        lambda b: b.PagedBlockDiagonalPaddedKeysMask.from_seqlens(QUERIES, KEYS, _table(), PAGE),
    ),
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask": Case(
        "paged",
        "bottom right",
        lambda b: b.BlockDiagonalPaddedKeysMask.from_seqlens(*_PADDED).make_paged(
            _table(), PAGE, b.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        ),
    ),
    "PagedBlockDiagonalCausalLocalPaddedKeysMask": Case(
        "paged",
        "3 from bottom right",
        lambda b: b.PagedBlockDiagonalCausalLocalPaddedKeysMask.from_seqlens_local(
            QUERIES, KEYS, _table(), PAGE, 3
        ),
    ),
    "PagedBlockDiagonalGappyKeysMask": Case(
        "paged gappy",
        "all",
        lambda b: b.PagedBlockDiagonalGappyKeysMask.from_seqlens(
            QUERIES, FIRST_SLOTS, KEYS, _table(), PAGE
        ),
    ),
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask": Case(
        "paged gappy",
        "bottom right",
        lambda b: b.BlockDiagonalGappyKeysMask.from_seqlens(*_SPREAD).make_paged(
            _table(), PAGE, 16, b.PagedBlockDiagonalCausalWithOffsetGappyKeysMask
        ),
    ),
}
# One of each way of storing keys.
STORAGE_CASES = {case.storage: case for case in CASES.values()}


def definition(q, k, v, visible=None, bias=0.0, scale=None):
    """The result and the lse of (B, L, ..., D) inputs."""
    q, k, v = (x.movedim(1, -2) for x in (q, k, v))
    terms = (q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias).exp()
    terms = terms if visible is None else terms * visible
    total = terms.sum(-1, keepdim=True)
    return (terms / total.where(total > 0, 1) @ v).movedim(-2, 1), total.squeeze(-1).log()


def both_passes(function, *inputs):
    """The result, and the gradients of the inputs for one fixed gradient of it."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    upstream = torch.arange(out.numel(), dtype=out.dtype).view(out.shape).cos()
    return out, *torch.autograd.grad(out, leaves, upstream)
