"""Runs one pass of cuda-sm90 from one tile to the whole kernel, and stops at the first failure.

Each rung needs one thing more than those below it, so the first that fails points at the cause. It
runs in a process of its own, and its results are held to the tests' float64 oracle.
"""

import sys
from collections.abc import Sequence
from functools import partial

from on_gpu import command_line
from on_gpu.cases import SHAPE_FIELDS
from on_gpu.children import run_alone
from on_gpu.ladder import RUNGS, Rung
from on_gpu.trials import Trials


def first_failure(trials: Trials, rungs: Sequence[Rung], seconds: float) -> str | None:
    for rung in rungs:
        outcome = run_alone(partial(trials.climb, rung), seconds)
        values = (f"{name} {x}" for name, x in zip(SHAPE_FIELDS, outcome.value or (), strict=False))
        call = ", ".join([str(rung.case), str(rung.sizes), *values])
        if outcome.failure:
            return f"the rung '{rung.name}' ({call}): {outcome.failure}"
        print(f"{rung.name}: right ({call})", flush=True)
    return None


def main(argv: list[str] | None = None) -> int:
    parser = command_line.make_parser(__doc__)
    parser.add_argument("ladder", choices=RUNGS, help="the pass")
    parser.add_argument("--rung", action="append", help="if None, all; may be repeated")
    arguments = parser.parse_args(argv)
    rungs = {rung.name: rung for rung in RUNGS[arguments.ladder]}
    for name in arguments.rung or ():
        if name not in rungs:
            parser.error(f"a rung is '{name}'; expected any of {', '.join(map(repr, rungs))}")
    trials, _ = command_line.look_at_machine(arguments, "sm90")
    asked = [rungs[name] for name in arguments.rung or rungs]
    if failure := first_failure(trials, asked, arguments.child_seconds):
        print(f"FAILED at {failure}")
    return 1 if failure else 0


if __name__ == "__main__":
    sys.exit(main())
