"""The machine's NVIDIA GPUs. Nothing here runs until a GPU is used or asked about."""

import functools
import os
import sys
from dataclasses import dataclass

from rapt import _native

# Where NVIDIA's wheels put NVRTC, by CUDA's major version, newest first.
_WHEEL_FOLDERS = {"13": "nvidia/cu13/lib", "12": "nvidia/cuda_nvrtc/lib"}


@dataclass(frozen=True)
class Library:
    path: str
    version: str


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    architecture: int
    """80 for sm_80."""
    memory_bytes: int
    multiprocessors: int
    shared_bytes_per_block: int
    obstacle: str | None
    """Why no kernel can be built for it. None if one can."""


@dataclass(frozen=True)
class Report:
    driver: Library | None
    """Its version is the newest CUDA that it serves."""
    nvrtc: Library | None
    gpus: list[Gpu]
    kernel_cache: str | None
    obstacle: str | None
    """Why the machine can run no kernel. None if it can."""


def nvrtc_folders() -> list[str]:
    """PyTorch's major version comes first, since that one is known to suit the machine."""
    torchs = getattr(sys.modules.get("torch.version"), "cuda", None) or ""
    majors = sorted(_WHEEL_FOLDERS, key=lambda major: major != torchs.partition(".")[0])
    folders = (os.path.join(root, _WHEEL_FOLDERS[major]) for major in majors for root in _roots())
    return [folder for folder in folders if os.path.isdir(folder)]


def _roots() -> list[str]:
    """A relative entry would have a library loaded from wherever the program was started."""
    return [root for root in sys.path if isinstance(root, str) and os.path.isabs(root)]


@functools.cache
def prepare() -> None:
    """Comes before whatever may make C++ look for NVRTC. It loads nothing."""
    _native.set_nvrtc_folders([os.fsencode(folder) for folder in nvrtc_folders()])


def report() -> Report:
    """It starts the driver, if there is one, but makes no context."""
    prepare()
    driver, nvrtc, gpus, kernel_cache, obstacle = _native.cuda_report()
    return Report(
        driver=None if driver is None else Library(*driver),
        nvrtc=None if nvrtc is None else Library(*nvrtc),
        gpus=[Gpu(*gpu) for gpu in gpus],
        kernel_cache=kernel_cache,
        obstacle=obstacle,
    )


@functools.cache
def can_serve(index: int | None) -> bool:
    """Whether Rapt can run on that GPU or, for None, on every one."""
    machine = report()
    gpus = [gpu for gpu in machine.gpus if index in (None, gpu.index)]
    return machine.obstacle is None and bool(gpus) and all(gpu.obstacle is None for gpu in gpus)


def check() -> None:
    """Wait for the GPUs that Rapt has used, and raise the first fault that a kernel has found.

    The host reads no array that lies on a GPU. So kernels check the offsets, lengths, pages, slots,
    scales and table reads, and the call that was at fault has returned by then. A later call on
    that GPU raises the fault too, without waiting. With RAPT_DEBUG=1 each call waits and raises
    its own. If no GPU has been used, this does nothing.
    """
    _native.check()
