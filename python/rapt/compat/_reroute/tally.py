"""Counts calls across processes, in a directory that they share.

Each count is a small mapped file of one process's own. It is up to date after every call, since
workers are often killed, or leave through `os._exit`, with no chance to report.
"""

import mmap
import os
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

_COUNT_BYTES = 8


class Tally(dict[str, int]):
    """This process's counts of one kind, by name. Assigning to one writes it to the directory."""

    def __init__(self, counts: dict[str, int], directory: Path, kind: str) -> None:
        super().__init__(counts)
        self._kind = kind
        self._directory = directory
        self._files: dict[str, memoryview] = {}
        os.register_at_fork(after_in_child=self._files.clear)

    def __setitem__(self, name: str, count: int) -> None:
        super().__setitem__(name, count)
        # A process may outlive the directory, and its attention must not fail for that.
        with suppress(OSError):
            if name not in self._files:
                self._files[name] = self._new_file(name)
            self._files[name][0] = count

    def _new_file(self, name: str) -> memoryview:
        descriptor, _ = tempfile.mkstemp(f"-{name}", f"{self._kind}.", self._directory)
        try:
            os.write(descriptor, bytes(_COUNT_BYTES))
            return memoryview(mmap.mmap(descriptor, _COUNT_BYTES)).cast("Q")
        finally:
            os.close(descriptor)


def totals(directory: Path, kind: str) -> Counter[str]:
    """The calls of every process so far, by name."""
    counts: Counter[str] = Counter()
    for file in directory.glob(f"{kind}.*-*"):
        counts[file.name.partition("-")[2]] += int.from_bytes(file.read_bytes(), sys.byteorder)
    return counts
