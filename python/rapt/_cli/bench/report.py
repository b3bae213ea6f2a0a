"""What was measured, and the figures that follow from it. The JSON output is these classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from rapt._cli.bench.contender import PLAIN, RAPT
from rapt._cli.bench.dtypes import FP32, DType
from rapt._cli.bench.first_call import FirstCallResult
from rapt._cli.bench.memory import MemoryResult
from rapt._cli.bench.selection import Selection
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.timing import Samples
from rapt._cli.bench.work import Work


@dataclass(frozen=True)
class Entry:
    """One contender on one shape and type."""

    spellings: Selection
    seconds: Samples | None  # None if it has no correct spelling.


@dataclass(frozen=True)
class Limit:
    """The least time that the machine allows, and which of its two rates sets that."""

    seconds: float
    set_by: str
    peak_flops_per_second: Samples  # For this type.

    @classmethod
    def of(cls, shape: Shape, work: Work, dtype: DType, peak: Samples, bandwidth: float) -> "Limit":
        computing = work.flops(shape) / peak.median
        reading = work.traffic_bytes(shape, dtype) / bandwidth
        return cls(max(computing, reading), "peak" if computing >= reading else "bandwidth", peak)


@dataclass(frozen=True)
class Row:
    """One shape in one type. A figure is None where a time that it needs is missing."""

    dtype: str
    backend: str
    flops: int
    bytes: int
    limit: Limit
    contenders: dict[str, Entry]
    share_of_limit: float | None
    fastest_peer: str | None
    speedup: float | None  # The fastest peer's time over Rapt's.
    speedups: dict[str, float]  # Each peer's.
    time_over_fp32: float | None  # Rapt's time over its own in fp32.
    time_over_plain: float | None  # Rapt's time over that of its own plain call.

    @classmethod
    def of(
        cls,
        shape: Shape,
        work: Work,
        dtype: DType,
        backend: str,
        limit: Limit,
        entries: dict[DType, dict[str, Entry]],
    ) -> "Row":
        peers = _median_seconds(entries[dtype])
        own, plain = peers.pop(RAPT, None), peers.pop(PLAIN, None)
        own_fp32 = None if dtype is FP32 else _median_seconds(entries.get(FP32, {})).get(RAPT)
        return cls(
            dtype=dtype.name,
            backend=backend,
            flops=work.flops(shape),
            bytes=work.traffic_bytes(shape, dtype),
            limit=limit,
            contenders=entries[dtype],
            share_of_limit=_ratio(limit.seconds, own),
            fastest_peer=min(peers, key=peers.__getitem__, default=None),
            speedup=_ratio(min(peers.values(), default=None), own),
            speedups={name: seconds / own for name, seconds in peers.items() if own},
            time_over_fp32=_ratio(own, own_fp32),
            time_over_plain=_ratio(own, plain),
        )


@dataclass(frozen=True)
class ShapeResult:
    shape: Shape
    work: str
    peak_flops_per_second: Samples
    bandwidth_bytes_per_second: Samples
    rows: list[Row]


@dataclass(frozen=True)
class MaskResult:
    """The building of one shape's block mask."""

    shape: Shape
    contenders: dict[str, Entry]
    speedup: float | None  # The fastest peer's time over Rapt's.
    peak_bytes: int | None  # Rapt's, the mask included. None where the system does not tell.

    @classmethod
    def of(cls, shape: Shape, entries: dict[str, Entry], peak_bytes: int | None) -> "MaskResult":
        return cls(shape, entries, _speedup(entries), peak_bytes)


@dataclass(frozen=True)
class ModelResult:
    """One phase of a whole model whose attention has the shape."""

    shape: Shape
    dtype: str
    phase: str
    contenders: dict[str, Entry]
    speedup: float | None

    @classmethod
    def of(cls, shape: Shape, dtype: DType, phase: str, entries: dict[str, Entry]) -> "ModelResult":
        return cls(shape, dtype.name, phase, entries, _speedup(entries))


@dataclass(frozen=True)
class SweepEntry(Entry):
    share_of_peak: float | None
    peak_bytes: int | None  # Beyond the inputs and the output. None if it was not measured.


@dataclass(frozen=True)
class SweepPoint:
    """One length of a sweep, in one type."""

    shape: Shape
    dtype: str
    backend: str
    flops: int
    peak_flops_per_second: Samples
    contenders: dict[str, SweepEntry]
    speedup: float | None

    @classmethod
    def of(cls, result: ShapeResult, row: Row, peak_bytes: dict[str, int]) -> "SweepPoint":
        peak, medians = row.limit.peak_flops_per_second, _median_seconds(row.contenders)
        entries = {
            name: SweepEntry(
                entry.spellings,
                entry.seconds,
                share_of_peak=_ratio(row.flops / peak.median, medians.get(name)),
                peak_bytes=peak_bytes.get(name),
            )
            for name, entry in row.contenders.items()
        }
        return cls(result.shape, row.dtype, row.backend, row.flops, peak, entries, row.speedup)


@dataclass(frozen=True)
class Summary:
    """Geometric means over the shapes of one kind of work, in one type."""

    work: str
    dtype: str
    shapes: int
    share_of_limit: float | None
    speedup: float | None
    lowest_speedup: float | None
    time_over_fp32: float | None
    time_over_plain: float | None


@dataclass(frozen=True)
class Report:
    processor: str
    gpu: str | None  # Where the calls ran, unless that is the processor.
    threads: int
    arrays: str  # The library whose arrays Rapt was given.
    versions: dict[str, str]
    results: list[ShapeResult]
    summary: list[Summary]
    memory: list[MemoryResult]
    masks: list[MaskResult]
    models: list[ModelResult]
    first_calls: list[FirstCallResult]
    sweep: list[SweepPoint]
    notes: list[str]


def summarise(results: Sequence[ShapeResult]) -> list[Summary]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for result in results:
        for row in result.rows:
            groups.setdefault((result.work, row.dtype), []).append(row)
    return [
        Summary(
            work=work,
            dtype=dtype,
            shapes=len(rows),
            share_of_limit=_mean(row.share_of_limit for row in rows),
            speedup=_mean(row.speedup for row in rows),
            lowest_speedup=min((row.speedup for row in rows if row.speedup), default=None),
            time_over_fp32=_mean(row.time_over_fp32 for row in rows),
            time_over_plain=_mean(row.time_over_plain for row in rows),
        )
        for (work, dtype), rows in groups.items()
    ]


def _median_seconds(entries: dict[str, Entry]) -> dict[str, float]:
    return {name: entry.seconds.median for name, entry in entries.items() if entry.seconds}


def _speedup(entries: dict[str, Entry]) -> float | None:
    peers = _median_seconds(entries)
    own = peers.pop(RAPT, None)
    return _ratio(min(peers.values(), default=None), own)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return geometric_mean(present) if present else None
