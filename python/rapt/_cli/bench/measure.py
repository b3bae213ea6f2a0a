"""Measuring one shape: every type and contender, and the machine's rates, in the same rounds."""

from collections.abc import Callable
from functools import partial

from rapt import _machine
from rapt._cli.bench.contests import contests_of
from rapt._cli.bench.dtypes import DType
from rapt._cli.bench.inputs import make_inputs
from rapt._cli.bench.lineup import Lineup
from rapt._cli.bench.results import Entry, Limit, Row, ShapeResult
from rapt._cli.bench.selection import Selection, select
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.timing import Samples, Stopwatch, interleave
from rapt._cli.bench.work import Work

MIN_ROUNDS = 5
# Of a shape's time, how much more each contender and type gets to race its spellings.
SELECTION_SHARE = 0.1


def measure_shape(
    shape: Shape,
    work: Work,
    lineup: Lineup,
    stopwatch: Stopwatch,
    seconds: float,
    progress: Callable[[str], None],
) -> ShapeResult:
    backends: dict[DType, str] = {}
    selections: dict[tuple[DType, str], Selection] = {}
    turns: dict[object, Callable[[], float]] = {}
    for dtype in lineup.dtypes:
        inputs = make_inputs(shape, dtype)
        backends[dtype] = lineup.rapt.backend_for(inputs)
        for contest in contests_of(work, lineup):
            judge = contest.make_judge(inputs)
            for contender in (each for each in contest.contenders if each.takes(dtype)):
                progress(f"checking the spellings of {contender.name} in {dtype.name}")
                key = dtype, contender.name
                selections[key], call = select(
                    contender.spellings(inputs), judge, stopwatch, seconds * SELECTION_SHARE
                )
                if call is not None:
                    turns[key] = partial(stopwatch.turn, call.run)

    progress("timing")
    # The peak follows the clock, so it is taken in every round. The bandwidth is steadier, and
    # slower to measure.
    turns["peak"] = partial(stopwatch.probe, _machine.measure_peak)
    bandwidth_before = stopwatch.probe(_machine.measure_bandwidth)
    values = interleave(turns, seconds=seconds, min_rounds=MIN_ROUNDS)
    bandwidth = Samples.of([bandwidth_before, stopwatch.probe(_machine.measure_bandwidth)])
    peak = Samples.of(values["peak"])

    entries: dict[DType, dict[str, Entry]] = {dtype: {} for dtype in lineup.dtypes}
    for (dtype, name), selection in selections.items():
        times = values.get((dtype, name))
        entries[dtype][name] = Entry(selection, Samples.of(times) if times else None)
    rows = []
    for dtype, backend in backends.items():
        limit = Limit.of(shape, work, dtype, peak.median, bandwidth.median)
        rows.append(Row.of(shape, work, dtype, backend, limit, entries))
    return ShapeResult(shape, work.kind(shape), peak, bandwidth, rows)
