"""Runs commands side by side under a deadline, and writes their output and results as they come.

Nothing is held back, since the machine may be taken away at any moment.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from on_gpu import ROOT

_SHOWN_LINES = 15


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str | Path]
    settings: Mapping[str, str] = field(default_factory=dict)
    # A limit of its own keeps a step that hangs from taking the time of those after it.
    seconds: float = float("inf")
    # These patterns catch a program that exits with status 0 and has not done what was asked.
    must_print: str | None = None
    must_not_print: str | None = None
    is_shown: bool = False  # Whether its output goes to the terminal too.


class Runner:
    def __init__(self, logs: Path, environment: Mapping[str, str]) -> None:
        self.logs = logs
        self.failures = 0
        self._environment = dict(environment)
        self._stage, self._deadline = "", 0.0
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[str]] = set()

    def begin(self, stage: str, seconds: float) -> None:
        self._stage, self._deadline = stage, time.monotonic() + seconds

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(self, *steps: Step) -> bool:
        """Runs the steps side by side, and returns whether all of them passed."""
        with ThreadPoolExecutor(len(steps)) as pool:
            try:
                return all(list(pool.map(self._run, steps)))
            finally:
                # Each step has a process group of its own, which Ctrl-C does not reach.
                for process in list(self._running):
                    _kill(process)

    def record(self, name: str, failure: str | None, remark: str = "") -> None:
        result = "passed" if failure is None else "FAILED"
        line = f"{self._stage + ':' + name:<32} {result}  {failure or remark}"
        with self._lock:
            self.failures += failure is not None
            print(line, flush=True)
            self._append("summary.txt", line)

    def _run(self, step: Step) -> bool:
        start, lines = time.monotonic(), list[str]()
        failure = self._execute(step, lines) or _fault_in("\n".join(lines), step)
        if failure is not None and not step.is_shown:
            print("".join(f"    {x[:200]}\n" for x in lines[-_SHOWN_LINES:]), end="", flush=True)
        self.record(step.name, failure, f"{time.monotonic() - start:.0f} s")
        return failure is None

    def _execute(self, step: Step, lines: list[str]) -> str | None:
        """Collects the step's output in `lines`, and returns why it failed, if it did."""
        seconds = min(step.seconds, self.seconds_left())
        if seconds <= 0:
            return "no time was left for it"
        self._log(step, f"$ {shlex.join(map(str, step.command))}")
        try:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=self._environment | dict(step.settings),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            return f"cannot start {step.command[0]}: {error.strerror}"
        self._running.add(process)
        reader = threading.Thread(target=self._read, args=(step, process, lines), daemon=True)
        reader.start()
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"stopped at its limit of {seconds:.0f} s"
        finally:
            _kill(process)  # What it left running would disturb the timings that follow.
            self._running.discard(process)
            reader.join(timeout=5)
        if status < 0:
            return f"ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exit status {status}" if status else None

    def _read(self, step: Step, process: subprocess.Popen[str], lines: list[str]) -> None:
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                lines.append(line.rstrip())
                self._log(step, lines[-1])
                if step.is_shown:
                    print(lines[-1], flush=True)

    def _log(self, step: Step, line: str) -> None:
        with self._lock:
            self._append("log.txt", f"{self._stage}:{step.name}| {line}")

    def _append(self, name: str, line: str) -> None:
        with (self.logs / name).open("a", encoding="utf-8") as file:
            print(line, file=file)


def _kill(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _fault_in(output: str, step: Step) -> str | None:
    if step.must_print and not re.search(step.must_print, output):
        return f"it did not print '{step.must_print}'"
    if step.must_not_print and (found := re.search(step.must_not_print, output)):
        return f"it printed '{found[0]}'"
    return None
