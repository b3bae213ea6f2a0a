"""Measuring the building of a shape's block mask: its time beside the peers', and its memory."""

import sys
from collections.abc import Callable
from dataclasses import asdict

import numpy as np

from rapt._cli.bench.contender import MASK_BLOCK, MaskBuilder
from rapt._cli.bench.dtypes import Array
from rapt._cli.bench.inputs import visible_keys
from rapt._cli.bench.lineup import Lineup
from rapt._cli.bench.measure import race
from rapt._cli.bench.memory import measure_apart
from rapt._cli.bench.results import MaskResult
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.timing import Timer


class ExpectedBlocks:
    """Which blocks hold a visible pair, in the first, the middle and the last row of blocks."""

    def __init__(self, shape: Shape) -> None:
        last = (shape.q_len - 1) // MASK_BLOCK
        self._rows = {row: _visible_blocks(shape, row) for row in (0, last // 2, last)}

    def fault_in(self, visible_blocks: Callable[[], Array]) -> str | None:
        blocks = visible_blocks()
        for row, expected in self._rows.items():
            if not np.array_equal(blocks[row], expected):
                return f"its blocks are wrong in row {row}"
        return None


def _visible_blocks(shape: Shape, row: int) -> Array:
    queries = np.arange(shape.q_len)[row * MASK_BLOCK :][:MASK_BLOCK]
    seen = np.zeros(shape.kv_len, bool)
    for few in np.array_split(queries, 16):  # A row of blocks may hold a hundred million pairs.
        seen |= visible_keys(shape, few).any(axis=0)
    return np.logical_or.reduceat(seen, np.arange(0, shape.kv_len, MASK_BLOCK))


def measure_mask(
    shape: Shape,
    lineup: Lineup,
    timer: Timer,
    seconds: float,
    progress: Callable[[str], None],
) -> MaskResult:
    progress("checking and timing")
    builders = (each for each in lineup.contenders if isinstance(each, MaskBuilder))
    spellings = {builder.name: builder.mask_spellings(shape) for builder in builders}
    entries = race(spellings, ExpectedBlocks(shape), timer, seconds)
    peak_bytes = None
    if sys.platform == "linux":
        progress("measuring the memory in a new process")
        peak_bytes = measure_apart("masks_child", shape, {"sizes": asdict(shape)})
    return MaskResult.of(shape, entries, peak_bytes)
