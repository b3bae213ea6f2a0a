"""The stages of `tools/check-gpu.sh`. Each builds what it needs, and so can run alone.

A rehearsal needs no GPU. Where a command takes PyTorch's CUDA tensors it runs on the CPU, or its
tests are only collected; every other command runs on the stand-in driver.
"""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from on_gpu import ROOT, stand_in_settings
from on_gpu.proofs import PASSES, Ledger
from on_gpu.steps import Runner, Step

# What `prepare` gathers on a connected machine.
OFFLINE = ROOT / "build/offline"
GOOGLETEST = OFFLINE / "googletest"
BUILD_PACKAGES = OFFLINE / "packages"

PYTHON = sys.executable
CORES = len(os.sched_getaffinity(0))
# Processes that share the GPU take turns on it, but most of a test's time goes to compiling.
WORKERS = max(CORES * 3 // 4, 1)

GPU_TESTS = ROOT / "tests/python/gpu"
OTHER_ARRAYS = GPU_TESTS / "test_gpu_other_arrays.py"
HOPPER_TESTS = GPU_TESTS / "test_gpu_hopper.py"
HOPPER_FILTER = "*sm90*:Hopper.*"  # Of the C++ tests. A trap would end the others in its process.
PROBES = (
    "Assembler",
    "OneBox",
    "Products",
    "StoredMatrices",
    "Election",
    "Ring",
    "Turns",
    "Additions",
)
HOPPER_KERNELS = {
    "forward": ("forward", "decode_wide"),
    "backward": ("all_gradients", "query_gradients", "key_gradients"),
}
# These run each test on every back end that the processor has.
BACKEND_TESTS = ("cached", "dropout", "gradients", "masking", "numerics", "packed", "same_bits")
SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")
# With this warning, a call that named cuda-sm90 has run the kernels of cuda-sm80.
FALLBACK = "NVRTC has serialised"
# The time that the sweep leaves for its last children, and for writing its winners.
SWEEP_MARGIN_SECONDS = 15

_FIND_GPU = """
import sys, torch
print("Python", sys.version.split()[0], "and PyTorch", torch.__version__)
if not torch.cuda.is_available():
    sys.exit("PyTorch finds no GPU.")
print(torch.cuda.get_device_properties(0))
"""
# Another installation could hide the one under test, and tests skip a back end that is absent.
_FIND_BACKEND = """
import pathlib, sys, rapt
folder, backend = sys.argv[1:]
print(rapt.__file__, "has", *rapt.backends())
if not pathlib.Path(rapt.__file__).is_relative_to(folder):
    sys.exit(f"That is not the Rapt in {folder}.")
if backend not in rapt.backends():
    sys.exit(f"{backend} cannot run here.")
"""
_WRITE_SUBJECT = """
import json, pathlib, sys
from rapt import _cuda, _native
path, *passes = sys.argv[1:]
report = _cuda.report()
machine = f"{report.gpus[0].name}, driver for CUDA {report.driver.version}"
subject = {name: _native.proof_row(name) for name in passes}
subject["machine"] = f"{machine}, NVRTC {report.nvrtc.version}"
pathlib.Path(path).write_text(json.dumps(subject))
"""


class CannotContinueError(Exception):
    """A step that the rest of its stage needs has failed."""


@dataclass
class Check:
    runner: Runner
    build: Path
    is_rehearsal: bool

    def __post_init__(self) -> None:
        self._done: set[str] = set()
        self._ledger = Ledger(self.build / "proofs", self.runner.logs / "proved.txt")

    def require(self, step: Step) -> None:
        if not self.runner.run(step):
            raise CannotContinueError

    def compile(self, *targets: str, has_tests: bool = True) -> None:
        """Only the tests ask for GoogleTest and cuda.h, so the other stages run without them."""
        if self._done.issuperset(targets):
            return
        configure = ["cmake", "-S", ".", "-B", str(self.build), "-G", "Ninja"]
        configure += ["-DRAPT_PYTHON=ON", f"-DPython_EXECUTABLE={PYTHON}", "-DRAPT_JOIN_SOURCES=ON"]
        configure += [f"-DRAPT_{x}={'ON' if has_tests else 'OFF'}" for x in ("TESTS", "CUDA_TESTS")]
        if has_tests and GOOGLETEST.exists():
            configure.append(f"-DRAPT_GOOGLETEST_SOURCE={GOOGLETEST}")
        configure += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        self.require(Step("configure", configure, {"PYTHONPATH": str(BUILD_PACKAGES)}))
        self.require(Step("compile", ["cmake", "--build", self.build, "--target", *targets]))
        self._done.update(targets)

    def stand_in(self) -> Path:
        self.compile("rapt_stand_in")
        return self.build / "tests/cuda/stand_in/librapt_stand_in.so"

    def driver(self) -> dict[str, str]:
        """The settings of a command that reaches a GPU without PyTorch."""
        return stand_in_settings(self.stand_in()) if self.is_rehearsal else {}

    def program_settings(self) -> dict[str, str]:
        """A C++ program does not look for NVRTC among Python's packages, but CMake has."""
        cache = (self.build / "CMakeCache.txt").read_text(encoding="utf-8")
        nvrtc = re.search(r"(?m)^RAPT_NVRTC_LIBRARY:\w+=(/.+)", cache)
        return {"RAPT_NVRTC": nvrtc[1]} if nvrtc else {}

    def module(self) -> None:
        if "module" in self._done:
            return
        self.compile("_native", has_tests=self.is_rehearsal)
        folder = self.build / "src/python"
        self.require(Step("install", ["cmake", "--install", folder, "--prefix", ROOT / "python"]))
        self._done.add("module")

    def gpu(self) -> None:
        """Builds the module, and makes sure that both PyTorch and Rapt can use the GPU."""
        if "gpu" in self._done:
            return
        if not self.is_rehearsal:
            self.require(Step("find-gpu", [PYTHON, "-c", _FIND_GPU], seconds=60, is_shown=True))
        self.module()
        self.require(_find_backend(ROOT / "python", "cuda-sm80", self.driver()))
        self._done.add("gpu")

    def hopper(self) -> None:
        """Makes sure that cuda-sm90 can run, and finds what its stages would prove."""
        if "hopper" in self._done:
            return
        self.gpu()
        self.require(_find_backend(ROOT / "python", "cuda-sm90", self.driver()))
        command: list[str | Path] = [PYTHON, "-c", _WRITE_SUBJECT, self._ledger.subject, *PASSES]
        self.require(Step("find-digests", command, self.driver(), seconds=60))
        self._done.add("hopper")

    def prove(self, stage: str, passes: Sequence[str], *steps: Step) -> bool:
        """Runs a stage's steps for these passes. A rehearsal proves nothing."""
        has_passed = self.runner.run(*steps)
        if not self.is_rehearsal:
            self._ledger.record(stage, passes, has_passed)
        return has_passed

    def prove_each_pass(self, stage: str, steps_of: Callable[[str], Sequence[Step]]) -> None:
        """The forward pass gets half of the time. The backward pass needs it to be right."""
        self.hopper()
        for name, share in zip(PASSES, (0.5, 1), strict=True):
            steps = steps_of(name)
            seconds = share * self.runner.seconds_left()
            named = (replace(x, name=f"{name}-{x.name}", seconds=seconds) for x in steps)
            if not self.prove(stage, [name], *named) and name != PASSES[-1]:
                raise CannotContinueError

    def gpu_tests(self, files: Sequence[Path], workers: int) -> None:
        self.gpu()
        options = ["--collect-only"] if self.is_rehearsal else []
        self.runner.run(_pytest(files, workers, *options))

    def gpu_tool(self, name: str, *arguments: str | Path) -> list[str | Path]:
        rehearsal: list[str | Path] = ["--rehearse", self.stand_in()] if self.is_rehearsal else []
        return [PYTHON, ROOT / "tools" / name, *arguments, *rehearsal]

    def bench(self, name: str, seconds: float, works: str, shapes: str) -> None:
        """Each part has a process, so that one that fails leaves the others their figures."""
        self.gpu()
        arguments = f"--device cuda {shapes}"
        if self.is_rehearsal:
            variant = "--variant window" if "programmable" in shapes else ""
            arguments = f"--q-len 64 --no-peers --seconds 0.01 {variant}"
        self.runner.run(_bench(name, seconds, works, arguments))

    def sweep(self, family: str, *extras: str) -> None:
        self.gpu()
        folder = self.build / ("sweep-rehearsal" if self.is_rehearsal else "sweep")
        options = "--family", family, "--extras", *extras
        command = self.gpu_tool("sweep_tilings.py", "--folder", folder, *options)
        seconds = max(int(self.runner.seconds_left()) - SWEEP_MARGIN_SECONDS, 1)
        self.runner.run(Step("tilings", [*command, "--seconds", str(seconds)]))
        for file in folder.glob("*"):
            shutil.copy(file, self.runner.logs)


def _find_backend(folder: Path, backend: str, settings: dict[str, str]) -> Step:
    return Step(f"find-{backend}", [PYTHON, "-c", _FIND_BACKEND, folder, backend], settings, 60)


def _pytest(files: Sequence[Path], workers: int, *options: str) -> Step:
    command = [PYTHON, "-m", "pytest", "-p", "no:cacheprovider", "--verbose", "--durations", "10"]
    command += ["--numprocesses", str(workers), *options, *map(str, files)]
    return Step("pytest", command, {"OMP_NUM_THREADS": "2"}, must_not_print=r"\d+ skipped")


def _bench(name: str, seconds: float, works: str, arguments: str) -> Step:
    command = [PYTHON, "-m", "rapt", "bench", "--dtype", "bf16", *arguments.split()]
    command += [f"--work={work}" for work in works.split()]
    return Step(name, command, seconds=seconds, must_not_print=FALLBACK, is_shown=True)


def doctor(check: Check) -> None:
    """Builds the Python module and runs `rapt doctor`."""
    check.module()  # The report matters most when the GPU cannot be used, so it comes first.
    check.runner.run(
        Step("report", [PYTHON, "-m", "rapt", "doctor"], check.driver(), is_shown=True)
    )
    check.gpu()


def kernels(check: Check) -> None:
    """The C++ tests of the kernels, on the real driver."""
    # FloatSums is a test of the emulator's order of blocks.
    shards, long_sums = _kernel_tests(check, f"-FloatSums.*:{HOPPER_FILTER}", "LongSums.*-*sm90*")
    check.runner.run(*shards)
    check.runner.run(long_sums)


def tangents(check: Check) -> None:
    """Both tangent passes on every case of the C++ tests, each with several sets of tangents."""
    # A shard fails if it has no case.
    shards, _ = _kernel_tests(check, "TangentCases*-*sm90*", "", min(WORKERS, 14))
    whole = {"RAPT_TEST_MATRIX": "1"}
    check.runner.run(*(replace(x, settings={**x.settings, **whole}) for x in shards))


def _kernel_tests(
    check: Check, tests: str, long_tests: str, workers: int = WORKERS
) -> tuple[list[Step], Step]:
    """The shards of the tests that one filter names, and the longest sums that another does."""
    check.compile("rapt_cuda_kernel_tests")
    program = check.build / "tests/cuda/kernels/rapt_cuda_kernel_tests"
    settings = check.program_settings() | check.driver() | {"GTEST_FILTER": tests}
    # A rehearsal runs the first few of many shards, since the emulator is slow.
    settings["GTEST_TOTAL_SHARDS"] = str(100 if check.is_rehearsal else workers)
    shards = [
        Step(
            f"shard-{shard}",
            [program],
            settings | {"GTEST_SHARD_INDEX": str(shard)},
            must_print=r"PASSED  \] [1-9]",
            must_not_print=rf"\[  SKIPPED \]|{FALLBACK}",
        )
        for shard in range(workers)
    ]
    # The emulator only models how tensor cores round, so the longest sums are tried here too.
    longest = {"GTEST_TOTAL_SHARDS": "1", "GTEST_SHARD_INDEX": "0", "GTEST_FILTER": long_tests}
    if not check.is_rehearsal:
        longest["RAPT_TEST_MATRIX"] = "1"
    return shards, Step("long-sums", [program], settings | longest, must_print=r"PASSED  \] [1-9]")


def pytorch(check: Check) -> None:
    """The Python tests of CUDA tensors, streams, graphs and the drop-ins."""
    check.gpu_tests(
        sorted(set(GPU_TESTS.glob("test_*.py")) - {OTHER_ARRAYS, HOPPER_TESTS}), WORKERS
    )


def arrays(check: Check) -> None:
    """The Python tests of CuPy's and JAX's arrays."""
    check.gpu_tests([OTHER_ARRAYS], min(WORKERS, 4))


def demo(check: Check) -> None:
    """The program of `make demo`, which must choose the tensor cores."""
    check.gpu()
    command = [PYTHON, "examples/demo.py"]
    if check.is_rehearsal:
        command += ["--prompt-tokens", "8", "--new-tokens", "2", "--rounds", "1"]
    backend = "cpu-" if check.is_rehearsal else "cuda-sm"
    check.runner.run(Step("demo", command, must_print=f"Back end +{backend}", is_shown=True))


def stress(check: Check) -> None:
    """Calls that fill the GPU, repeated, whose results must keep their bits."""
    check.gpu()
    check.runner.run(Step("bits", check.gpu_tool("gpu_stress.py")))


def sanitizer(check: Check) -> None:
    """A few calls of each kind under the four tools of compute-sanitizer."""
    check.gpu()
    check.runner.run(*_sanitized_slices(check))


def _sanitized_slices(check: Check, *arguments: str) -> list[Step]:
    # In PyTorch's pool every tensor would border on valid memory, and reuse written bytes.
    settings = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    shards = max(CORES // len(SANITIZERS), 1)
    calls = [[PYTHON, "tools/gpu_slice.py", "--shard", str(n), str(shards)] for n in range(shards)]
    if check.is_rehearsal:
        return [Step("calls", [*call, *arguments, "--device", "cpu"], settings) for call in calls]
    # Libraries probe the driver with calls that are meant to fail, so API errors are no finding.
    # Importing PyTorch may take longer than the tool would wait for the first call on the GPU.
    options = ["--error-exitcode", "1", "--report-api-errors", "no", "--launch-timeout", "0"]
    return [
        Step(
            f"{tool}-{shard}",
            ["compute-sanitizer", "--tool", tool, *options, *call, *arguments],
            settings,
            must_print="SUMMARY: 0 ",
            must_not_print=FALLBACK,
        )
        for tool in SANITIZERS
        for shard, call in enumerate(calls)
    ]


def bench(check: Check) -> None:
    """Both passes on large shapes beside cuDNN and flash, a paged cache, and first calls."""
    check.bench("large", 180, "forward backward", "large")
    check.bench("paged", 120, "paged", "large-decode")
    check.bench("first-call", 90, "first-call", "")


def bench_more(check: Check) -> None:
    """Small shapes, decoding, and functions beside FlexAttention."""
    check.bench("small", 120, "forward backward", "forward")
    check.bench("decode", 90, "forward", "decode")
    check.bench("functions", 240, "forward", "large-programmable")


def sweep(check: Check) -> None:
    """Compiles, checks and times every tiling of plain calls. A rerun resumes it."""
    check.sweep("sm80", "plain")


def sweep_more(check: Check) -> None:
    """The sweep of tilings for calls with masks, and for those with score terms."""
    check.sweep("sm80", "masks", "score_terms")


def probes(check: Check) -> None:
    """Hopper's features one by one: TMA, each form of wgmma, barriers and counters."""
    check.hopper()
    check.compile("rapt_cuda_probes")
    steps = (
        Step(
            suite,
            [check.build / "tests/cuda/probes/rapt_cuda_probes", f"--gtest_filter={suite}.*"],
            check.program_settings() | ({} if suite == "Assembler" else check.driver()),
            seconds=90,
            must_print=r"PASSED  \] [1-9]",
        )
        for suite in PROBES
    )
    check.prove("probes", PASSES, *steps)


def ladder(check: Check) -> None:
    """Calls on cuda-sm90 from one tile to the whole kernels, up to the first that fails."""
    check.prove_each_pass(
        "ladder", lambda name: [Step("rungs", check.gpu_tool("gpu_ladder.py", name), is_shown=True)]
    )


def sm90_kernels(check: Check) -> None:
    """The C++ tests of cuda-sm90. Most of them run both passes."""
    check.hopper()
    shards, long_sums = _kernel_tests(check, HOPPER_FILTER, "LongSums.*sm90*")
    check.prove("sm90-kernels", ["backward"], *shards, long_sums)


def sm90_pytorch(check: Check) -> None:
    """The Python tests of cuda-sm90."""
    options = ["--collect-only"] if check.is_rehearsal else []
    check.prove_each_pass(
        "sm90-pytorch", lambda name: [_pytest([HOPPER_TESTS], WORKERS, "-k", name, *options)]
    )


def sm90_sweep(check: Check) -> None:
    """The sweep of cuda-sm90's tiles, stages, registers, ping-pong and order of waits."""
    check.hopper()
    check.sweep("sm90", "plain")


def sm90_bench(check: Check) -> None:
    """Both passes of cuda-sm90 on large shapes, and eight new tokens on a cache."""
    check.hopper()
    check.bench("large", 240, "forward backward", "--backend cuda-sm90 large")
    drafts = "--q-len 8 --kv-len 8192 --batch 32 --heads 64 --kv-heads 8 --head-size 128"
    check.bench("drafts", 150, "forward paged", f"--backend cuda-sm90 {drafts}")


def sm90_stress(check: Check) -> None:
    """The stress of repeated bits, on cuda-sm90."""

    def steps_of(name: str) -> list[Step]:
        options = "--family", "sm90", "--kernels", *HOPPER_KERNELS[name]
        return [Step("bits", check.gpu_tool("gpu_stress.py", *options))]

    check.prove_each_pass("sm90-stress", steps_of)


def sm90_sanitizer(check: Check) -> None:
    """The calls under compute-sanitizer, on cuda-sm90."""
    backend = [] if check.is_rehearsal else ["--backend", "cuda-sm90"]
    check.prove_each_pass(
        "sm90-sanitizer",
        lambda name: _sanitized_slices(check, *backend, *["--no-grad"] * (name == "forward")),
    )


def wheel(check: Check) -> None:
    """Installs the package as a user does, with pip."""
    check.gpu()
    with tempfile.TemporaryDirectory() as folder:
        command = [PYTHON, "-m", "pip", "install", "--verbose", "--disable-pip-version-check"]
        command += ["--no-index", "--no-deps", "--no-build-isolation", "--target", folder, "."]
        check.require(Step("pip", command, {"PYTHONPATH": str(BUILD_PACKAGES)}))
        settings = check.driver() | {"PYTHONPATH": folder}
        check.runner.run(_find_backend(Path(folder), "cuda-sm80", settings))


def cpu(check: Check) -> None:
    """The C++ tests of the CPU's back ends, on every instruction set that the processor has."""
    check.compile("rapt_tests")
    command = ["ctest", "--test-dir", str(check.build), "--parallel", str(CORES)]
    command += ["--output-on-failure", "--no-tests=error", "-R", "^rapt_(tests|properties|stress)_"]
    check.runner.run(
        Step("ctest", command, {"RAPT_TEST_SLICE": "50"} if check.is_rehearsal else {})
    )


def amx(check: Check) -> None:
    """The Python tests and the benchmark on `cpu-amx`, which the processor must have."""
    check.module()
    backend = "cpu-generic" if check.is_rehearsal else "cpu-amx"
    check.require(_find_backend(ROOT / "python", backend, {}))
    files = [ROOT / f"tests/python/api/test_{name}.py" for name in BACKEND_TESTS]
    options = ["--collect-only"] if check.is_rehearsal else []
    check.runner.run(_pytest(files, WORKERS, "-k", backend, *options))
    shapes = "tiny --seconds 0.01" if check.is_rehearsal else "forward --seconds 2"
    check.runner.run(_bench("bench", 180, "forward", f"--backend {backend} --peer sdpa {shapes}"))


# In the order of their worth, for a machine that may be gone before the last has run.
STAGES: dict[str, Callable[[Check], None]] = {
    stage.__name__.replace("_", "-"): stage
    for stage in (
        *(doctor, kernels, pytorch, demo, bench),
        *(probes, ladder, sm90_pytorch, sm90_kernels),
        *(sm90_sweep, sm90_bench, sm90_stress, sm90_sanitizer),
        *(tangents, sweep, stress, sanitizer, arrays, bench_more, sweep_more, amx, cpu, wheel),
    )
}
