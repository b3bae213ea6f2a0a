"""What was measured, and the figures that follow from it. The JSON output is these classes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean, quantiles

from rapt._cli.bench.contenders import PLAIN, RAPT
from rapt._cli.bench.problems import FIRST_CALL, MASK, MEMORY, DType, Shape, Work


@dataclass
class Samples:
    median: float
    spread: float  # The interquartile range over the median.
    values: list[float]

    @classmethod
    def of(cls, values: list[float]) -> "Samples":
        low, median, high = quantiles(values, n=4, method="inclusive")
        return cls(median, (high - low) / median, values)


@dataclass
class Selection:
    winner: str | None  # None if every spelling was rejected.
    best_seconds: dict[str, float]  # The least time of each correct spelling.
    rejected: dict[str, str]  # Why each other spelling is out.
    first_seconds: dict[str, float]  # A library compiles in a spelling's first call.


@dataclass
class Entry:
    """One contender on one shape and type."""

    spellings: Selection
    seconds: Samples | None  # None if it has no correct spelling.


@dataclass
class Limit:
    """The least time that the machine allows, and which of its two rates sets that."""

    seconds: float
    set_by: str
    peak_flops_per_second: Samples  # The peak of this type.

    @classmethod
    def of(cls, shape: Shape, work: Work, dtype: DType, peak: Samples, bandwidth: float) -> "Limit":
        computing = work.flops(shape) / peak.median
        reading = work.traffic_bytes(shape, dtype) / bandwidth
        return cls(max(computing, reading), "peak" if computing >= reading else "bandwidth", peak)


@dataclass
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
    speedups: dict[str, float]  # Each peer's time over Rapt's.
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
        peers = _medians(entries[dtype])
        own, plain = peers.pop(RAPT, None), peers.pop(PLAIN, None)
        own_fp32 = None if dtype is DType.fp32 else _medians(entries.get(DType.fp32, {})).get(RAPT)
        return cls(
            dtype=dtype.name,
            backend=backend,
            flops=work.flops(shape),
            bytes=work.traffic_bytes(shape, dtype),
            limit=limit,
            contenders=entries[dtype],
            share_of_limit=_ratio(limit.seconds, own),
            fastest_peer=min(peers, key=peers.__getitem__, default=None),
            speedup=speedup(entries[dtype]),
            speedups=speedups(entries[dtype]),
            time_over_fp32=_ratio(own, own_fp32),
            time_over_plain=_ratio(own, plain),
        )

    def winner(self, name: str) -> str | None:
        return self.contenders[name].spellings.winner if name in self.contenders else None


@dataclass
class ShapeResult:
    shape: Shape
    work: str
    peak_flops_per_second: Samples
    bandwidth_bytes_per_second: Samples
    rows: list[Row]


@dataclass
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


@dataclass
class MemoryResult:
    """Peak resident memory beyond the inputs, the output and the derivatives."""

    shape: Shape
    dtype: str
    backend: str
    forward_bytes: int
    backward_bytes: int  # This includes what the forward pass saved.
    jvp_bytes: int
    penalty_bytes: int
    fault: str | None  # What is wrong with the derivatives, if anything.


@dataclass
class MaskResult:
    shape: Shape
    contenders: dict[str, Entry]
    speedup: float | None
    peak_bytes: int | None  # Rapt's peak, the mask included. None where the system does not tell.


@dataclass
class ModelResult:
    shape: Shape
    work: str
    dtype: str
    phase: str
    contenders: dict[str, Entry]
    speedup: float | None
    speedups: dict[str, float]


@dataclass
class FirstCalls:
    """Seconds on the host's clock, each until the output is complete."""

    opening: float  # The process's first call, of another variant, loads and checks the back end.
    new_variant: float  # The shape's first call.
    repeated: float  # The shape's second call.


@dataclass
class FirstCallResult:
    shape: Shape
    dtype: str
    backend: str
    cold: FirstCalls
    from_disk: FirstCalls
    fault: str | None  # What is wrong with either process's output, if anything.


@dataclass
class SweepEntry(Entry):
    share_of_peak: float | None
    peak_bytes: int | None  # The peak beyond the inputs and the output, if it was measured.


@dataclass
class SweepPoint:
    shape: Shape
    dtype: str
    backend: str
    flops: int
    peak_flops_per_second: Samples
    contenders: dict[str, SweepEntry]
    speedup: float | None

    @classmethod
    def of(cls, shape: Shape, row: Row, peak_bytes: dict[str, dict[Shape, int]]) -> "SweepPoint":
        peak, entries = row.limit.peak_flops_per_second, {}
        for name, entry in row.contenders.items():
            share = row.flops / peak.median / entry.seconds.median if entry.seconds else None
            size = peak_bytes.get(name, {}).get(shape)
            entries[name] = SweepEntry(entry.spellings, entry.seconds, share, size)
        return cls(shape, row.dtype, row.backend, row.flops, peak, entries, row.speedup)


@dataclass
class Report:
    processor: str
    gpu: str | None  # Where the calls ran, unless that is the processor.
    threads: int
    arrays: str  # The library whose arrays Rapt was given.
    versions: dict[str, str]
    results: list[ShapeResult] = field(default_factory=list)
    summary: list[Summary] = field(default_factory=list)
    memory: list[MemoryResult] = field(default_factory=list)
    masks: list[MaskResult] = field(default_factory=list)
    models: list[ModelResult] = field(default_factory=list)
    first_calls: list[FirstCallResult] = field(default_factory=list)
    sweep: list[SweepPoint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def failures(self) -> Iterator[tuple[str, str]]:
        """Each wrong result of Rapt's, and why a peer has no spelling left: a name and a note."""
        rows = [(result, row) for result in self.results for row in result.rows]
        cases: list[tuple[str, Mapping[str, Entry]]] = [
            *((f"{x.shape.name}, {x.work}, {row.dtype}", row.contenders) for x, row in rows),
            *((f"{x.shape.name}, {MASK.name}", x.contenders) for x in self.masks),
            *((f"{x.shape.name}, {x.phase}, {x.dtype}", x.contenders) for x in self.models),
            *((f"{x.shape.name}, {x.dtype}", x.contenders) for x in self.sweep),
        ]
        for case, entries in cases:
            for name, entry in entries.items():
                if name in (RAPT, PLAIN) or entry.spellings.winner is None:
                    for spelling, reason in entry.spellings.rejected.items():
                        yield name, f"{case}: {name} ({spelling}) is out: {reason}"
        for work, results in ((MEMORY, self.memory), (FIRST_CALL, self.first_calls)):
            for x in results:
                if x.fault:
                    yield RAPT, f"{x.shape.name}, {work.name}, {x.dtype}: rapt is wrong: {x.fault}"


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


def speedup(entries: dict[str, Entry]) -> float | None:
    """The fastest peer's time over Rapt's."""
    return min(speedups(entries).values(), default=None)


def speedups(entries: dict[str, Entry]) -> dict[str, float]:
    """Each peer's time over Rapt's."""
    medians = _medians(entries)
    own = medians.pop(RAPT, None)
    return {name: seconds / own for name, seconds in medians.items() if own and name != PLAIN}


def _medians(entries: dict[str, Entry]) -> dict[str, float]:
    return {name: entry.seconds.median for name, entry in entries.items() if entry.seconds}


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return geometric_mean(present) if present else None
