"""Counts attention calls, served or left to PyTorch, and imports of the presented packages.

Under `rapt run` each count is a small mapped file of one process's own, in a directory that all
share. It is up to date after every call, since workers are often killed, or leave through
`os._exit`, with no chance to report.
"""

import mmap
import os
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

_COUNT_BYTES = 8


class _Counters(dict[str, memoryview]):
    """One integer for each name. `+= 1` on it runs no Python code, so the GIL makes it atomic."""

    directory: Path | None = None

    def __init__(self, kind: str) -> None:
        self._kind = kind
        os.register_at_fork(after_in_child=self.clear)

    def __missing__(self, name: str) -> memoryview:
        memory: bytearray | mmap.mmap = bytearray(_COUNT_BYTES)
        if self.directory is not None:
            # A process may outlive the directory, and its attention must not fail for that.
            with suppress(OSError):
                descriptor, _ = tempfile.mkstemp(f"-{name}", f"{self._kind}.", self.directory)
                with open(descriptor, "r+b", buffering=0) as file:
                    file.write(memory)
                    memory = mmap.mmap(descriptor, _COUNT_BYTES)
        return self.setdefault(name, memoryview(memory).cast("Q"))


_served, _left = _Counters("served"), _Counters("left")
_presented, _lacked = _Counters("presented"), _Counters("lacked")


def served(drop_in: str) -> bool:
    """Count one call. Under `torch.compile` a call counts when it is traced, not at each replay."""
    _served[drop_in][0] += 1
    return True


def left(drop_in: str, reason: str) -> bool:
    """Count one rerouted call that PyTorch ran. The reason is a short phrase, one of a few."""
    _left[f"{drop_in}: {reason}"][0] += 1
    return True


# This is the mark of `torch.compiler.assume_constant_result`, which would import all of Dynamo.
# Dynamo runs a marked function as it traces and keeps the result, so no graph guards on a count.
served._dynamo_marked_constant = left._dynamo_marked_constant = True  # type: ignore[attr-defined]


def presented(package: str) -> None:
    """Note that the program has imported a drop-in under the name of the real package."""
    _presented[package][0] += 1


def lacked(name: str) -> None:
    """Note a module or an attribute that the program asked for, and that a drop-in lacks."""
    _lacked[name][0] += 1


def counts() -> dict[str, int]:
    """This process's served calls so far, by drop-in. A forked child starts from zero."""
    names = ("flash_attn", "flex", "sdpa", "varlen", "xformers")
    return {name: _served[name][0] for name in names}


def counts_left() -> dict[str, int]:
    """This process's calls left to PyTorch so far, by drop-in and reason."""
    return {name: count[0] for name, count in _left.copy().items()}


def share(directory: Path) -> None:
    """Count afresh, in files of this directory."""
    for counters in (_served, _left, _presented, _lacked):
        counters.directory = directory
        counters.clear()


def totals(directory: Path, kind: str) -> Counter[str]:
    """The counts of one kind, such as "served", in every process that shares the directory."""
    found: Counter[str] = Counter()
    for file in directory.glob(f"{kind}.*-*"):
        found[file.name.partition("-")[2]] += int.from_bytes(file.read_bytes(), sys.byteorder)
    return found
