"""The order of a sweep's work, its journal, and the choice of winners."""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import ne
from pathlib import Path
from typing import Any

from on_gpu.cases import GRADIENTS, Case, Shape
from on_gpu.children import run_alone, run_each
from on_gpu.trials import Trials
from on_gpu.workload import PEERS

# A shape replaces the present one only if it gains more than timings wander.
_LEAST_GAIN = 1.02

Contender = Shape | str
Entry = dict[str, Any]


class Journal:
    """One line of JSON for each result, written at once. Lines of another setup are ignored."""

    def __init__(self, path: Path, setup: Entry) -> None:
        self._path, self._setup = path, setup
        self._entries: dict[tuple[str, str, str], Entry] = {}
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        whole_lines = text[: text.rfind("\n") + 1]  # A kill may have cut the last one short.
        if whole_lines != text:
            path.write_text(whole_lines, encoding="utf-8")
        for entry in map(json.loads, whole_lines.splitlines()):
            if entry["setup"] == setup:
                self._entries[entry["trial"], entry["case"], entry["contender"]] = entry

    def get(self, trial: str, case: Case, contender: Contender) -> Entry | None:
        return self._entries.get((trial, str(case), _name_of(contender)))

    def mentions(self, case: Case) -> bool:
        return any(name == str(case) for _, name, _ in self._entries)

    def add(self, trial: str, case: Case, contender: Contender, result: Entry) -> None:
        name = _name_of(contender)
        entry = {"trial": trial, "case": str(case), "contender": name, **result}
        self._entries[trial, str(case), name] = entry
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps(entry | {"setup": self._setup}), file=file)
        print(f"{trial:<8}{case}, {name}: {_in_words(result)}", flush=True)


def _name_of(contender: Contender) -> str:
    return contender if isinstance(contender, str) else "x".join(map(str, contender))


def _in_words(result: Entry) -> str:
    if "failure" in result:
        return f"FAILED: {result['failure']}"
    if "seconds" in result:
        return f"{1e3 * statistics.median(result['seconds']):.3f} ms"
    return ", ".join(f"{name} {value}" for name, value in result.items()) or "right"


@dataclass
class Sweep:
    trials: Trials
    journal: Journal
    jobs: int
    child_seconds: float
    deadline: float  # On the monotonic clock. No child starts after it.
    most_shapes: int | None
    allowed_spill_bytes: int = 0

    def shapes(self, case: Case) -> list[Shape]:
        """The shape that the case has now comes first, and then those most like it.

        Each size of block and tile has one shape before any has a second. Among equals, those least
        likely to spill come first.
        """
        kernel = case.native(self.trials.architecture)
        present, shapes = kernel.shape, kernel.legal_shapes[::-1]
        shapes.sort(key=lambda shape: sum(map(ne, shape, present)))
        nearest = {shape[:3]: shape for shape in reversed(shapes)}
        shapes.sort(key=lambda shape: shape != nearest[shape[:3]])
        return shapes[: self.most_shapes]

    def run(self, cases: Sequence[Case], after_each: Callable[[], object] = lambda: None) -> None:
        """Does what the journal lacks: compiles and checks side by side, and then times alone."""
        self._try_each("compile", self.trials.compile, cases, self.shapes)
        self._try_each("check", self.trials.check, cases, self._worth_checking)
        for case in cases:
            self._time(case)
            after_each()

    def is_finished(self, case: Case) -> bool:
        return all(self.journal.get(trial, case, x) for trial, x in self._trials_of(case))

    def failures(self, case: Case) -> Iterator[str]:
        for trial, contender in self._trials_of(case):
            if failure := (self.journal.get(trial, case, contender) or {}).get("failure"):
                yield f"{case}, {_name_of(contender)}, in its {trial}: {failure}"

    def row(self, case: Case) -> str | None:
        """The winner's line for the tiling table, with the figures that justify it."""
        times = {}
        for contender in self._worth_timing(case):
            if samples := (self.journal.get("time", case, contender) or {}).get("seconds"):
                times[contender] = statistics.median(samples)
        shapes = self.shapes(case)
        present, timed = shapes[0], [shape for shape in shapes if shape in times]
        if not timed:
            return None
        winner = min(timed, key=lambda x: times[x] / (_LEAST_GAIN if x == present else 1))
        whole = "'s backward" if case.kernel in GRADIENTS else ""
        labels = {peer: f"{peer}{whole}" for peer in PEERS}
        others: dict[Contender, str] = {} if winner == present else {present: _name_of(present)}
        figures = [f"{1e3 * times[winner]:.3g} ms"]
        for contender, label in [*others.items(), *labels.items()]:
            if contender in times:
                figures.append(f"{label} {1e3 * times[contender]:.3g}")
        return f"{case.row(self.trials.architecture, winner)}  # {', '.join(figures)}"

    def _is_right(self, case: Case, shape: Shape) -> bool:
        entry = self.journal.get("check", case, shape)
        return entry is not None and "failure" not in entry

    def _worth_checking(self, case: Case) -> list[Shape]:
        """A shape may spill no more than the present one, which is the one to beat.

        The assembler must also leave its products as they are written. If it serialises them, a
        call runs the kernel of cuda-sm80 instead.
        """
        shapes = self.shapes(case)
        entries = {shape: self.journal.get("compile", case, shape) or {} for shape in shapes}
        spills = {x: e["spilled_bytes"] for x, e in entries.items() if e.get("c75_messages") == 0}
        limit = max(self.allowed_spill_bytes, spills.get(shapes[0], 0))
        return [shape for shape, spilled in spills.items() if spilled <= limit]

    def _worth_timing(self, case: Case) -> list[Contender]:
        right = [x for x in self._worth_checking(case) if self._is_right(case, x)]
        return [*right, *(PEERS if case.extras == "plain" else ())]

    def _trials_of(self, case: Case) -> Iterator[tuple[str, Contender]]:
        yield from (("compile", shape) for shape in self.shapes(case))
        yield from (("check", shape) for shape in self._worth_checking(case))
        yield from (("time", contender) for contender in self._worth_timing(case))

    def _has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def _try_each(
        self,
        trial: str,
        task: Callable[[Case, Shape], Iterator[Entry | None]],
        cases: Sequence[Case],
        shapes_of: Callable[[Case], list[Shape]],
    ) -> None:
        tasks = (
            ((case, shape), partial(task, case, shape))
            for case in cases
            for shape in shapes_of(case)
            if self.journal.get(trial, case, shape) is None and self._has_time()
        )
        for (case, shape), outcome in run_each(tasks, self.jobs, self.child_seconds):
            result = {"failure": outcome.failure} if outcome.failure else outcome.value or {}
            self.journal.add(trial, case, shape, result)

    def _time(self, case: Case) -> None:
        """One child times the contenders in turns. If one of them fails, the rest start over."""
        while self._has_time():
            entries = {x: self.journal.get("time", case, x) for x in self._worth_timing(case)}
            if all(entries.values()):
                return
            contenders = [x for x, entry in entries.items() if "failure" not in (entry or {})]
            outcome = run_alone(partial(self.trials.time, case, contenders), self.child_seconds)
            results = outcome.value
            if outcome.failure:
                blamed = [outcome.value] if outcome.value in contenders else contenders
                results = {x: {"failure": outcome.failure} for x in blamed}
            for contender, result in results.items():
                self.journal.add("time", case, contender, result)
