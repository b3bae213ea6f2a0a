"""Installs Rapt in each way that a user might, outside the checkout, and checks each result.

The ways are paired with the compilers and interpreters so that a few builds meet each of them. With
ccache on the PATH, the optimised library is compiled once for each compiler.
"""

import argparse
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / "tools"
COMPILERS = {"gcc": "g++", "clang": "clang++"}
# All that the build of the Python package may find beside the compiler and git.
PROGRAMS = ["ar", "as", "ld", "ranlib", "strip", "uname"]
SOURCE_BUILDS = [
    ("pip", "sdist", "gcc"),
    ("uv", "git", "gcc"),
    ("uv", "sdist", "clang"),
    ("pip", "git", "clang"),
]
# Sources and objects then have the same relative paths in every build, as ccache needs.
BUILD_FOLDER = "--config-settings=build-dir=build"


class Failure(Exception):
    pass


def find(program: str) -> str:
    if (path := shutil.which(program)) is None:
        raise Failure(f"{program} is not on the PATH")
    return path


class Workshop:
    """A temporary folder, with the packaging tools and the archives that they make."""

    def __init__(self, folder: Path, torch_site: str | None) -> None:
        self.folder = folder
        self.torch_site = torch_site
        self.bin = folder / "packager/bin"
        self.launcher = f"-DCMAKE_CXX_COMPILER_LAUNCHER={shutil.which('ccache') or ''}"
        unwanted = ("CMAKE_", "CXX", "PYTHONPATH", "VIRTUAL_ENV", "CCACHE_DEPEND")
        self.environment = {
            **{name: to for name, to in os.environ.items() if not name.startswith(unwanted)},
            "CCACHE_BASEDIR": str(folder),
            "CCACHE_NOHASHDIR": "1",
            "CMAKE_ARGS": self.launcher,
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "PIP_NO_CACHE_DIR": "1",  # Or pip would reuse a wheel that it had built from git.
            "TMPDIR": str(folder),
            "UV_CACHE_DIR": str(folder / "uv"),
        }

        self.run(sys.executable, "-m", "venv", self.bin.parent)
        self.run(self.bin / "pip", "install", "build", "cmake", "ninja", "uv")
        for compiler, name in COMPILERS.items():
            (folder / compiler).mkdir()
            for link, program in [("c++", name), *((each, each) for each in PROGRAMS)]:
                (folder / compiler / link).symlink_to(find(program))
            # Parts of git are shell scripts, which need the usual programs.
            git = shlex.join([find("env"), f"PATH={os.environ['PATH']}", find("git")])
            (folder / compiler / "git").write_text(f'#!/bin/sh\nexec {git} "$@"\n')
            (folder / compiler / "git").chmod(0o755)

    def run(self, *command: str | Path, **variables: str) -> str:
        result = subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            raise Failure(f"{' '.join(map(str, command))}\n{result.stdout}")
        return result.stdout

    def only(self, compiler: str) -> dict[str, str]:
        return {"PATH": str(self.folder / compiler)}

    @cached_property
    def sdist(self) -> Path:
        self.run(self.bin / "python", "-m", "build", "--sdist", "--outdir", "dist", ROOT)
        return next(self.folder.glob("dist/*.tar.gz"))

    @cached_property
    def wheel(self) -> Path:
        options = ["--no-deps", "--wheel-dir", "dist", BUILD_FOLDER]
        self.run(self.bin / "pip", "wheel", *options, self.sdist, **self.only("gcc"))
        return next(self.folder.glob("dist/*.whl"))

    @property
    def git(self) -> str:
        commit = self.run("git", "-C", ROOT, "rev-parse", "HEAD").strip()
        return f"git+{ROOT.as_uri()}@{commit}"

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def unpack(self) -> Path:
        source = self.new_folder()
        self.run("tar", "--extract", "--strip-components=1", "-f", self.sdist, "-C", source)
        return source


def check_archives(shop: Workshop) -> None:
    print(shop.run(sys.executable, TOOLS / "check_distribution.py", shop.sdist, shop.wheel), end="")


def check_package(shop: Workshop, installer: str, origin: str, compiler: str, base: str) -> None:
    home = shop.new_folder()
    python = home / "bin/python"
    install: list[str | Path]
    if installer == "pip":
        shop.run(base, "-m", "venv", home)
        install = [python, "-m", "pip", "install", BUILD_FOLDER]
    else:
        shop.run(shop.bin / "uv", "venv", "--python", base, home)
        install = [shop.bin / "uv", "pip", "install", "--python", python, BUILD_FOLDER]
    # A wheel must need no program at all.
    variables = {"PATH": str(home)} if origin == "wheel" else shop.only(compiler)
    shop.run(*install, getattr(shop, origin), **variables)

    (module,) = home.glob("lib/*/site-packages/rapt/_native.*.so")
    if (b"clang version" in module.read_bytes()) != (compiler == "clang"):
        raise Failure(f"{module} was not built by {compiler}")
    exports = shop.run("nm", "--dynamic", "--defined-only", "--format=just-symbols", module)
    if exports.split() != ["PyInit__native"]:
        raise Failure(f"{module} exports:\n{exports}")
    shop.run(python, TOOLS / "check_environment.py", "--bare")
    shop.run(home / "bin/rapt", "doctor")

    if shop.torch_site and base == sys.executable:
        (module.parents[1] / "torch.pth").write_text(shop.torch_site)
        for first in ("rapt", "torch"):
            shop.run(python, TOOLS / "check_shared_threads.py", first)
        print("PyTorch's threads are shared, whichever is imported first")


def check_find_package(shop: Workshop, compiler: str) -> None:
    source = shop.unpack()
    command = [source / "tools/check-library.sh", source / "build"]
    options = ["-GNinja", "-DRAPT_JOIN_SOURCES=ON", shop.launcher]
    print(shop.run(*command, *options, CXX=str(shop.folder / compiler / "c++")), end="")


def check_add_subdirectory(shop: Workshop, compiler: str) -> None:
    """A shared library without optimisation, where no inlining hides a stray or missing symbol."""
    source, build = shop.unpack(), shop.new_folder()
    options = ["-DBUILD_SHARED_LIBS=ON", "-DCMAKE_CXX_FLAGS=-O0", "-DRAPT_JOIN_SOURCES=ON"]
    options += [f"-DRAPT_SOURCE={source}", f"-DCMAKE_CXX_COMPILER={COMPILERS[compiler]}"]
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count())
    shop.run("cmake", "-S", source / "tests/install", "-B", build, "-G", "Ninja", *options)
    shop.run("cmake", "--build", build, "--parallel", jobs)
    shop.run("ctest", "--test-dir", build, "--output-on-failure", "--no-tests=error")


def cases(shop: Workshop, other_pythons: list[str]) -> Iterator[tuple[str, Callable[[], None]]]:
    yield "archives", partial(check_archives, shop)
    installs = [((installer, "wheel", "gcc"), sys.executable) for installer in ("pip", "uv")]
    installs += zip(SOURCE_BUILDS, itertools.cycle([*other_pythons, sys.executable]))
    for way, python in installs:
        version = shop.run(python, "--version").strip()
        yield f"{'-'.join(way)} ({version})", partial(check_package, shop, *way, python)
    yield "find_package-clang", partial(check_find_package, shop, "clang")
    yield "add_subdirectory-gcc", partial(check_add_subdirectory, shop, "gcc")


def passes(name: str, check: Callable[[], None]) -> bool:
    start = time.monotonic()
    try:
        check()
    except Failure as failure:
        print(f"{name}: FAILED\n{failure}", flush=True)
        return False
    print(f"{name}: passed in {time.monotonic() - start:.0f} s", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument(
        "--torch-site",
        type=os.path.abspath,
        help="a site-packages folder that has a PyTorch for this version of Python",
    )
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        help="another interpreter to build from source for; up to three may be named",
    )
    arguments = parser.parse_args()
    if len(arguments.python) >= len(SOURCE_BUILDS):
        parser.error("--python may be given at most three times")
    if arguments.torch_site is None:
        print("Without --torch-site, nothing is checked with PyTorch.")

    with tempfile.TemporaryDirectory() as folder:
        try:
            shop = Workshop(Path(folder), arguments.torch_site)
            results = [
                passes(name, check)
                for name, check in cases(shop, [os.path.abspath(find(p)) for p in arguments.python])
                if not arguments.names or any(part in name for part in arguments.names)
            ]
        except Failure as failure:
            sys.exit(str(failure))
    print(f"{sum(results)} of {len(results)} cases passed.")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
