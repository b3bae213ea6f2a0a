"""Measuring in a process that has done nothing else."""

import json
import os
import subprocess
import sys
from typing import Any

import rapt


def run_child(module: str, subject: str, request: dict[str, Any], settings: dict[str, str]) -> Any:
    """What the `measure` of that module returns in a new process, given the thread count too."""
    request = {**request, "threads": rapt.get_num_threads()}
    child = subprocess.run(
        [sys.executable, "-m", f"{__package__}.{module}", json.dumps(request)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode != 0:
        reason = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise rapt.Error(f"measuring {subject} failed: {reason}")
    return json.loads(child.stdout)
