"""Facts about the host that need no help from the native library."""

import contextlib
import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path


def package_version(*distributions: str) -> str | None:
    """The version of the first of these that is installed, found without importing it."""
    for distribution in distributions:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def processor_name() -> str:
    """The processor's brand name, or its architecture where the system gives none."""
    try:
        name = _macos_processor_name() if sys.platform == "darwin" else _linux_processor_name()
    except (OSError, subprocess.CalledProcessError):
        name = ""
    return name or platform.machine()


def memory_bytes() -> int:
    """The physical memory, or a container's allowance if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # The file holds "max" where there is no limit.
        return physical


def cache_bytes() -> int:
    """All of the processor's caches together, or 64 MiB where the system does not tell."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            # Each CPU lists the caches that it shares with others too.
            identity = cache.name, (cache / "shared_cpu_list").read_text()
            sizes[identity] = int((cache / "size").read_text().strip().removesuffix("K")) * 1024
    return sum(sizes.values()) or 64 * 2**20


def _linux_processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == "model name":
            return value.strip()
    return ""


def _macos_processor_name() -> str:
    command = ["sysctl", "-n", "machdep.cpu.brand_string"]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout.strip()
