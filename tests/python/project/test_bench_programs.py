"""The programs that `make test-long` prints its tables with."""

import importlib
from pathlib import Path

import pytest
import torch

from support.processes import needs_procfs


@pytest.fixture
def program(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "bench")
    return importlib.import_module


def cells_of(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def test_the_errors_in_bfloat16_are_about_one_rounding(program):
    name, case, *cells = cells_of(program("accuracy").row("Decoding", torch.bfloat16))
    assert (name, case, len(cells)) == ("bfloat16", "Decoding", 4)
    assert all(2**-11 < float(cell.split(" / ")[0]) < 2**-7 for cell in cells)


@needs_procfs
def test_scaling_gives_the_growth_of_the_work_for_each_pass(program, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["scaling.py", "short", "--factor=2", "--seconds=0"])
    program("scaling").main()
    rows = [cells_of(line)[:2] for line in capsys.readouterr().out.splitlines()[4:]]
    assert rows[:2] == [["`short`, forward", "4x"], ["`short`, backward", "4x"]]
    assert [work for _, work in rows[2:]] == ["2x", "2x"]


@needs_procfs
def test_scaling_counts_only_the_work_that_a_mask_leaves(program, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["scaling.py", "window", "--factor=2", "--seconds=0"])
    program("scaling").main()
    rows = [cells_of(line)[:2] for line in capsys.readouterr().out.splitlines()[4:6]]
    assert rows == [["`window`, forward", "2x"], ["`window`, backward", "2x"]]
