"""The example and the benchmark of the ring, under torchrun."""

import re

from support.processes import needs_procfs
from support.ranks import torchrun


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
