"""The example and the benchmark of the ring, under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.processes import DEADLINE_SECONDS, needs_procfs
from support.ranks import LOOPBACK

ROOT = Path(__file__).parents[2]


def torchrun(ranks, script, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    finished = subprocess.run(
        [sys.executable, *launcher, f"--nproc-per-node={ranks}", ROOT / script, *arguments],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_the_example_starts_at_the_loss_of_one_process_and_learns():
    printed = torchrun(2, "examples/context_parallel.py", "--tokens=501", "--steps=6")
    alone, first, last = map(float, re.findall(r"\d+\.\d+", printed))
    assert "501 tokens on 2 ranks" in printed
    assert abs(first - alone) < 2e-4
    assert last < 0.8 * first


@needs_procfs
def test_the_benchmark_prints_a_row_for_each_length():
    *_, first, second = torchrun(2, "bench/ring.py", "65", "130", "--rounds=1").splitlines()
    assert [row.split()[0] for row in (first, second)] == ["65", "130"]
    assert len(first.split()) == 7
