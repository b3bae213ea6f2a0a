"""Rapt needs little of a machine, and says how to install what is missing."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rapt import _native

ROOT = Path(__file__).parents[3]
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def make(tmp_path):
    """Runs a target on a machine that has only the named programs, and a Python altered at will."""

    def run(target, *, programs=("apt-get", "c++"), python_setup="", **variables):
        for program in programs:
            (tmp_path / program).symlink_to(shutil.which("true"))
        (tmp_path / "sitecustomize.py").write_text(f"import sys, sysconfig\n{python_setup}")
        variables = {"PYTHON": sys.executable, "VENV": tmp_path / "venv", "JOBS": 1} | variables
        result = subprocess.run(
            [shutil.which("make"), target, *(f"{name}={to}" for name, to in variables.items())],
            cwd=ROOT,
            env={"PATH": str(tmp_path), "PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode != 0
        assert not (tmp_path / "venv").exists(), "it went on to make the environment"
        return [line for line in result.stderr.splitlines() if not line.startswith("make")]

    return run


@pytest.mark.parametrize("target", ["demo", "test"])
def test_one_run_names_all_that_is_missing(make, target):
    messages = make(
        target,
        programs=["apt-get"],
        python_setup="sys.modules['ensurepip'] = None; sysconfig.get_path = lambda _: '/nowhere'",
    )
    assert [message.split(" is missing. Install it with: ") for message in messages] == [
        ["Python's venv module", f"sudo apt-get install python{PYTHON_VERSION}-venv"],
        ["Python's header Python.h", f"sudo apt-get install python{PYTHON_VERSION}-dev"],
        ["A C++ compiler", "sudo apt-get install g++"],
    ]


@pytest.mark.parametrize(
    ("programs", "advice"),
    [(["dnf"], "sudo dnf install gcc-c++"), ([], "your system's equivalent of Debian's g++")],
)
def test_the_advice_fits_the_package_manager(make, programs, advice):
    (message,) = make("test", programs=programs)
    assert message.endswith(advice)


def test_a_missing_compiler_in_cxx_is_named(make):
    (message,) = make("demo", CXX="g++-99")
    assert "CXX names (g++-99) is missing" in message


def test_a_missing_python_is_named(make):
    (message,) = make("demo", PYTHON="python9")
    assert message.startswith("Python (python9) is missing. Install it with: sudo apt-get install")


def test_an_old_python_is_refused(make):
    (message,) = make("demo", python_setup="sys.version_info = (3, 9, 18)")
    assert re.match(r"Rapt needs Python 3\.10 or newer, but .* is 3\.9\.", message)


def test_the_arm_tests_name_their_cross_compiler_and_emulator(make):
    packages = [message.split()[-1] for message in make("test-arm")]
    assert packages == ["g++-aarch64-linux-gnu", "qemu-user"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
class TestTheModuleLinksNoPyTorchCudaOrOpenMP:
    @staticmethod
    def read_elf(*options):
        return subprocess.check_output(["readelf", "--wide", *options, _native.__file__], text=True)

    def test_it_needs_only_the_c_and_cxx_runtimes(self):
        needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", self.read_elf("--dynamic")))
        runtimes = r"ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+(abi)?|unwind)"
        assert "libc" in needed
        assert {name for name in needed if not re.fullmatch(runtimes, name)} == set()

    def test_it_expects_none_of_their_symbols_from_the_process(self):
        undefined = re.findall(r" UND (\S+)", self.read_elf("--dyn-syms"))
        foreign = r"GOMP_|omp_|__kmpc_|cu[A-Z]|cuda|nvrtc|aoti_|_ZNK?(2at|3c10|5torch)"
        assert any(name.startswith("Py") for name in undefined)
        assert [name for name in undefined if re.match(foreign, name)] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads an ELF file")
def test_the_module_exports_only_its_entry_point():
    command = ["nm", "--dynamic", "--defined-only", _native.__file__]
    symbols = subprocess.check_output(command, text=True).splitlines()
    assert [line.split()[-1] for line in symbols] == ["PyInit__native"]
