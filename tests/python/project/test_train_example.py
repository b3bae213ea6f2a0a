"""The training example, run from its command line for a few steps."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import rapt

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_gpt.py"


@pytest.fixture
def train(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--sample=2", *arguments])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr()

    return run


def curves(output):
    rows = re.findall(r"^ +\d+-\d+ +(.*)$", output, re.MULTILINE)
    return list(zip(*(map(float, row.split()) for row in rows), strict=True))


def test_without_dropout_the_loss_falls_and_follows_that_of_sdpa(train):
    output = train("--compare", "--steps=10")
    ours, theirs = curves(output.out)
    assert len(ours) == 10
    assert ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert f"[{'#' * 30}] step 10/10" in output.err


def test_wrong_gradients_fail_the_comparison(train, monkeypatch):
    attention = rapt.attention_packed
    monkeypatch.setattr(
        rapt, "attention_packed", lambda *arrays, **options: attention(*arrays, **options).detach()
    )
    with pytest.raises(SystemExit, match="does not follow"):
        train("--compare", "--steps=5")


def test_it_trains_with_dropout_on_packed_documents_and_recomputes_them(train, monkeypatch):
    attention, calls = rapt.attention_packed, []

    def record(q, k, v, offsets, *rest, **options):
        if options["dropout"]:
            calls.append((offsets, attention(q, k, v, offsets, *rest, **options)))
            return calls[-1][1]
        return attention(q, k, v, offsets, *rest, **options)

    monkeypatch.setattr(rapt, "attention_packed", record)
    train("--steps=1")
    (offsets, first), _, _, (_, again) = calls  # Two layers, forward and then backward.
    assert len(set(offsets.diff().tolist())) > 1
    assert first.equal(again)


def test_a_run_on_a_file_repeats_with_its_seed(train, tmp_path):
    text = tmp_path / "text"
    text.write_bytes("A short paragraph, déjà vu.\n\n".encode() + b"\xff" * 700)
    first, second = (train(f"--text={text}", "--steps=2").out for _ in range(2))
    assert "in 4 documents" in first
    assert first == second


@pytest.mark.parametrize(
    "arguments",
    [["--text=absent"], ["--text=empty"], ["--steps=0"], ["--compare", "--dropout=0.2"]],
    ids=" ".join,
)
def test_a_bad_argument_is_refused(train, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    Path("empty").write_text("\n\n \n")
    with pytest.raises(SystemExit) as raised:
        train(*arguments)
    assert raised.value.code == 2
