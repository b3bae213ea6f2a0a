"""`rapt bench --device cuda`, with the CPU and a simulated stream in place of `torch.cuda`."""

import json
import os
import re
import textwrap
import time

import pytest
import torch

import rapt
from rapt._cli import main, system
from rapt._cli.bench import flex, gpu, timing
from rapt._cli.bench.problems import BACKWARD, FIRST_CALL, FORWARD, PAGED, DType
from support.bench import jobs_for

TINY = "--q-len 9 --heads 4 --kv-heads 2 --head-size 16 --causal --seconds 0"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Why SDPA has no kernel.


class Immediate:
    """A stream whose work is done on the CPU, as it is queued."""

    place, gpu_name, cache_bytes = "cpu", "Paper GPU", 64
    is_behind = True

    def wait(self):
        pass

    def stall(self, seconds):
        pass

    def mark(self):
        return time.perf_counter()

    def has_passed(self, mark):
        return not self.is_behind

    def seconds_between(self, start, end):
        return end - start


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr(gpu, "Queue", Immediate)
    monkeypatch.setattr(gpu, "PRODUCT_SIZE", 8)
    monkeypatch.setattr(gpu, "COPIED_BYTES", 64)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)

    def run(arguments, status=0):
        assert main(["bench", "--device", "cuda", *arguments.split()]) == status
        return capsys.readouterr()

    return run


def test_both_passes_run_in_16_bits_beside_each_kernel_and_a_missing_one_is_noted(bench):
    report = json.loads(bench(f"{TINY} --work forward --work backward --json").out)
    rows = [row for result in report["results"] for row in result["rows"]]
    assert (report["gpu"], report["arrays"]) == ("Paper GPU", "PyTorch")
    assert [row["dtype"] for row in rows] == ["bf16", "fp16"] * 2
    for row in rows:
        assert list(row["contenders"]) == ["rapt", "sdpa-flash", "sdpa-cudnn"]
        # The CPU has a flash kernel, and no cuDNN.
        own, flash, cudnn = (entry["seconds"] for entry in row["contenders"].values())
        assert (row["speedups"], cudnn) == ({"sdpa-flash": flash["median"] / own["median"]}, None)
    assert all(re.search(r": sdpa-cudnn \(.*\) is out: ", note) for note in report["notes"])
    assert len(report["notes"]) == 4 * len(rows)


def test_the_table_names_the_gpu_and_sets_rapt_against_each_peer(bench):
    lines = bench(f"{TINY} --peer sdpa-flash --peer sdpa --dtype bf16").out.splitlines()
    assert lines[0].startswith("Paper GPU, driven by ")
    assert "TFLOP/s" in lines[4]
    assert "TFLOP/s" in lines[5].split()
    for line, name in zip(lines[8:10], ("sdpa-flash", "sdpa"), strict=True):
        assert re.fullmatch(rf" +{name} .*; rapt has [\d.]+x its speed", line)


def test_a_paged_cache_is_set_against_the_bytes_that_a_copy_reads_and_writes(bench, monkeypatch):
    monkeypatch.setattr(gpu.Gpu, "turn", lambda self, run: 2.0)
    arguments = "--work paged --q-len 1 --kv-len 40 --head-size 8 --dtype bf16 --seconds 0 --json"
    (result,) = json.loads(bench(arguments).out)["results"]
    (row,) = result["rows"]
    assert result["peak_flops_per_second"]["median"] == 8**3
    assert result["bandwidth_bytes_per_second"]["median"] == 64
    assert row["share_of_limit"] == row["bytes"] / 2.0 / 64


def test_functions_and_their_tables_are_timed_beside_flex(bench, monkeypatch):
    monkeypatch.setattr(flex, "_compiled", lambda function: function)
    output = bench("--q-len 40 --variant documents --dtype bf16 --seconds 0 --json").out
    assert list(json.loads(output)["results"][0]["rows"][0]["speedups"]) == ["flex"]


def test_a_wrong_output_fails_the_run(bench, monkeypatch):
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda *qkv, **rest: attention(*qkv, scale=1.0, **rest))
    assert "rapt (bshd) is out: its output is off" in bench(f"{TINY} --no-peers", status=1).out


def test_times_that_include_the_host_are_noted(bench, monkeypatch):
    monkeypatch.setattr(Immediate, "is_behind", False)
    assert "their times include the host's" in bench(f"{TINY} --no-peers --dtype fp16").out


def test_a_full_gpu_ends_in_one_line(bench, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 1 GiB.")

    monkeypatch.setattr(torch, "from_numpy", refuse)
    (line,) = bench(TINY, status=1).err.splitlines()
    assert line == "rapt: out of memory. CUDA out of memory. Tried to allocate 1 GiB."


def test_first_calls_meet_an_empty_cache_and_then_its_contents(bench, tmp_path, monkeypatch):
    # A stand-in for the kernel cache, which compiles in a minute and loads a damaged kernel.
    caching = """
        import os, pathlib, time, rapt
        attention, clock, compiled = rapt.attention, time.perf_counter, []
        def caching(q, *rest, **options):
            entry = pathlib.Path(os.environ["RAPT_CACHE_DIR"], str(q.shape[-1]))
            if not entry.exists():
                entry.touch()
                compiled.append(entry)
            return attention(q, *rest, **options) * (1 if entry in compiled else 2)
        rapt.attention = caching
        time.perf_counter = lambda: clock() + 60 * len(compiled)
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(caching))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("RAPT_CACHE_DIR", str(tmp_path / "absent"))
    output = bench(f"{TINY} --work first-call --dtype fp16", status=1).out
    *_, cold, from_disk, _, _, note = output.splitlines()
    minutes = [float(x) // 60e3 for line in (cold, from_disk) for x in line.split()[2:5]]
    assert minutes == [1, 1, 0, 0, 0, 0]
    assert "custom, first-call, fp16: rapt is wrong: its output is off" in note


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--work memory", "--work memory runs only with --device cpu"),
        ("--work mask", "--work mask runs only with --device cpu"),
        ("--work model", "--work model runs only with --device cpu"),
        ("tiny --peer onnxruntime", "onnxruntime: it runs only with --device cpu"),
        ("tiny --peer sdpa-flash --device cpu", "sdpa-flash: it runs only with --device cuda"),
        ("--device tpu", "--device"),
    ],
)
def test_a_bad_argument_gets_one_line(bench, arguments, words):
    (line,) = bench(arguments, status=2).err.splitlines()
    assert words in line


def test_without_a_gpu_the_error_says_so(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "--device", "cuda"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("rapt: --device cuda needs an NVIDIA GPU, and PyTorch ")


def test_with_nothing_named_every_kind_of_work_runs_at_full_size(monkeypatch):
    monkeypatch.setattr(system, "memory_bytes", lambda: 2**33)
    jobs = jobs_for("--device cuda")

    def large(work):
        return [x.variant or x.causal for x in jobs[work] if (x.q_len, x.head_size) == (8192, 128)]

    assert list(jobs) == [FORWARD, BACKWARD, PAGED, FIRST_CALL]
    assert large(FORWARD) == [False, True, "causal", "window", "documents", "alibi", "softcap"]
    assert large(BACKWARD) == [False, True]
    assert PAGED.traffic_bytes(jobs[PAGED][0], DType.bf16) > 2**30


class Simulated:
    """A host and a GPU, each with its own time. It stands in for the `time` module too."""

    place, gpu_name, cache_bytes = "cpu", "Paper GPU", 64

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.is_cached = False
        self.waiting = self.most_waiting = 0

    def perf_counter(self):
        return self.now

    def stall(self, seconds):
        self.busy_until = max(self.now, self.busy_until) + seconds

    def wait(self):
        self.now, self.waiting = max(self.now, self.busy_until), 0

    def mark(self):
        self.stall(0)
        return self.busy_until

    def has_passed(self, mark):
        return mark <= self.now

    def seconds_between(self, start, end):
        assert self.has_passed(end)
        return end - start

    def evict(self):
        self.stall(50e-6)
        self.is_cached = False

    def launch(self, host_seconds, kernel_seconds):
        self.now += host_seconds
        self.stall(kernel_seconds / 4 if self.is_cached else kernel_seconds)
        self.is_cached = True
        self.waiting += 1
        self.most_waiting = max(self.most_waiting, self.waiting)


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(gpu, "time", Simulated())
    return gpu.time


@pytest.fixture
def device(stream):
    device = gpu.Gpu(stream)
    device.evict = stream.evict
    return device


@pytest.mark.parametrize("kernel_seconds", [5e-6, 1e-3, 2.0])
def test_a_turn_times_neither_the_launch_nor_a_warm_cache(stream, device, kernel_seconds):
    seconds = device.turn(lambda: stream.launch(300e-6, kernel_seconds))
    assert (seconds, device.doubt) == (pytest.approx(kernel_seconds), None)
    assert stream.most_waiting <= 16
    assert stream.now < 0.1 + 2 * kernel_seconds


@pytest.mark.parametrize("later_seconds", [1e-3, 8e-3])
def test_calls_that_a_slowed_host_queues_too_late_do_not_count(stream, device, later_seconds):
    launches = iter([10e-6])
    seconds = device.turn(lambda: stream.launch(next(launches, later_seconds), 5e-6))
    assert (seconds, device.doubt) == (pytest.approx(5e-6), None)


def test_a_call_that_synchronises_is_noticed(stream, device):
    seconds = device.turn(lambda: (stream.launch(300e-6, 5e-6), stream.wait()))
    assert "include the host's" in device.doubt
    assert seconds > 5e-6
