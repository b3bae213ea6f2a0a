"""Finding a contender's quickest correct spelling."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from rapt._cli.bench.check import Judge
from rapt._cli.bench.contender import Call, RefusedError, Spelling
from rapt._cli.bench.timing import Timer, interleave

# How much slower than the leader a spelling may be and still enter each heat. One timing on a busy
# machine can be double the truth, so the margin narrows only as timings accumulate.
_HEAT_MARGINS = (3.0, 1.5, 1.15)


@dataclass(frozen=True)
class Selection:
    winner: str | None  # None if every spelling was rejected.
    best_seconds: dict[str, float]  # Of each correct spelling.
    rejected: dict[str, str]  # Why each other one is out.
    # Of each correct spelling's first call, which is where a library compiles.
    first_seconds: dict[str, float] = field(default_factory=dict)


def select(
    spellings: Iterable[Spelling], judge: Judge, timer: Timer, seconds: float
) -> tuple[Selection, Call | None]:
    """Check and time each spelling once, then race the close ones for at least `seconds`."""
    best: dict[str, float] = {}
    first: dict[str, float] = {}
    rejected: dict[str, str] = {}
    finalists: dict[str, Call] = {}
    for spelling in spellings:
        try:
            finalists[spelling.name], first[spelling.name] = _prepare_and_check(spelling, judge)
        except RefusedError as error:
            rejected[spelling.name] = str(error)
            continue
        best[spelling.name] = timer.turn(finalists[spelling.name].run)
        finalists = _within(_HEAT_MARGINS[0], finalists, best)  # Frees the losers' inputs early.

    for margin in _HEAT_MARGINS:
        finalists = _within(margin, finalists, best)
        if len(finalists) < 2:
            break
        turns = {name: partial(timer.turn, call.run) for name, call in finalists.items()}
        heat = interleave(turns, seconds=seconds / len(_HEAT_MARGINS), min_rounds=1)
        for name, times in heat.items():
            best[name] = min(best[name], *times)  # Of few timings, the least has the least noise.

    winner = min(finalists, key=best.__getitem__, default=None)
    return Selection(winner, best, rejected, first), None if winner is None else finalists[winner]


def _prepare_and_check(spelling: Spelling, judge: Judge) -> tuple[Call, float]:
    call = spelling.prepare()
    start = time.perf_counter()
    answer = call.output()
    seconds = time.perf_counter() - start
    if fault := judge.fault_in(answer):
        raise RefusedError(fault)
    return call, seconds


def _within(margin: float, calls: dict[str, Call], best: dict[str, float]) -> dict[str, Call]:
    return {name: call for name, call in calls.items() if best[name] <= margin * min(best.values())}
