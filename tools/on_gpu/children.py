"""Runs generator functions in child processes, so that a hang or a crash costs only one of them.

A kernel that faults destroys its process's CUDA context, and one that hangs ends only with it.
"""

import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

Key = TypeVar("Key")
# A task is picklable. Each value that it yields reaches the parent, and renews its time limit.
Task = Callable[[], Iterator[Any]]

# Children are forked from a server that has never started the driver, as a fork of one that had
# could not use the GPU.
_CONTEXT = multiprocessing.get_context("forkserver")
_YIELDED, _ENDED = "yielded", "ended"


@dataclass(frozen=True)
class Outcome:
    value: Any  # The last that the task yielded. After a failure, it shows how far the task got.
    failure: str | None


def preload(modules: Sequence[str]) -> None:
    """Has the server import these once for all the children. None of them may start the driver."""
    _CONTEXT.set_forkserver_preload(list(modules))


def _serve(task: Task, pipe: "Connection[Any, Any]") -> None:
    failure = None
    try:
        for value in task():
            pipe.send((_YIELDED, value))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).partition("\n")[0]
        failure = f"{type(error).__name__}: {first_line}"
    pipe.send((_ENDED, failure))


class _Child(Generic[Key]):
    def __init__(self, key: Key, task: Task, seconds: float) -> None:
        self.key = key
        self.pipe, other_end = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(target=_serve, args=(task, other_end))
        self._process.start()
        other_end.close()
        self._value: Any = None
        self._seconds = seconds
        self.deadline = time.monotonic() + seconds

    def poll(self) -> Outcome | None:
        """Takes what the child has sent. The outcome is None while it is still at work."""
        while self.pipe.poll():
            try:
                kind, content = self.pipe.recv()
            except EOFError:
                return Outcome(self._value, self._cause_of_death())
            if kind == _ENDED:
                return Outcome(self._value, content)
            self._value, self.deadline = content, time.monotonic() + self._seconds
        if time.monotonic() < self.deadline:
            return None
        return Outcome(self._value, f"stopped at its limit of {self._seconds:g} s")

    def end(self) -> None:
        """Waits until the process is gone, so that nothing of it is left to share the GPU."""
        self._process.kill()
        self._process.join(self._seconds)
        self.pipe.close()

    def _cause_of_death(self) -> str:
        self._process.join(self._seconds)
        status = self._process.exitcode
        if status is not None and status < 0:
            return f"ended by signal {-status} ({signal.strsignal(-status)})"
        return f"ended early, with exit status {status}"


def run_each(
    tasks: Iterable[tuple[Key, Task]], jobs: int, seconds: float
) -> Iterator[tuple[Key, Outcome]]:
    """Gives each task's outcome as it ends. A task is drawn only when there is room for it."""
    waiting = iter(tasks)
    running: list[_Child[Key]] = []
    try:
        while True:
            while len(running) < jobs and (drawn := next(waiting, None)) is not None:
                running.append(_Child(*drawn, seconds))
            if not running:
                return
            first_deadline = min(child.deadline for child in running)
            wait([child.pipe for child in running], max(first_deadline - time.monotonic(), 0))
            for child in list(running):
                if (outcome := child.poll()) is not None:
                    running.remove(child)
                    child.end()
                    yield child.key, outcome
    finally:
        for child in running:
            child.end()


def run_alone(task: Task, seconds: float) -> Outcome:
    ((_, outcome),) = run_each([(None, task)], 1, seconds)
    return outcome
