"""Writing files."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """A reader, or a crash, finds the old file or the new one, and never a part of either.

    Otherwise it is as a plain write: it follows a link, keeps the file's mode and owner, and sends
    the data through a pipe, a device or an open descriptor.
    """
    try:
        old = path.stat() if path.exists() else None
        if old is None or (stat.S_ISREG(old.st_mode) and not _is_descriptor(path)):
            _replace(path.resolve(), old, data)
        else:
            path.write_bytes(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _is_descriptor(path: Path) -> bool:
    """Whoever holds it would keep the old file if that were replaced."""
    while path.parent.resolve() != Path("/dev/fd").resolve():
        if not path.is_symlink():
            return False
        path = path.parent / path.readlink()
    return True


def _replace(target: Path, old: os.stat_result | None, data: bytes | memoryview) -> None:
    if old is not None and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.parent / f".rapt-{os.urandom(8).hex()}.tmp"
    # Nobody may open the draft of a private file before it has that file's mode.
    mode = 0o666 if old is None else 0o600
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old is not None:
                # Anyone may choose among their groups, but only root may give a file away.
                for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                    with suppress(OSError):
                        os.fchown(file.fileno(), *owner)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
