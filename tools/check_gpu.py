"""Builds Rapt and checks it on a real GPU, offline. A check that cannot run is a failure."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from on_gpu import ROOT
from on_gpu.stages import BUILD_PACKAGES, GOOGLETEST, OFFLINE, STAGES, CannotContinueError, Check
from on_gpu.steps import Runner

# With these set, the tests would pass on a stand-in or on another back end, or would run a part.
_MISLEADING = ("RAPT_CUDA_DRIVER", "RAPT_NVRTC", "RAPT_BACKEND", "RAPT_DEBUG", "RAPT_TEST_SLICE")


def prepare(googletest: Path) -> int:
    """Gathers what a bare machine lacks: GoogleTest, and the packages that the build requires."""
    import tomllib  # Python 3.10 lacks it, and can still run every stage.

    if not (googletest / "CMakeLists.txt").is_file():
        sys.exit(
            f"check-gpu: {googletest} does not hold GoogleTest's sources. Name their folder with "
            "--googletest, or install them: sudo apt-get install googletest"
        )
    shutil.rmtree(OFFLINE, ignore_errors=True)
    shutil.copytree(googletest, GOOGLETEST, ignore=shutil.ignore_patterns(".git"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    # They are pure Python, so they suit the other machine's interpreter too.
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    command += ["--target", str(BUILD_PACKAGES), *project["build-system"]["requires"]]
    if status := subprocess.run(command, check=False).returncode:
        return status
    print(f"Take {OFFLINE.relative_to(ROOT)} along with the checkout.")
    return 0


def environment_for(build: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _MISLEADING}
    toolkit = Path(inherited.get("CUDA_HOME", "/usr/local/cuda"))
    programs = (Path(sys.executable).parent, inherited.get("PATH"), toolkit / "bin")
    modules = (ROOT / "python", inherited.get("PYTHONPATH"))
    return inherited | {
        "PATH": os.pathsep.join(str(folder) for folder in programs if folder),
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in modules if folder),
        "PYTHONUNBUFFERED": "1",
        "RAPT_CACHE_DIR": str(build / "kernel-cache"),
        # Each process that imports JAX would otherwise take most of the GPU's memory.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    stages = "".join(f"  {name:<16}{stage.__doc__}\n" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        prog="check-gpu.sh",
        description=__doc__,
        epilog=f"stages:\n{stages}\n'prepare' runs alone and beforehand, on a connected machine.\n"
        f"{prepare.__doc__}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="the stages to run, in order (default: all)")
    add("--build", type=Path, default=ROOT / "build/gpu", help="the folder that stages share")
    add("--logs", type=Path, help="the folder to add the logs to (default: logs in --build)")
    add("--seconds", type=int, default=470, help="the limit of each stage (default: %(default)s)")
    add("--rehearse", action="store_true", help="run small, on the stand-in driver and the CPU")
    add("--googletest", type=Path, default="/usr/src/googletest", help="the sources to prepare")
    arguments = parser.parse_intermixed_args(argv)
    for name in arguments.stages:
        if name not in STAGES and arguments.stages != ["prepare"]:
            parser.error(f"a stage is '{name}'; expected any of {', '.join(STAGES)}")
    if arguments.seconds < 1:
        parser.error(f"--seconds is {arguments.seconds}; expected at least 1")
    arguments.build = arguments.build.resolve()
    arguments.logs = (arguments.logs or arguments.build / "logs").resolve()
    try:
        arguments.logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write logs to {arguments.logs}: {error.strerror}")
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if arguments.stages == ["prepare"]:
        return prepare(arguments.googletest)
    runner = Runner(arguments.logs, environment_for(arguments.build))
    check = Check(runner, arguments.build, arguments.rehearse)
    failed = []
    for name in arguments.stages or STAGES:
        runner.begin(f"rehearsed-{name}" if arguments.rehearse else name, arguments.seconds)
        earlier_failures = runner.failures
        try:
            STAGES[name](check)
        except CannotContinueError:
            runner.record("rest", "it needs the step that failed")
        if runner.failures > earlier_failures:
            failed.append(name)
    verdict = f"FAILED: {', '.join(failed)}" if failed else "Every stage passed"
    print(f"\n{verdict}. The logs are in {arguments.logs}.")
    return 1 if failed else 0


if __name__ == "__main__":
    # As an exception, the signal lets the runner end the steps that are running.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
