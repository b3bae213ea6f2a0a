"""`rapt doctor`: what is installed, what the machine can run, and what a call would use."""

import argparse
import importlib
import json
import os
import platform
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

import rapt
from rapt import _cuda
from rapt._api.backends import unfused_obstacle
from rapt._cli import machine as _machine
from rapt._cli import system
from rapt._cli.arguments import Subparsers
from rapt._cli.text import columns, one_line, section
from rapt._torch import UNFUSED

# Each package with the distributions that provide it.
_PACKAGES = {
    "numpy": ("numpy",),
    "torch": ("torch",),
    "transformers": ("transformers",),
    "ml_dtypes": ("ml_dtypes",),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "openvino": ("openvino",),
}


@dataclass(frozen=True)
class Processor:
    name: str
    architecture: str
    features: list[str]
    usable_cpus: int


@dataclass(frozen=True)
class Choice:
    """What a plain fp32 call on the CPU meets: a back end and the reason for it, or an error."""

    override: str | None  # The value of RAPT_BACKEND.
    backend: str | None = None
    reason: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str | None]
    processor: Processor
    threads: _machine.ThreadReport
    cuda: _cuda.Report
    backends: list[_machine.BackendReport]
    choice: Choice
    problems: list[str]


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="explain this installation and this machine",
        description="Report versions, the processor, threads, GPUs, back ends and their "
        "self-checks. The exit status is 1 if there is a problem.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    diagnosis = _diagnose()
    print(json.dumps(asdict(diagnosis), indent=2) if arguments.json else _render(diagnosis))
    return 1 if diagnosis.problems else 0


def _diagnose() -> Diagnosis:
    backends = _machine.backend_reports()
    choice = _try_a_call()
    cuda = _cuda.report()
    return Diagnosis(
        versions=_versions(),
        processor=Processor(
            name=system.processor_name(),
            architecture=platform.machine(),
            features=_machine.cpu_features(),
            usable_cpus=_machine.usable_cpus(),
        ),
        threads=_machine.thread_report(),
        cuda=cuda,
        backends=backends,
        choice=choice,
        problems=[*_problems(backends, choice), *_cuda_problems(cuda)],
    )


def _versions() -> dict[str, str | None]:
    return {
        "rapt": rapt.__version__,
        "compiler": _machine.compiler(),
        "python": platform.python_version(),
        "system": platform.platform(),
        **{name: system.package_version(*sources) for name, sources in _PACKAGES.items()},
    }


def _try_a_call() -> Choice:
    override = os.environ.get("RAPT_BACKEND")
    array: Any = np.ones((1, 16, 1, 16), np.float32)
    if override == UNFUSED and not unfused_obstacle():
        array = importlib.import_module("torch").from_numpy(array)
    try:
        rapt.attention(array, array, array)
        explanation = rapt.explain(array, array, array)
    except rapt.Error as error:
        return Choice(override, error=one_line(error))
    return Choice(override, explanation.backend, explanation.reason)


def _problems(backends: list[_machine.BackendReport], choice: Choice) -> list[str]:
    problems = [
        f"{backend.name} failed its {family} self-check: {failure}"
        for backend in backends
        for family, failure in backend.self_checks.items()
        if failure is not None
    ]
    if choice.error is not None:
        problems.append(f"A plain call fails: {choice.error}")
    return problems


def _cuda_problems(cuda: _cuda.Report) -> list[str]:
    """A machine without a GPU has none."""
    if cuda.gpus and cuda.obstacle is not None:
        return [f"No GPU can be used: {cuda.obstacle}"]
    return [f"cuda:{gpu.index} cannot be used: {gpu.obstacle}" for gpu in cuda.gpus if gpu.obstacle]


def _render(diagnosis: Diagnosis) -> str:
    processor, threads, choice = diagnosis.processor, diagnosis.threads, diagnosis.choice
    sections = {
        "Versions": [
            (name, version or "not installed") for name, version in diagnosis.versions.items()
        ],
        "Processor": [
            ("name", processor.name),
            ("architecture", processor.architecture),
            ("features", " ".join(processor.features) or "none that Rapt uses"),
            ("usable CPUs", str(processor.usable_cpus)),
        ],
        "Threads": [
            ("count", str(threads.count)),
            ("source", threads.source),
            ("pool", threads.pool),
        ],
        "CUDA": _cuda_rows(diagnosis.cuda),
        "Back ends": [(backend.name, _describe(backend)) for backend in diagnosis.backends],
        "A plain call": [
            ("RAPT_BACKEND", "not set" if choice.override is None else repr(choice.override)),
            ("back end", "none" if choice.error else f"{choice.backend}: {choice.reason}"),
        ],
    }
    verdict = section("Problems", diagnosis.problems) if diagnosis.problems else "No problem found."
    return "\n\n".join(
        [*(section(name, columns(rows)) for name, rows in sections.items()), verdict]
    )


def _cuda_rows(cuda: _cuda.Report) -> list[tuple[str, str]]:
    driver, nvrtc = cuda.driver, cuda.nvrtc
    gpus = [(f"cuda:{gpu.index}", _describe_gpu(gpu)) for gpu in cuda.gpus]
    return [
        ("driver", "not found" if driver is None else f"for CUDA {driver.version} ({driver.path})"),
        ("NVRTC", "not found" if nvrtc is None else f"{nvrtc.version} ({nvrtc.path})"),
        *(gpus or [("GPUs", "none")]),
        ("kernel cache", cuda.kernel_cache or "none"),
    ]


def _describe_gpu(gpu: _cuda.Gpu) -> str:
    return (
        f"{gpu.name}, sm_{gpu.architecture}, {gpu.memory_bytes / 2**30:.1f} GiB, "
        f"{gpu.multiprocessors} multiprocessors, "
        f"{gpu.shared_bytes_per_block // 1024} KiB of shared memory for a block"
    )


def _describe(backend: _machine.BackendReport) -> str:
    parts = ["can run" if backend.obstacle is None else f"cannot run: {backend.obstacle}"]
    for reason in dict.fromkeys(backend.only_when_named.values()):
        passes = (name for name, why in backend.only_when_named.items() if why == reason)
        parts.append(f"{', '.join(passes)}: {reason}")
    passed = [family for family, failure in backend.self_checks.items() if failure is None]
    failed = [family for family in backend.self_checks if family not in passed]
    for outcome, families in (("passed", passed), ("FAILED", failed)):
        if families:
            parts.append(f"self-checks {outcome}: {', '.join(families)}")
    return "; ".join(parts)
