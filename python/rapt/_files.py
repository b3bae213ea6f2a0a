"""Writing files."""

import os
from pathlib import Path


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """A reader, or a crash, finds the old file or the new one, and never a part of either."""
    target = path.resolve()  # Or a symbolic link would be replaced, and its target left stale.
    draft = target.parent / f".rapt-{os.urandom(8).hex()}.tmp"
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
