"""Checks a source distribution, its wheel, and the bare environment that the wheel went into."""

import argparse
import importlib.metadata
import re
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rapt

LARGEST_WHEEL_BYTES = 10_000_000
SDIST_FILE = re.compile(
    r"[^/]+/(LICENSE|Makefile|PKG-INFO|\.gitignore|src/cuda/kernels/cstdint"
    r"|(\w+/)*(CMakeLists\.txt|\.clang-\w+"
    r"|[\w-]+\.(cmake|cpp|hpp|md|py|pyi|sh|svg|toml|typed)))"
)
WHEEL_FILE = re.compile(r"rapt/([\w/]+\.(py|pyi|typed)|_native\.[\w-]+\.so)|[^/]+\.dist-info/.+")
BARE_ENVIRONMENT = {"numpy", "pip", "rapt-attention", "setuptools"}


def archive_faults(sdist: Path, wheel: Path) -> Iterator[str]:
    with tarfile.open(sdist) as sources:
        for member in sources:
            if member.isfile() and not SDIST_FILE.fullmatch(member.name):
                yield f"{sdist.name} holds the stray file {member.name}"
    with zipfile.ZipFile(wheel) as package:
        for entry in package.infolist():
            if not entry.is_dir() and not WHEEL_FILE.fullmatch(entry.filename):
                yield f"{wheel.name} holds the stray file {entry.filename}"
    if wheel.stat().st_size > LARGEST_WHEEL_BYTES:
        yield f"{wheel.name} is larger than {LARGEST_WHEEL_BYTES} bytes"


def environment_faults() -> Iterator[str]:
    installed = {each.name.replace("_", "-") for each in importlib.metadata.distributions()}
    for name in sorted(installed - BARE_ENVIRONMENT):
        yield f"the installation brought in {name}"
    if not Path(rapt.__file__).is_relative_to(sys.prefix):
        yield f"rapt was imported from {rapt.__file__}, outside the environment"

    # Equal scores make each output the mean of the values that its query sees.
    q = np.zeros((1, 3, 1, 8), np.float32)
    v = np.array([2, 4, 9], np.float32).reshape(1, 3, 1, 1)
    for backend in (name for name in rapt.backends() if not name.startswith("cuda")):
        out = rapt.attention(q, q, v, causal=True, backend=backend).ravel()
        if not np.allclose(out, [2, 3, 5]):
            yield f"{backend} gives {out} in place of [2, 3, 5]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sdist", type=Path)
    parser.add_argument("wheel", type=Path)
    arguments = parser.parse_args()

    for archive in (arguments.sdist, arguments.wheel):
        print(f"{archive.name}: {archive.stat().st_size / 1e6:.2f} MB")
    faults = [*archive_faults(arguments.sdist, arguments.wheel), *environment_faults()]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
