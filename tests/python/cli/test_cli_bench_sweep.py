"""`rapt bench --work sweep` and `--plot`, on tiny lengths. Nothing here depends on speed."""

import errno
import json
import os
import sys
import textwrap
from xml.etree import ElementTree

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import rapt
from rapt._cli import system
from rapt._cli.bench import children, flex, measure, timing
from rapt._cli.bench.children import sweep_memory
from rapt._cli.bench.contenders import Arrays, Rapt
from rapt._cli.bench.lineup import load_peer
from rapt._cli.bench.problems import DType, Shape
from support.bench import assert_refused_in_one_line, needs_openvino, shapes_for, skip_waiting
from support.processes import needs_procfs

TINY = "--min-len 8 --max-len 32 --head-size 16 --seconds 0"
SWEEP = f"--work sweep {TINY}"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    """Starting a process with PyTorch takes seconds, and compiling FlexAttention far longer."""
    skip_waiting(monkeypatch)
    monkeypatch.setattr(flex, "_compiled", lambda function, dynamic: function)
    monkeypatch.setattr(measure, "HAS_PROCFS", True)
    monkeypatch.setattr(measure, "_SETTLING_SECONDS", float("inf"))
    pretend_memory(monkeypatch, lambda name, length: length * 100_000)


def pretend_memory(monkeypatch, size_of):
    def pretend(contender, dtype, spellings):
        return {shape: size_of(contender.name, shape.q_len) for shape in spellings}

    monkeypatch.setattr(children, "sweep_memory", pretend)


@pytest.mark.parametrize("arguments", ["--work sweep", "--plot a.svg", "--work sweep --causal"])
def test_lengths_double_from_128_to_32768_by_default(arguments):
    assert shapes_for(arguments) == [
        Shape(f"sweep-{2**n}", 1, 2, 2, 2**n, 2**n, 64, causal=True) for n in range(7, 16)
    ]


def test_both_ends_and_every_size_are_honoured():
    sizes = "--batch 3 --heads 6 --kv-heads 2 --head-size 40 --no-causal"
    assert shapes_for(f"--work sweep --min-len 100 --max-len 500 {sizes}") == [
        Shape(f"sweep-{n}", 3, 6, 2, n, n, 40, causal=False) for n in (100, 200, 400, 500)
    ]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("extra", ["", "--no-causal --kv-heads 1"])
@needs_openvino
def test_every_peer_is_timed_and_measured_at_every_length(bench, extra):
    pytest.importorskip("onnxruntime")
    report = json.loads(bench(f"{SWEEP} {extra} --json").out)
    assert (report["results"], report["summary"], report["notes"]) == ([], [], [])
    assert [point["shape"]["q_len"] for point in report["sweep"]] == [8, 16, 32]
    for point in report["sweep"]:
        assert list(point["contenders"]) == ["rapt", "sdpa", "onnxruntime", "openvino", "flex"]
        for entry in point["contenders"].values():
            rate = point["flops"] / entry["seconds"]["median"]
            assert entry["share_of_peak"] == pytest.approx(rate / 100e9)
            assert entry["peak_bytes"] == point["shape"]["q_len"] * 100_000


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_table_has_a_section_for_each_type_and_says_how_flex_was_compiled(bench):
    lines = bench(f"{SWEEP} --peer flex --dtype fp32 --dtype fp16").out.splitlines()
    for dtype in ("fp32", "fp16"):
        first = lines.index(f"sweep: batch 1, heads 2/2, head size 16, causal; {dtype}")
        peak, _, peer = lines[first + 3 : first + 6]
        assert peak.split() == ["8", "peak", "0%", "100.0"]
        assert peer.endswith(" 0.8  compiled with dynamic lengths, blocks of 128")


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("length", [100, 384, 400])
def test_flex_gets_the_blocks_that_it_would_build_itself(causal, length):
    mask = flex._plain_mask(Shape("any", 1, 1, 1, length, length, 8, causal))
    built = create_block_mask(mask.mask_mod, None, None, length, length, "cpu")
    assert torch.equal(mask.to_dense(), built.to_dense())


def test_a_slow_call_settles_the_spelling_for_greater_lengths(bench, monkeypatch):
    monkeypatch.setattr(measure, "_SETTLING_SECONDS", 0)
    points = json.loads(bench(f"{SWEEP} --no-peers --json").out)["sweep"]
    first, *later = (point["contenders"]["rapt"]["spellings"] for point in points)
    assert len(first["best_seconds"]) == 2
    assert [list(each["best_seconds"]) for each in later] == [[first["winner"]]] * 2


def test_a_wrong_output_at_one_length_is_not_timed_and_fails_the_run(bench, monkeypatch):
    attention = rapt.attention
    monkeypatch.setattr(
        rapt, "attention", lambda q, *kv, **rest: attention(q, *kv, **rest) + (32 in q.shape)
    )
    report = json.loads(bench(f"{SWEEP} --no-peers --json", status=1).out)
    *_, right, wrong = (point["contenders"]["rapt"] for point in report["sweep"])
    assert (right["peak_bytes"], wrong["seconds"], wrong["peak_bytes"]) == (1_600_000, None, None)
    assert report["notes"][0].startswith("sweep-32, fp32: rapt (bshd) is out: its output is off")


@pytest.mark.parametrize("is_lean", [True, False])
def test_a_peer_sits_out_unless_its_measured_memory_shows_it_to_fit(bench, monkeypatch, is_lean):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(system, "memory_bytes", lambda: 2**20)
    pretend_memory(monkeypatch, lambda name, length: length if is_lean else 8 * length**2)
    output = bench("--work sweep --max-len 256 --head-size 8 --peer onnxruntime --seconds 0").out
    assert ("see the notes" in output) == ("GB of scores" in output) == (not is_lean)


def test_a_peer_whose_memory_cannot_be_measured_keeps_its_times(bench, monkeypatch):
    def size_of(name, length):
        if name == "sdpa":
            raise rapt.Error("measuring failed")
        return 0

    pretend_memory(monkeypatch, size_of)
    report = json.loads(bench(f"{SWEEP} --peer sdpa --json").out)
    own, peer = report["sweep"][0]["contenders"].values()
    assert (own["peak_bytes"], peer["peak_bytes"], bool(peer["seconds"])) == (0, None, True)
    assert report["notes"] == ["measuring failed"]


def test_without_linux_only_the_memory_is_left_out(bench, monkeypatch):
    monkeypatch.setattr(measure, "HAS_PROCFS", False)
    assert "memory is left out" in bench(f"{SWEEP} --no-peers").out


@needs_procfs
def test_memory_leaves_out_the_inputs_and_the_output(bench, monkeypatch):
    monkeypatch.setattr(children, "sweep_memory", sweep_memory)
    # Each of those is 4 MiB, and then 8.
    sizes = "--batch 256 --min-len 32 --max-len 64 --threads 2"
    points = json.loads(bench(f"--work sweep {sizes} --no-peers --seconds 0 --json").out)["sweep"]
    assert max(point["contenders"]["rapt"]["peak_bytes"] for point in points) < 3e6


def peaks_in_a_child(contender, spelling, lengths):
    spellings = {Shape("any", 1, 1, 1, n, n, 8, causal=True): spelling for n in lengths}
    rapt.set_num_threads(2)
    return list(sweep_memory(contender, DType.fp32, spellings).values())


@needs_procfs
def test_memory_sees_both_a_freed_workspace_and_a_reused_pool(tmp_path, monkeypatch):
    wasteful = """
        import numpy, rapt
        attention, pool = rapt.attention, []
        def wasteful(q, *arrays, **options):
            if q.shape[2] > 16 and not pool:
                pool.append(numpy.ones(20_000_000, "u1"))
            numpy.ones(q.shape[2] * 250_000, "u1")
            return attention(q, *arrays, **options)
        rapt.attention = wasteful
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(wasteful))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    peaks = peaks_in_a_child(Rapt(Arrays(), None), "bhsd", [40, 80])
    assert peaks == pytest.approx([30e6, 40e6], rel=0.1)


@needs_procfs
def test_no_arena_adds_shorter_lengths_to_the_memory_of_onnx_runtime():
    pytest.importorskip("onnxruntime")
    peer = load_peer("onnxruntime", 2, "cpu")
    (alone,) = peaks_in_a_child(peer, "Attention, bhsd", [2048])
    _, after = peaks_in_a_child(peer, "Attention, bhsd", [1500, 2048])
    assert after == pytest.approx(alone, abs=3e6)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_an_svg_is_small_has_text_and_repeats_for_the_same_figures(bench, monkeypatch, folder):
    monkeypatch.setattr(timing, "_time", lambda run: 1e-5)
    for name in ("a.svg", "b.svg"):
        assert "sweep: batch 1" in bench(f"{TINY} --peer sdpa --threads 2 --plot {name}").out
    first, second = (path.read_text() for path in folder.iterdir())
    assert first == second
    assert len(first) < 60_000
    assert "date" not in first
    words = set(ElementTree.fromstring(first).itertext())
    assert {f"{system.processor_name()}, 2 threads", "measured peak"} <= words
    assert {f"rapt {rapt.__version__}", f"sdpa {torch.__version__}"} <= words


def test_a_png_is_drawn_even_with_one_length_and_no_figures(bench, monkeypatch, folder):
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda *qkv, **rest: attention(*qkv, **rest) + 1)
    bench("--min-len 8 --max-len 8 --no-peers --seconds 0 --plot a.PNG", status=1)
    assert (folder / "a.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_full_disk_leaves_the_old_plot_and_the_printed_figures(bench, monkeypatch, folder):
    def keep_half(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        raise OSError(errno.ENOSPC, "No space left on device")

    (folder / "a.svg").write_text("old")
    monkeypatch.setattr(os, "fsync", keep_half)
    output = bench(f"{TINY} --no-peers --plot a.svg", status=2)
    assert output.err.endswith("cannot write 'a.svg': No space left on device\n")
    assert "sweep: batch 1" in output.out
    assert [path.read_text() for path in folder.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["missing/a.svg", "folder.svg", "file/a.png"])
def test_an_unwritable_plot_is_refused_before_any_timing(bench, folder, name):
    (folder / "folder.svg").mkdir()
    (folder / "file").touch()
    (line,) = bench(f"{TINY} --no-peers --plot {name}", status=2).err.splitlines()
    assert line.startswith(f"rapt: --plot: cannot write '{name}': ")


def test_a_missing_matplotlib_is_refused_before_any_timing(bench, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (line,) = bench(f"{TINY} --no-peers --plot {tmp_path}/a.svg", status=2).err.splitlines()
    assert "matplotlib is not installed" in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--plot a.pdf", "ends in .svg or .png, got 'a.pdf'"),
        ("--plot=", "ends in .svg or .png, got ''"),
        ("--plot a.svg --work forward", "--plot applies only to --work sweep"),
        ("--min-len 8", "--min-len applies only to --work sweep"),
        ("--max-len 8", "--max-len applies only to --work sweep"),
        ("--no-causal", "--no-causal applies only to --work sweep"),
        ("--work sweep --work memory", "runs alone"),
        ("--work sweep --device cuda", "runs only with --device cpu"),
        ("--work sweep long", "takes no named shape"),
        ("--work sweep --q-len 8", "from --min-len to --max-len"),
        ("--work sweep --kv-len 8", "from --min-len to --max-len"),
        ("--work sweep --variant window", "takes no --variant"),
        ("--work sweep --causal --no-causal", "not allowed with"),
        ("--work sweep --max-len 64", "--min-len (128) must not exceed --max-len (64)"),
        ("--work sweep --kv-heads 4", "--heads (2) must be a multiple of --kv-heads (4)"),
        ("--work sweep --max-len 1000000000000", "MiB of memory"),
        ("--work sweep --peer sdpa-flash", "runs only with --device cuda"),
        ("--work sweep --peer onnxruntime --dtype fp16", "cannot time onnxruntime"),
    ],
)
def test_a_bad_argument_gets_one_line(bench, arguments, words):
    assert_refused_in_one_line(bench, arguments, words)
