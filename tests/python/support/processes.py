"""Looking at a process: a fresh interpreter, or this one's memory."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

# Only ends a hang; no test comes near it.
DEADLINE_SECONDS = 300

needs_procfs = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


def run_python(*sources, deadline_seconds=DEADLINE_SECONDS, **environment):
    """Runs the sources, one after another, in a new interpreter, and returns what it printed."""
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    finished = subprocess.run(
        [sys.executable, "-c", "\n".join(textwrap.dedent(source) for source in sources)],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=deadline_seconds,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()


def peak_growth_megabytes(action):
    """How far resident memory rises, at its highest, while `action` runs."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
    before = _peak_megabytes()
    action()
    return _peak_megabytes() - before


def _peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024
