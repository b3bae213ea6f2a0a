"""Checks that a source distribution and its wheel hold all that they should, and nothing else."""

import argparse
import re
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LARGEST_WHEEL_BYTES = 10_000_000
SDIST_FILE = re.compile(
    r"LICENSE|Makefile|PKG-INFO|\.gitignore|src/cuda/device/utility/cstdint"
    r"|src/cuda/plan/(proved|tiling_table)\.txt|tests/python/fixtures/[\w-]+\.(pickle|pt)"
    r"|tests/python/compat/imported_names\.txt"
    r"|(\w+/)*(CMakeLists\.txt|\.clang-\w+|[\w-]+\.(cmake|cpp|hpp|md|py|pyi|sh|svg|toml|typed))"
)
WHEEL_FILE = re.compile(r"rapt/([\w/]+\.(py|pyi|typed)|_native\.[\w-]+\.so)|[^/]+\.dist-info/.+")


def files_to_ship() -> set[str]:
    """Those under version control, but for CI's. None are known outside a checkout."""
    if not (ROOT / ".git").exists():
        return set()
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    return {
        name for name in names if (ROOT / name).is_file() and not re.match(r"\.(ci|github)/", name)
    }


def faults(sdist: Path, wheel: Path) -> Iterator[str]:
    with tarfile.open(sdist) as archive:
        sources = {member.name.partition("/")[2] for member in archive if member.isfile()}
    with zipfile.ZipFile(wheel) as package:
        packaged = {entry.filename for entry in package.infolist() if not entry.is_dir()}
    modules = {name.removeprefix("python/") for name in sources if name.startswith("python/")}

    for path, held, allowed, required in (
        (sdist, sources, SDIST_FILE, files_to_ship()),
        (wheel, packaged, WHEEL_FILE, modules),
    ):
        for name in sorted(held):
            if not allowed.fullmatch(name):
                yield f"{path.name} holds the stray file {name}"
        for name in sorted(required - held):
            yield f"{path.name} lacks {name}"
    if not any(name.endswith(".dist-info/licenses/LICENSE") for name in packaged):
        yield f"{wheel.name} lacks the licence"
    if wheel.stat().st_size > LARGEST_WHEEL_BYTES:
        yield f"{wheel.name} is larger than {LARGEST_WHEEL_BYTES} bytes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sdist", type=Path)
    parser.add_argument("wheel", type=Path)
    arguments = parser.parse_args()

    for archive in (arguments.sdist, arguments.wheel):
        print(f"{archive.name}: {archive.stat().st_size / 1e6:.2f} MB")
    if found := list(faults(arguments.sdist, arguments.wheel)):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
