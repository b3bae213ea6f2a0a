"""Measuring the speed and the memory of one problem at growing lengths."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict

import rapt
from rapt._cli.bench.children import run_child
from rapt._cli.bench.contender import RAPT, MayStoreScores
from rapt._cli.bench.dtypes import FP32
from rapt._cli.bench.lineup import Lineup
from rapt._cli.bench.measure import measure_shape
from rapt._cli.bench.memory import ALLOCATOR_SETTINGS
from rapt._cli.bench.results import ShapeResult, SweepPoint
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.work import SWEEP

# A race costs several calls of each spelling, and each length four times the last. A contender
# whose call has taken this long keeps its spelling from there on.
_SETTLING_SECONDS = 0.05

_HAS_PROCFS = sys.platform == "linux"
# MKL's pool would keep the buffers of every shorter length, and PyTorch be charged for them all.
_CHILD_SETTINGS = ALLOCATOR_SETTINGS | {"MKL_DISABLE_FAST_MM": "1"}


def measure_sweep(
    shapes: Sequence[Shape], lineup: Lineup, seconds: float, progress: Callable[[str], None]
) -> tuple[list[SweepPoint], list[str]]:
    """The points, by type and then by length, and notes on memory that could not be measured."""
    results = _time_lengths(shapes, lineup, seconds, progress)
    notes = [] if _HAS_PROCFS else ["memory is left out: it is read from /proc, and so needs Linux"]
    points = []
    for index, dtype in enumerate(lineup.dtypes):
        rows = {result.shape: result.rows[index] for result in results}
        peaks: dict[Shape, dict[str, int]] = {shape: {} for shape in shapes}
        for name in rows[shapes[0]].contenders if _HAS_PROCFS else ():
            winners = {shape: row.contenders[name].spellings.winner for shape, row in rows.items()}
            spellings = {shape: winner for shape, winner in winners.items() if winner}
            progress(f"measuring the memory of {name} in {dtype.name}, in a new process")
            try:
                for shape, size in _peak_bytes(name, dtype.name, spellings, lineup).items():
                    peaks[shape][name] = size
            except rapt.Error as error:
                if name == RAPT:
                    raise
                notes.append(str(error))
        points += [SweepPoint.of(each, rows[each.shape], peaks[each.shape]) for each in results]
    return points, notes


def _time_lengths(
    shapes: Sequence[Shape], lineup: Lineup, seconds: float, progress: Callable[[str], None]
) -> list[ShapeResult]:
    results: list[ShapeResult] = []
    settled: dict[tuple[str, str], str] = {}
    for shape in shapes:
        if results and _HAS_PROCFS:
            _vouch_for_lean_spellings(shape, results[-1], lineup)
        labelled = _labelled(progress, f"{shape.q_len} tokens")
        results.append(measure_shape(shape, SWEEP, lineup, seconds, labelled, settled))
        for row in results[-1].rows:
            for name, entry in row.contenders.items():
                if entry.seconds and entry.seconds.median >= _SETTLING_SECONDS:
                    settled[row.dtype, name] = str(entry.spellings.winner)
    return results


def _vouch_for_lean_spellings(shape: Shape, shorter: ShapeResult, lineup: Lineup) -> None:
    """Keep in a peer whose memory at the last length would fit even if it grew with the scores."""
    for peer in lineup.peers:
        if not isinstance(peer, MayStoreScores) or peer.has_room(shape.scores * FP32.size_bytes):
            continue
        for row in shorter.rows:
            if (entry := row.contenders.get(peer.name)) and (winner := entry.spellings.winner):
                with suppress(rapt.Error):  # It then sits out, which has its own note.
                    peaks = _peak_bytes(peer.name, row.dtype, {shorter.shape: winner}, lineup)
                    if peer.has_room(peaks[shorter.shape] * shape.scores / shorter.shape.scores):
                        peer.vouch_for(shape, winner)


def _labelled(progress: Callable[[str], None], label: str) -> Callable[[str], None]:
    return lambda words: progress(f"{label}: {words}")


def _peak_bytes(
    name: str, dtype_name: str, spellings: dict[Shape, str], lineup: Lineup
) -> dict[Shape, int]:
    if not spellings:
        return {}
    request = {
        "name": name,
        "dtype_name": dtype_name,
        "calls": [(asdict(shape), spelling) for shape, spelling in spellings.items()],
        "arrays": lineup.rapt.arrays.name,
        "backend": lineup.rapt.backend,
    }
    subject = f"the memory of {name} in {dtype_name}"
    sizes = run_child("sweep_child", subject, request, _CHILD_SETTINGS)
    return dict(zip(spellings, sizes, strict=True))
