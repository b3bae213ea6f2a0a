"""`rapt bench` from its arguments to its output, on tiny shapes. Nothing here depends on speed."""

import argparse
import json
import subprocess
import sys

import pytest

import rapt
from rapt import _machine
from rapt._cli import main, system
from rapt._cli.bench import measure, options, timing
from rapt._cli.bench.shapes import NAMED_SHAPES, Shape

TINY = "--q-len 9 --heads 4 --kv-heads 2 --head-size 16 --causal --seconds 0"
TINY_FP32 = f"{TINY} --no-peers --dtype fp32"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.delenv("RAPT_BACKEND", raising=False)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "_other_threads_are_busy", lambda: False)
    monkeypatch.setattr(_machine, "measure_peak", lambda: 100e9)
    monkeypatch.setattr(_machine, "measure_bandwidth", lambda: 10e9)


@pytest.fixture
def bench(capsys):
    def run(arguments, status=0):
        assert main(["bench", *arguments.split()]) == status
        return capsys.readouterr()

    return run


def rows_of(output):
    return [row for result in json.loads(output)["results"] for row in result["rows"]]


def uninstall(monkeypatch, *packages):
    for package in packages:
        monkeypatch.setitem(sys.modules, package, None)


def test_every_type_is_timed_beside_every_peer(bench):
    pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    output = bench(f"{TINY} --json")
    rows = rows_of(output.out)
    assert {row["dtype"]: list(row["contenders"]) for row in rows} == {
        "fp32": ["rapt", "sdpa", "onnxruntime"],
        "bf16": ["rapt", "sdpa"],
        "fp16": ["rapt", "sdpa"],
    }
    for entry in (entry for row in rows for entry in row["contenders"].values()):
        assert len(entry["seconds"]["values"]) == measure.MIN_ROUNDS
        assert entry["spellings"]["winner"] in entry["spellings"]["best_seconds"]
    assert output.err.endswith("[1/1] custom: timing\n")


def test_the_table_shows_the_limits_and_the_winning_spellings(bench):
    pytest.importorskip("torch")
    lines = bench(f"{TINY} --peer sdpa --dtype fp16 --backend cpu-generic").out.splitlines()
    first = lines.index("custom: batch 1, heads 4/2, 9 x 9, head size 16, causal")
    rates, _, limit, own, peer = lines[first + 1 : first + 6]
    assert rates == "  peak 100 GFLOP/s (spread 0%), bandwidth 10.0 GB/s, 5 rounds"
    assert limit.split() == ["fp16", "limit", "0.0003", "33.3", "10.0", "set", "by", "bandwidth"]
    assert own.endswith(("cpu-generic, bshd", "cpu-generic, bhsd"))
    assert peer.endswith(("bshd", "bhsd", "K and V expanded"))
    assert lines[-1].split()[:3] == ["forward", "fp16", "1"]


def test_a_real_run_with_numpy_alone_says_what_it_leaves_out():
    script = (
        "import sys; sys.modules.update(torch=None, onnxruntime=None, ml_dtypes=None);"
        "from rapt._cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "bench", *TINY.split(), "--threads", "3", "--json"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    report = json.loads(output)
    assert (report["threads"], report["arrays"]) == (3, "NumPy")
    assert [(row["dtype"], row["speedup"]) for row in rows_of(output)] == [
        ("fp32", None),
        ("fp16", None),
    ]
    assert report["notes"][:3] == [
        "sdpa is left out: torch is not installed",
        "onnxruntime is left out: onnxruntime is not installed",
        "bf16 is left out: NumPy has no such type; install ml_dtypes or torch",
    ]


@pytest.mark.parametrize(
    ("present", "absent", "arrays"),
    [("ml_dtypes", "torch", "NumPy"), ("torch", "ml_dtypes", "PyTorch")],
)
def test_either_package_provides_bf16(bench, monkeypatch, present, absent, arrays):
    pytest.importorskip(present)
    uninstall(monkeypatch, absent)
    report = json.loads(bench(f"{TINY} --no-peers --dtype bf16 --json").out)
    assert (report["arrays"], report["notes"]) == (arrays, [])


@pytest.mark.parametrize("asked", ["--dtype bf16", "--peer sdpa", "--peer onnxruntime"])
def test_what_is_asked_for_by_name_is_never_left_out(bench, monkeypatch, asked):
    uninstall(monkeypatch, "torch", "onnxruntime", "ml_dtypes")
    assert bench(f"{TINY} {asked}", status=2).err.startswith(
        f"rapt: cannot time {asked.split()[1]}"
    )


def test_a_wrong_output_from_rapt_is_not_timed_and_fails_the_run(bench, monkeypatch):
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda *qkv, **rest: attention(*qkv, scale=1.0, **rest))
    output = bench(TINY_FP32, status=1).out
    assert "no correct spelling" in output
    assert "custom, fp32: rapt (bshd) is out: its output is off by up to" in output


def test_a_peer_that_could_exhaust_the_memory_is_out_with_a_note(bench, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(system, "memory_bytes", lambda: 2**20)
    output = bench("--q-len 512 --heads 1 --head-size 8 --peer onnxruntime --seconds 0 --json").out
    assert rows_of(output)[0]["contenders"]["onnxruntime"]["seconds"] is None
    assert "GB of scores" in json.loads(output)["notes"][-1]


def test_threads_that_never_go_idle_are_noted(bench, monkeypatch):
    monkeypatch.setattr(timing, "_other_threads_are_busy", lambda: True)
    monkeypatch.setattr(timing, "_IDLE_PATIENCE_SECONDS", 0)
    assert "never went idle" in bench(TINY_FP32).out


def test_an_interruption_ends_in_one_line(bench, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(_machine, "measure_peak", interrupt)
    assert bench(TINY_FP32, status=130).err.endswith("\nrapt: interrupted\n")


def test_a_bad_override_ends_in_one_line(bench, monkeypatch):
    monkeypatch.setenv("RAPT_BACKEND", "cpu-warp")
    (line,) = bench(TINY_FP32, status=1).err.splitlines()
    assert "RAPT_BACKEND" in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("enormous", "got 'enormous'"),
        ("--dtype fp8", "--dtype"),
        ("--peer flash", "--peer"),
        ("--peer sdpa --no-peers", "not allowed with"),
        ("--threads 0", "--threads: expected a whole number of at least 1, got '0'"),
        ("--threads 1000000", "--threads: n is 1000000; expected"),
        ("--q-len 1.5", "--q-len: expected a whole number"),
        ("--seconds nan", "--seconds: expected a number of seconds"),
        ("--seconds soon", "--seconds: expected a number of seconds"),
        ("--backend cpu-warp", "cpu-generic"),
        ("encoder --causal", "--causal describes a shape of your own"),
        ("--batch 2", "--batch describes a shape of your own"),
        ("--q-len 8 --heads 6 --kv-heads 4", "--heads (6) must be a multiple of --kv-heads (4)"),
        ("--q-len 1000000000000", "MiB of memory"),
        ("--fast", "unrecognized arguments: --fast"),
    ],
)
def test_a_bad_argument_gets_one_line(bench, arguments, words):
    output = bench(arguments, status=2)
    (line,) = output.err.splitlines()
    assert words in line
    assert output.out == ""


def shapes_for(arguments):
    parser = argparse.ArgumentParser()
    options.add_options(parser)
    return options.requested_shapes(parser.parse_args(arguments.split()))


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("", "encoder small-decoder grouped long short"),
        ("decode", "decode-long decode-batch decode-plain"),
        ("long decode-plain long", "long decode-plain"),
    ],
)
def test_shapes_are_chosen_by_name(monkeypatch, arguments, names):
    monkeypatch.setattr(system, "memory_bytes", lambda: 2**40)
    assert shapes_for(arguments) == [NAMED_SHAPES[name] for name in names.split()]


def test_a_shape_of_ones_own_has_defaults_and_may_join_named_ones():
    assert shapes_for("--q-len 7") == [Shape("custom", 1, 8, 8, 7, 7, 64, causal=False)]
    assert shapes_for(
        "short --batch 2 --heads 6 --kv-heads 3 --q-len 5 --kv-len 7 --head-size 40 --causal"
    ) == [NAMED_SHAPES["short"], Shape("custom", 2, 6, 3, 5, 7, 40, causal=True)]
