"""Checking and timing contenders against each other, each in its quickest correct spelling."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any

import rapt
from rapt._cli.bench import check, children, problems
from rapt._cli.bench.check import Judge
from rapt._cli.bench.contenders import PLAIN, RAPT, Call, Rapt, RefusedError, Spellings
from rapt._cli.bench.inputs import Inputs
from rapt._cli.bench.lineup import Lineup
from rapt._cli.bench.problems import SWEEP, DType, Shape, Work
from rapt._cli.bench.report import (
    Entry,
    Limit,
    MaskResult,
    Row,
    Samples,
    Selection,
    ShapeResult,
    SweepPoint,
    speedup,
)
from rapt._cli.bench.timing import Device, Measurement, interleave

Progress = Callable[..., None]  # It takes what `print` takes.

MIN_ROUNDS = 5
HAS_PROCFS = sys.platform == "linux"

_SELECTION_SHARE = 0.1  # Each contender gets this share of a race's time more, for its spellings.
# How much slower than the leader a spelling may be and still enter each heat. One timing on a busy
# machine can be double the truth, so the margin narrows only as timings accumulate.
_HEAT_MARGINS = (3.0, 1.5, 1.15)
# A selection costs several calls of each spelling, and each length of a sweep four times the last.
# A contender whose call has taken this long therefore keeps its spelling from there on.
_SETTLING_SECONDS = 0.05


def select(
    spellings: Spellings, judge: Judge, device: Device, seconds: float
) -> tuple[Selection, Call | None]:
    """Check and time each spelling once, then race the close ones for at least `seconds`."""
    best: dict[str, float] = {}
    first: dict[str, float] = {}
    rejected: dict[str, str] = {}
    calls: dict[str, Call] = {}

    def within(margin: float) -> dict[str, Call]:
        return {name: calls[name] for name in calls if best[name] <= margin * min(best.values())}

    for name, prepare in spellings.items():
        try:
            calls[name], first[name] = _checked(prepare(), judge)
        except RefusedError as error:
            rejected[name] = str(error)
            continue
        best[name] = device.turn(calls[name].run)
        calls = within(_HEAT_MARGINS[0])  # This frees the losers' inputs early.

    for margin in _HEAT_MARGINS:
        if len(calls := within(margin)) < 2:
            break
        turns = {name: partial(device.turn, call.run) for name, call in calls.items()}
        heat = interleave(turns, seconds=seconds / len(_HEAT_MARGINS), min_rounds=1)
        for name, times in heat.items():
            best[name] = min(best[name], *times)  # Of few timings, the least has the least noise.

    winner = min(calls, key=best.__getitem__, default=None)
    return Selection(winner, best, rejected, first), calls[winner] if winner else None


def _checked(call: Call, judge: Judge) -> tuple[Call, float]:
    start = time.perf_counter()
    answer = call.answer()
    seconds = time.perf_counter() - start
    if fault := judge(answer):
        raise RefusedError(fault)
    return call, seconds


class Race:
    """Contenders enter one by one, and are then timed in the same rounds."""

    def __init__(self, device: Device, seconds: float) -> None:
        self._device, self._seconds = device, seconds
        self._selections: dict[Any, Selection] = {}
        self._turns: dict[Any, Measurement] = {}

    def enter(self, key: Any, spellings: Spellings, judge: Judge, input_sets: int = 1) -> None:
        selection, call = select(spellings, judge, self._device, self._seconds * _SELECTION_SHARE)
        self._selections[key] = selection
        if call and selection.winner:
            others = [spellings[selection.winner]().run for _ in range(1, input_sets)]
            runs = cycle([call.run, *others])
            run = (lambda: next(runs)()) if others else call.run
            self._turns[key] = partial(self._device.turn, run)

    def run(self, probes: Mapping[Any, Measurement]) -> tuple[dict[Any, Entry], dict[Any, Samples]]:
        """The contenders' entries, and the samples of probes that are taken in the same rounds."""
        values = interleave({**self._turns, **probes}, seconds=self._seconds, min_rounds=MIN_ROUNDS)
        samples = {key: Samples.of(each) for key, each in values.items()}
        return {key: Entry(x, samples.get(key)) for key, x in self._selections.items()}, samples


def entrants(work: Work, inputs: Inputs, lineup: Lineup) -> Iterator[tuple[str, Spellings, Judge]]:
    """Who runs in this work, in which spellings, and what judges their answers."""
    own, dtype = lineup.rapt, inputs.dtype
    contenders = [each for each in lineup.contenders(work, inputs.shape) if dtype in each.dtypes]
    if work is problems.BACKWARD:
        from rapt._cli.bench.pytorch import backward_spellings

        judge = check.gradient_judge(inputs)
        for each in contenders if dtype in lineup.peer_backward_dtypes else [own]:
            yield each.name, backward_spellings(each, inputs, with_forward=False), judge
    elif work is problems.DROPOUT:
        from rapt._cli.bench.pytorch import backward_spellings

        both_passes = partial(backward_spellings, inputs=inputs, with_forward=True)
        dropping = Rapt(own.arrays, own.backend, **check.DROPOUT_OPTIONS)
        yield RAPT, both_passes(dropping), check.dropout_judge(inputs)
        yield PLAIN, both_passes(own), check.gradient_judge(inputs)
    elif work is problems.JVP:
        from rapt._cli.bench.pytorch import jvp_call

        judge = check.output_judge(inputs, of_tangent=True)
        for each in contenders:
            yield each.name, each.in_each_form(partial(jvp_call, each), inputs), judge
        yield PLAIN, own.spellings(inputs), check.output_judge(inputs)
    elif work is problems.PENALTY:
        from rapt._cli.bench.pytorch import backward_spellings

        backward = partial(backward_spellings, inputs=inputs, with_forward=False)
        judge = check.gradient_judge(inputs, of_tangent=True)
        yield from ((each.name, backward(each, twice=True), judge) for each in contenders)
        yield PLAIN, backward(own), check.gradient_judge(inputs)
    elif work is problems.KEY_WEIGHTS:
        yield RAPT, own.key_weights_spellings(inputs), check.key_weights_judge(inputs)
        yield PLAIN, own.spellings(inputs), check.output_judge(inputs)
    elif work is problems.PAGED:
        judge = check.output_judge(inputs)
        yield RAPT, own.paged_spellings(inputs), judge
        yield PLAIN, own.spellings(inputs), judge
    else:
        judge = check.output_judge(inputs)
        yield from ((each.name, each.spellings(inputs), judge) for each in contenders)


def measure_shape(
    shape: Shape,
    work: Work,
    lineup: Lineup,
    seconds: float,
    progress: Progress,
    settled: Mapping[tuple[str, str], str] | None = None,
) -> ShapeResult:
    """Times every type and contender. `settled` holds the only spelling to try for some of them."""
    device, race, backends = lineup.device, Race(lineup.device, seconds), {}
    for dtype in lineup.dtypes:
        inputs = Inputs(shape, dtype)
        backends[dtype] = lineup.rapt.backend_for(inputs)
        for name, spellings, judge in entrants(work, inputs, lineup):
            progress(f"checking the spellings of {name} in {dtype.name}")
            if settled and (only := settled.get((dtype.name, name))):
                spellings = {only: spellings[only]}
            race.enter((dtype, name), spellings, judge, device.input_sets(shape, dtype))

    progress("timing")
    # The peak follows the clock, so it is taken in every round. The bandwidth is steadier, and
    # slower to measure.
    probes = {key: probe for key, probe in device.peaks().items() if key in (None, *backends)}
    bandwidth_before = device.measure_bandwidth()
    flat, peaks = race.run(probes)
    bandwidth = Samples.of([bandwidth_before, device.measure_bandwidth()])

    entries = {x: {name: flat[x, name] for dtype, name in flat if dtype is x} for x in backends}
    rows = []
    for dtype, backend in backends.items():
        limit = Limit.of(shape, work, dtype, peaks.get(dtype, peaks[None]), bandwidth.median)
        rows.append(Row.of(shape, work, dtype, backend, limit, entries))
    return ShapeResult(shape, work.kind(shape), peaks[None], bandwidth, rows)


def measure_mask(shape: Shape, lineup: Lineup, seconds: float, progress: Progress) -> MaskResult:
    progress("checking and timing")
    race, judge = Race(lineup.device, seconds), check.mask_judge(shape)
    for each in lineup.contenders(problems.MASK, shape):
        race.enter(each.name, each.mask_spellings(shape), judge)
    entries, _ = race.run({})
    peak_bytes = None
    if HAS_PROCFS:
        progress("measuring the memory in a new process")
        peak_bytes = children.mask_memory(shape)
    return MaskResult(shape, entries, speedup(entries), peak_bytes)


def measure_sweep(
    shapes: Sequence[Shape], lineup: Lineup, seconds: float, progress: Progress
) -> tuple[list[SweepPoint], list[str]]:
    """The points, by type and then by length, and notes on memory that could not be measured."""
    results: list[ShapeResult] = []
    settled: dict[tuple[str, str], str] = {}
    for shape in shapes:
        if results and HAS_PROCFS:
            _admit_lean_spellings(shape, results[-1], lineup)
        labelled = partial(progress, f"{shape.q_len} tokens:")
        results.append(measure_shape(shape, SWEEP, lineup, seconds, labelled, settled))
        for row in results[-1].rows:
            for name, entry in row.contenders.items():
                if entry.seconds and entry.seconds.median >= _SETTLING_SECONDS:
                    settled[row.dtype, name] = str(entry.spellings.winner)

    notes = [] if HAS_PROCFS else ["memory is left out: it is read from /proc, and so needs Linux"]
    points = []
    for index, dtype in enumerate(lineup.dtypes):
        rows = {result.shape: result.rows[index] for result in results}
        peaks: dict[str, dict[Shape, int]] = {}
        for each in lineup.contenders(SWEEP, shapes[0]) if HAS_PROCFS else ():
            if dtype not in each.dtypes:
                continue
            progress(f"measuring the memory of {each.name} in {dtype.name}, in a new process")
            winners = {shape: best for shape in rows if (best := rows[shape].winner(each.name))}
            try:
                peaks[each.name] = children.sweep_memory(each, dtype, winners) if winners else {}
            except rapt.Error as error:
                if each.name == RAPT:
                    raise
                notes.append(str(error))
        points += [SweepPoint.of(shape, row, peaks) for shape, row in rows.items()]
    return points, notes


def _admit_lean_spellings(shape: Shape, shorter: ShapeResult, lineup: Lineup) -> None:
    """Keep in a peer whose memory at the last length would fit even if it grew with the scores."""
    growth = shape.score_bytes / shorter.shape.score_bytes
    for peer in lineup.peers:
        for row in shorter.rows:
            if not peer.has_room(shape.score_bytes) and (winner := row.winner(peer.name)):
                with suppress(rapt.Error):  # The peer then sits out, which has its own note.
                    peaks = children.sweep_memory(peer, DType[row.dtype], {shorter.shape: winner})
                    if peer.has_room(peaks[shorter.shape] * growth):
                        peer.known_to_fit.add((shape, winner))
