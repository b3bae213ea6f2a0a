"""`tools/check-gpu.sh` on a machine of scripted programs, and its slice of calls on the CPU."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import rapt
from support.processes import DEADLINE_SECONDS

TOOLS = Path(__file__).parents[2] / "tools"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script needs GNU's tools")

# Each program prints how it was called, and then follows the test's rules.
PROGRAM = """#!/bin/sh
call="$(basename "$0") $*"
echo "$call; driver: ${{RAPT_CUDA_DRIVER:-real}}"
case $call in
{rules}
*"--target rapt_cuda_kernel_tests") mkdir -p "$2" && cp "$0" "$2/rapt_cuda_kernel_tests" ;;
esac
"""


@pytest.fixture
def check(tmp_path):
    """Gives the exit status, and the result of each step that did not pass."""

    def run(*rules, **variables):
        for name in ("python3", "cmake", "compute-sanitizer"):
            (tmp_path / name).write_text(PROGRAM.format(rules="".join(f"{x} ;;\n" for x in rules)))
            (tmp_path / name).chmod(0o755)
        path = f"{tmp_path}:{os.environ['PATH']}"
        finished = subprocess.run(
            [TOOLS / "check-gpu.sh", tmp_path / "logs"],
            env={"PATH": path, "TMPDIR": tmp_path, "OMP_NUM_THREADS": "2"} | variables,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
            check=False,
        )
        assert finished.stderr == ""
        assert not list(tmp_path.glob("tmp.*")), "it left its work behind"
        lines = (tmp_path / "logs/summary.txt").read_text().splitlines()[2:-2]
        results = dict(line.split()[:2] for line in lines)
        return finished.returncode, {name: x for name, x in results.items() if x != "passed"}

    return run


def test_each_check_runs_on_the_real_driver_and_leaves_one_log(check, tmp_path):
    assert check(RAPT_CUDA_DRIVER="stand-in.so") == (0, {})
    logs = {file.stem: file.read_text() for file in (tmp_path / "logs").iterdir()}
    assert " ".join(sorted(logs)) == "bench build doctor kernels pytest sanitizer summary"
    assert "rapt_cuda_kernel_tests --gtest_brief=1; driver: real" in logs["kernels"]
    assert "tests/python/gpu; driver: real" in logs["pytest"]
    assert logs["sanitizer"].count("compute-sanitizer --tool") == 4


def test_a_failure_fails_the_run_and_stops_no_other_check(check, tmp_path):
    failures = {"sanitizer:racecheck": "FAILED", "bench:small": "FAILED"}
    assert check("*racecheck*) exit 1", '*"backward forward") exit 1') == (1, failures)
    assert "=== bench:large-fp16" in (tmp_path / "logs/bench.log").read_text()


def test_missing_tools_are_named_and_fail_nothing(check):
    status, results = check(
        '*"import pytest" | *scikit_build_core) exit 1',
        '*RAPT_CUDA_TESTS*) echo "The C++ tests need GoogleTest"; exit 1',
        '*initcheck*) echo "Error: Device not supported"; exit 1',
    )
    names = ("build:wheel", "kernels", "pytest", "sanitizer:initcheck")
    assert (status, results) == (0, dict.fromkeys(names, "skipped"))


@pytest.mark.parametrize(
    ("words", "step"), [("finds no GPU", "doctor:gpu"), ("no CUDA back end", "doctor:backends")]
)
def test_without_a_gpu_no_check_runs(check, tmp_path, words, step):
    assert check(f'*"{words}"*) exit 1') == (1, {step: "FAILED"})
    assert not (tmp_path / "logs/pytest.log").exists()


def test_a_hang_is_ended_at_the_time_limit(check):
    status, results = check('*"finds no GPU"*) exec sleep 1000', TIME_LIMIT="2")
    assert (status, results) == (1, {"doctor:gpu": "FAILED"})


def test_the_slice_passes_right_results_and_names_wrong_ones(monkeypatch):
    faults = runpy.run_path(str(TOOLS / "gpu_slice.py"))["faults"]
    merge, signs = rapt.merge, iter([1, -1])
    monkeypatch.setattr(rapt, "merge", lambda *parts: [merge(*parts)[0] * next(signs)])
    (fault,) = faults("cpu", ["cpu-generic"])
    assert fault.startswith("merged on cpu-generic: result 0 is off by")
