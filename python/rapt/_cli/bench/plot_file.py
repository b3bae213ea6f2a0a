"""The file that `--plot` names: checked before any timing, and written whole or not at all."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rapt._cli.arguments import UsageError
from rapt._cli.bench.lineup import import_obstacle
from rapt._cli.bench.results import Report
from rapt._files import write_atomically

_FORMATS = {".svg": "svg", ".png": "png"}


class PlotFile:
    def __init__(self, name: str) -> None:
        self._name = name
        self._path = Path(os.path.realpath(name))  # A rename would replace a link itself.
        suffix = os.path.splitext(name)[1].lower()
        if suffix not in _FORMATS:
            raise UsageError(f"--plot: expected a name that ends in .svg or .png, got {name!r}")
        self._format = _FORMATS[suffix]
        if obstacle := import_obstacle("matplotlib"):
            raise UsageError(f"--plot cannot draw: {obstacle}; Rapt's 'bench' extra installs it")
        with self._writing():
            tempfile.TemporaryFile(dir=self._path.parent).close()

    def draw(self, report: Report) -> None:
        from rapt._cli.bench import plot

        content = plot.render(report, self._format)
        with self._writing():
            write_atomically(self._path, content)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._require_replaceable()
            yield
        except OSError as error:
            raise UsageError(f"--plot: cannot write {self._name!r}: {error.strerror}") from error

    def _require_replaceable(self) -> None:
        """A rename needs only the folder's permission, and would replace a device too."""
        try:
            self._path.stat()
        except FileNotFoundError:
            return
        if not self._path.is_file():
            raise OSError(errno.EINVAL, "Not a regular file")
        if not os.access(self._path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
