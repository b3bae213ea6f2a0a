"""The MeanFlow example, run from its command line on short sequences."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import rapt

EXAMPLE = Path(__file__).parents[3] / "examples" / "mean_flow.py"


@pytest.fixture
def train(monkeypatch, capsys):
    def run(steps):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--tokens=24", f"--steps={steps}"])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        rows = re.findall(r"^ +\d+-\d+ +(.*)$", capsys.readouterr().out, re.MULTILINE)
        return zip(*(map(float, row.split()) for row in rows), strict=True)

    return run


def test_the_loss_falls_and_follows_that_of_the_math_kernel(train):
    ours, theirs = train(40)
    assert ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_a_lost_tangent_fails_the_comparison(train, monkeypatch):
    attention = rapt.attention
    monkeypatch.setattr(
        rapt, "attention", lambda *arrays, **options: attention(*arrays, **options).detach()
    )
    with pytest.raises(SystemExit, match="does not follow"):
        train(5)
