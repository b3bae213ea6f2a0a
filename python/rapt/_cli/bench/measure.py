"""Measuring one shape: every type and contender, and the machine's rates, in the same rounds."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import cycle

from rapt._cli.bench.check import Judge
from rapt._cli.bench.contender import Call, Spelling
from rapt._cli.bench.contests import contests_of
from rapt._cli.bench.dtypes import DType
from rapt._cli.bench.inputs import make_inputs
from rapt._cli.bench.lineup import Lineup
from rapt._cli.bench.results import Entry, Limit, Row, ShapeResult
from rapt._cli.bench.selection import Selection, select
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.timing import Samples, Timer, interleave
from rapt._cli.bench.work import Work

MIN_ROUNDS = 5
# Of a shape's time, how much more each contender and type gets to race its spellings.
SELECTION_SHARE = 0.1


def measure_shape(
    shape: Shape,
    work: Work,
    lineup: Lineup,
    seconds: float,
    progress: Callable[[str], None],
    settled: Mapping[tuple[str, str], str] | None = None,
) -> ShapeResult:
    """`settled` holds, by the names of a type and a contender, the only spelling to try."""
    device, timer = lineup.device, lineup.device.timer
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
                spellings = {each.name: each for each in contender.spellings(inputs)}
                if settled and (only := settled.get((dtype.name, contender.name))):
                    spellings = {only: spellings[only]}
                selections[key], call = select(
                    spellings.values(), judge, timer, seconds * SELECTION_SHARE
                )
                if call is not None:
                    winner = spellings[str(selections[key].winner)]
                    others = [winner.prepare() for _ in range(1, device.input_sets(shape, dtype))]
                    turns[key] = partial(timer.turn, _in_rotation([call, *others]))

    progress("timing")
    # The peak follows the clock, so it is taken in every round. The bandwidth is steadier, and
    # slower to measure.
    turns["peak"] = device.measure_peak
    own_peaks = {dtype: f for dtype, f in device.other_peaks().items() if dtype in lineup.dtypes}
    turns |= {(dtype, "peak"): measure for dtype, measure in own_peaks.items()}
    bandwidth_before = device.measure_bandwidth()
    values = interleave(turns, seconds=seconds, min_rounds=MIN_ROUNDS)
    bandwidth = Samples.of([bandwidth_before, device.measure_bandwidth()])
    peak = Samples.of(values["peak"])

    entries: dict[DType, dict[str, Entry]] = {dtype: {} for dtype in lineup.dtypes}
    for (dtype, name), selection in selections.items():
        times = values.get((dtype, name))
        entries[dtype][name] = Entry(selection, Samples.of(times) if times else None)
    rows = []
    for dtype, backend in backends.items():
        own_peak = Samples.of(values[dtype, "peak"]) if dtype in own_peaks else peak
        limit = Limit.of(shape, work, dtype, own_peak, bandwidth.median)
        rows.append(Row.of(shape, work, dtype, backend, limit, entries))
    return ShapeResult(shape, work.kind(shape), peak, bandwidth, rows)


def _in_rotation(calls: list[Call]) -> Callable[[], object]:
    if len(calls) == 1:
        return calls[0].run
    rotation = cycle(calls)
    return lambda: next(rotation).run()


def race(
    spellings: Mapping[str, Iterable[Spelling]], judge: Judge, timer: Timer, seconds: float
) -> dict[str, Entry]:
    """Time each contender's quickest correct spelling, all in the same rounds."""
    selections, turns = {}, {}
    for name, own in spellings.items():
        selections[name], call = select(own, judge, timer, seconds * SELECTION_SHARE)
        if call is not None:
            turns[name] = partial(timer.turn, call.run)
    times = interleave(turns, seconds=seconds if turns else 0, min_rounds=MIN_ROUNDS)
    return {
        name: Entry(selection, Samples.of(times[name]) if name in times else None)
        for name, selection in selections.items()
    }
