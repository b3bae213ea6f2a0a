"""`rapt bench` from its arguments to its output, on tiny shapes. Nothing here depends on speed."""

import json
import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
import transformers

import rapt
from rapt._cli import machine, system
from rapt._cli.bench import children, flex, measure, model, options, timing
from rapt._cli.bench.contenders import Rapt
from rapt._cli.bench.problems import GENERATE, LLAMAS, NAMED_SHAPES, VARIANTS, DType, Llama, Shape
from rapt._cli.bench.pytorch import Tensors
from support.bench import assert_refused_in_one_line, needs_openvino, shapes_for, skip_waiting
from support.processes import needs_procfs

TINY = "--q-len 9 --heads 4 --kv-heads 2 --head-size 16 --causal --seconds 0"
TINY_FP32 = f"{TINY} --no-peers --dtype fp32"


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    skip_waiting(monkeypatch)


def rows_of(output):
    return [row for result in json.loads(output)["results"] for row in result["rows"]]


def uninstall(monkeypatch, *packages):
    for package in packages:
        monkeypatch.setitem(sys.modules, package, None)


def test_bf16_is_set_against_the_peak_of_its_own_instructions(bench, monkeypatch):
    monkeypatch.setattr(machine, "multiplies_bfloat16", lambda: True)
    monkeypatch.setattr(machine, "measure_bfloat16_peak", lambda: 300e9)
    rows = rows_of(bench(f"{TINY} --no-peers --json").out)
    peaks = {row["dtype"]: row["limit"]["peak_flops_per_second"]["median"] for row in rows}
    assert peaks == {"fp32": 100e9, "bf16": 300e9, "fp16": 100e9}


@needs_openvino
def test_every_type_is_timed_beside_every_peer(bench):
    pytest.importorskip("torch")
    pytest.importorskip("onnxruntime")
    output = bench(f"{TINY} --json")
    rows = rows_of(output.out)
    assert {row["dtype"]: list(row["contenders"]) for row in rows} == {
        "fp32": ["rapt", "sdpa", "onnxruntime", "openvino"],
        "bf16": ["rapt", "sdpa", "openvino"],
        "fp16": ["rapt", "sdpa", "openvino"],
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
        "import sys; sys.modules.update(torch=None, onnxruntime=None, openvino=None,"
        " ml_dtypes=None);"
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
    assert report["notes"][:4] == [
        "sdpa is left out: torch is not installed",
        "onnxruntime is left out: onnxruntime is not installed",
        "openvino is left out: openvino is not installed",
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


def test_onnx_runtime_is_left_out_without_the_package_that_writes_its_models(bench, monkeypatch):
    pytest.importorskip("onnxruntime")
    uninstall(monkeypatch, "onnx")
    assert "onnxruntime is left out: onnx is not installed" in bench(f"{TINY} --dtype fp32").out


def test_a_wrong_output_from_rapt_is_not_timed_and_fails_the_run(bench, monkeypatch):
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda *qkv, **rest: attention(*qkv, scale=1.0, **rest))
    output = bench(TINY_FP32, status=1).out
    assert "no correct spelling" in output
    assert "custom, forward, fp32: rapt (bshd) is out: its output is off by up to" in output


def test_the_backward_pass_is_timed_beside_sdpa_in_fp32_and_against_fp32_in_16_bits(bench):
    report = json.loads(bench(f"{TINY} --work forward --work backward --peer sdpa --json").out)
    forward, backward = (result["rows"] for result in report["results"])
    assert [list(row["contenders"]) for row in backward] == [["rapt", "sdpa"], ["rapt"], ["rapt"]]
    assert backward[0]["flops"] == 2.5 * forward[0]["flops"]
    fp32, bf16, fp16 = (each for each in report["summary"] if each["work"] == "backward")
    assert min(fp32["speedup"], bf16["time_over_fp32"], fp16["time_over_fp32"]) > 0
    assert report["notes"][0].startswith("sdpa's 16-bit backward pass is left out")


def test_sdpa_runs_its_16_bit_backward_pass_when_both_are_named(bench):
    report = json.loads(bench(f"{TINY} --work backward --peer sdpa --dtype bf16 --json").out)
    assert (report["summary"][0]["speedup"] > 0, report["notes"]) == (True, [])


def test_dropout_is_timed_against_rapt_without_it(bench):
    rows = rows_of(bench(f"{TINY} --work dropout --json").out)
    assert len(rows) == 3
    for row in rows:
        dropping, plain = (entry["seconds"]["median"] for entry in row["contenders"].values())
        assert list(row["contenders"]) == ["rapt", "rapt-plain"]
        assert (row["time_over_plain"], row["speedup"]) == (dropping / plain, None)


@pytest.mark.parametrize("work", ["jvp", "penalty"])
def test_higher_derivatives_are_timed_beside_the_math_kernel_and_the_plain_pass(bench, work):
    rows = rows_of(bench(f"{TINY} --work {work} --json").out)
    assert len(rows) == 3
    for row in rows:
        assert list(row["contenders"]) == ["rapt", "sdpa-math", "rapt-plain"]
        own, peer, plain = (entry["seconds"]["median"] for entry in row["contenders"].values())
        assert (row["time_over_plain"], row["speedup"]) == (own / plain, peer / own)


def test_the_math_kernel_sits_out_where_its_scores_would_not_fit(bench, monkeypatch):
    monkeypatch.setattr(system, "memory_bytes", lambda: 2**24)
    output = bench("--q-len 512 --heads 1 --head-size 8 --work jvp --dtype fp32 --seconds 0").out
    assert "sdpa-math (bshd) is out: it may store all" in output


@pytest.mark.parametrize("work", ["backward", "dropout", "jvp", "penalty"])
def test_wrong_gradients_from_rapt_are_not_timed_and_fail_the_run(bench, monkeypatch, work):
    attention = rapt.attention

    def with_wrong_dk(q, k, v, **options):
        if isinstance(k, torch.Tensor):
            k = k + (k - k.detach()) / 100
        return attention(q, k, v, **options)

    monkeypatch.setattr(rapt, "attention", with_wrong_dk)
    output = bench(f"{TINY_FP32} --work {work}", status=1).out
    assert f"head size 16, causal; {work}" in output
    wrong = {"jvp": "output", "penalty": "dq"}.get(work, "dk")
    assert f"custom, {work}, fp32: rapt (bshd) is out: its {wrong} is off by up to" in output


def test_dropout_that_drops_nothing_fails_the_run(bench, monkeypatch):
    attention = rapt.attention

    def keeping_all(*qkv, dropout=0.0, seed=None, **options):
        return attention(*qkv, **options) / (1 - dropout)

    monkeypatch.setattr(rapt, "attention", keeping_all)
    output = bench("--q-len 32 --dtype fp32 --seconds 0 --work dropout", status=1).out
    assert "is out: it drops 0.0% of the pairs" in output


@pytest.mark.parametrize("work", ["backward", "dropout", "jvp", "penalty"])
def test_gradients_need_pytorch(bench, monkeypatch, work):
    uninstall(monkeypatch, "torch")
    assert "torch is not installed" in bench(f"{TINY} --work {work}", status=2).err


@needs_procfs
def test_memory_leaves_out_the_inputs_the_output_and_the_gradients(bench):
    # Each of those is 8 MiB.
    sizes = "--batch 256 --heads 1 --q-len 128 --dtype fp32 --threads 2"
    lines = bench(f"{sizes} --work memory --backend cpu-generic").out.splitlines()
    assert lines[-4].endswith("128 x 128, head size 64; memory")
    dtype, forward, backward, jvp, penalty, backend = lines[-1].split()
    assert (dtype, backend) == ("fp32", "cpu-generic")
    assert max(float(forward), float(backward), float(jvp)) < 8
    assert float(penalty) < 16  # The second backward pass needs the output's tangent.


@needs_procfs
def test_memory_sees_what_each_pass_allocates_and_checks_the_gradients(tmp_path, monkeypatch):
    wasteful = """
        import torch, rapt
        attention = rapt.attention
        def wasteful(*arrays, **options):
            torch.ones(10_000_000)
            output = attention(*arrays, **options)
            if output.requires_grad:
                output.register_hook(lambda gradient: gradient * 2 * torch.ones(20_000_000)[0])
            return output
        rapt.attention = wasteful
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(wasteful))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    own, shape = Rapt(Tensors(1, "cpu"), None), Shape("tiny", 1, 1, 1, 9, 9, 16, causal=True)
    result = children.training_memory(own, shape, DType.fp32)
    assert result.forward_bytes == pytest.approx(40e6, rel=0.1)
    assert result.backward_bytes == pytest.approx(80e6, rel=0.1)
    assert result.jvp_bytes == pytest.approx(40e6, rel=0.1)
    assert result.penalty_bytes >= 72e6
    assert result.fault.startswith("its dq is off")


@needs_procfs
def test_memory_is_measured_on_one_long_head_by_default(monkeypatch):
    monkeypatch.setattr(system, "memory_bytes", lambda: 2**40)
    (shape,) = shapes_for("--work memory")
    assert shape.q_shape == shape.kv_shape == (1, 1, 65536, 64)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_programmable_variant_passes_its_checks_in_every_pass(bench, variant):
    sizes = f"--q-len 300 --heads 2 --head-size 8 --variant {variant} --dtype fp32 --seconds 0"
    works = "--work forward --work backward --work jvp --work penalty"
    report = json.loads(bench(f"{sizes} {works} --no-peers --json").out)
    kinds = [each["work"].removeprefix("programmable") for each in report["summary"]]
    assert kinds == ["", " backward", " jvp", " penalty"]
    pairs = {"window": 300 * 301 // 2 - 43 * 44 // 2, "documents": 4 * (38 * 39 + 37 * 38) // 2}
    assert report["results"][0]["rows"][0]["flops"] == 64 * pairs.get(variant, 300 * 301 // 2)


@pytest.mark.parametrize(("variant", "option"), [("window", "mask"), ("softcap", "score_mod")])
def test_a_function_that_is_ignored_fails_the_run(bench, monkeypatch, variant, option):
    attention = rapt.attention
    monkeypatch.setattr(
        rapt, "attention", lambda *x, **rest: attention(*x, **rest | {option: None})
    )
    arguments = f"--q-len 40 --variant {variant} --no-peers --dtype fp32 --seconds 0"
    assert "is out: its output is off" in bench(arguments, status=1).out


@pytest.fixture
def _uncompiled(monkeypatch):
    """Compiling FlexAttention takes a quarter of a minute each time."""
    monkeypatch.setattr(flex, "_compiled", lambda function: function)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.usefixtures("_uncompiled")
def test_functions_are_timed_beside_flex_alone_with_the_first_call_apart(bench):
    lines = bench("--q-len 40 --variant alibi --dtype fp32 --seconds 0").out.splitlines()
    first = lines.index("custom: batch 1, heads 8/8, 40 x 40, head size 64, alibi as a function")
    own, peer, end = lines[first + 4 : first + 7]
    assert re.fullmatch(r" +rapt .*x +cpu.*; first call [\d.]+ s", own)
    assert re.fullmatch(r" +flex .* compiled, blocks of \d+; first call [\d.]+ s", peer)
    assert end == ""


@needs_procfs
@pytest.mark.usefixtures("_uncompiled")
def test_building_a_mask_is_timed_beside_flex_and_its_memory_measured(bench):
    report = json.loads(bench("--work mask --q-len 600 --variant window --seconds 0 --json").out)
    (result,) = report["masks"]
    own, peer = (result["contenders"][name]["seconds"]["median"] for name in ("rapt", "flex"))
    assert result["speedup"] == peer / own
    assert 0 <= result["peak_bytes"] < 8e6


def test_a_wrong_mask_fails_the_run_and_flex_sits_out_a_long_one(bench, monkeypatch):
    build = rapt.block_mask
    monkeypatch.setattr(rapt, "block_mask", lambda _, *sizes: build(lambda *x: x[2] < 0, *sizes))
    output = bench("--work mask --q-len 40000 --variant causal --seconds 0", status=1).out
    assert "custom, mask: rapt (block_mask) is out: its blocks are wrong in row 0" in output
    assert "flex (compiled) is out: it would evaluate all 1.6e+09 pairs" in output


def test_the_masks_that_are_built_by_default_are_long():
    lengths = [(shape.variant, shape.q_len) for shape in shapes_for("--work mask")]
    assert lengths == [
        ("window", 2**15),
        ("causal", 2**20),
        ("window", 2**20),
        ("documents", 2**20),
    ]


def test_shuffled_pages_are_timed_against_the_dense_call(bench, monkeypatch):
    arguments = "--work paged --batch 2 --q-len 1 --kv-len 40 --kv-heads 2 --seconds 0"
    for row in rows_of(bench(f"{arguments} --json").out):
        paged, dense = (row["contenders"][x]["seconds"]["median"] for x in ("rapt", "rapt-plain"))
        assert row["time_over_plain"] == paged / dense

    cached = rapt.attention_cached

    def unshuffled(*arrays, page_table, **rest):
        return cached(*arrays, page_table=np.sort(page_table), **rest)

    monkeypatch.setattr(rapt, "attention_cached", unshuffled)
    assert "pages of 16) is out: its output is off" in bench(arguments, status=1).out


def test_key_weights_are_timed_against_a_forward_pass(bench, monkeypatch):
    arguments = "--work key-weights --q-len 30 --kv-len 20 --kv-heads 2 --causal --seconds 0"
    for row in rows_of(bench(f"{arguments} --json").out):
        own, plain = (row["contenders"][x]["seconds"]["median"] for x in ("rapt", "rapt-plain"))
        assert row["time_over_plain"] == own / plain

    totals = rapt.key_weights
    monkeypatch.setattr(rapt, "key_weights", lambda q, k, **rest: totals(-q, k, **rest))
    assert "its total weight is off" in bench(arguments, status=1).out


def test_decoding_goes_round_enough_inputs_to_overflow_the_caches(bench, monkeypatch):
    shape = Shape("cold", 1, 1, 1, 1, 63, 8, causal=False, from_memory=True)  # 4 KiB in all.
    monkeypatch.setitem(options._SHAPES_BY_NAME, "cold", [shape])
    monkeypatch.setattr(system, "cache_bytes", lambda: 4096)
    attention, keys = rapt.attention, []
    monkeypatch.setattr(
        rapt, "attention", lambda *qkv, **rest: keys.append(qkv[1]) or attention(*qkv, **rest)
    )
    bench("cold --no-peers --dtype fp32 --seconds 0")
    addresses = [k.ctypes.data for k in keys[-6:]]
    assert len(set(addresses)) == 3
    assert addresses[:3] == addresses[3:]


def test_the_tiny_call_is_not_averaged_with_decoding(bench):
    assert (
        bench("tiny --peer sdpa --dtype fp32 --seconds 0").out.split("\n")[-2].split()[0] == "tiny"
    )


@pytest.fixture
def _small_llamas(monkeypatch):
    for work in LLAMAS:
        monkeypatch.setitem(LLAMAS, work, Llama(layers=2, vocabulary=50))


@pytest.mark.usefixtures("_small_llamas")
def test_a_whole_model_is_checked_and_timed_beside_sdpa(bench, monkeypatch):
    results = json.loads(bench(f"{TINY} --work model --json").out)["models"]
    assert [(each["phase"], each["dtype"], *each["contenders"]) for each in results] == [
        ("prefill", "fp32", "rapt", "sdpa"),
        ("generation", "fp32", "rapt", "sdpa", "sdpa-static"),
    ]
    assert min(each["speedup"] for each in results) > 0

    attention = rapt.attention
    monkeypatch.setattr(
        rapt, "attention", lambda *qkv, **kw: attention(*qkv, **kw | {"scale": 100.0})
    )
    output = bench(f"{TINY} --work model", status=1).out
    assert 'generation, fp32: rapt (attn_implementation="rapt") is out: its output' in output


@pytest.mark.usefixtures("_small_llamas")
def test_each_timed_token_follows_the_whole_context_in_the_cache_of_its_contender(
    bench, monkeypatch
):
    forward, steps = transformers.LlamaModel.forward, set()

    def watched(self, **inputs):
        (cache,) = (x for x in inputs.values() if isinstance(x, transformers.Cache))
        if past := int(cache.get_seq_length()):
            new = inputs["input_ids"].shape[1]
            steps.add((self.config._attn_implementation, type(cache), past, new))
        return forward(self, **inputs)

    monkeypatch.setattr(transformers.LlamaModel, "forward", watched)
    monkeypatch.setattr(timing, "_time", lambda run: (run(), 0.4)[1])
    lines = bench(f"{TINY} --work generate --dtype bf16").out.splitlines()
    caches = [
        ("eager", transformers.DynamicCache),
        ("rapt", rapt.transformers.Cache),
        ("sdpa", transformers.DynamicCache),
        ("sdpa", transformers.StaticCache),
    ]
    assert steps == {(*pair, past, 1) for pair in caches for past in range(9, 13)}
    assert lines[-3].split()[:6] == ["bf16", "generation", "rapt", "100.00", "0%", "1.00x"]
    assert lines[-1].endswith("static cache; rapt has 1.00x its speed")


def test_the_generating_model_has_the_parameters_of_smollm2():
    short, long = shapes_for("--work generate")
    with torch.device("meta"):
        llama = model._build(long, LLAMAS[GENERATE], DType.fp32)
    assert (short.q_len, long.q_len, llama.num_parameters()) == (64, 6144, 134_515_008)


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

    monkeypatch.setattr(machine, "measure_peak", interrupt)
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
        ("--work sideways", "--work"),
        ("--work backward --peer onnxruntime", "it takes part only in --work forward"),
        ("--work dropout --peer sdpa", "it takes part only in --work forward or backward"),
        ("--work paged --peer sdpa", "it takes part only in --work forward or backward"),
        ("window --work paged", "the shape 'window' has functions"),
        ("encoder --work model", "the shape 'encoder' fits no Llama"),
        ("decode --work generate", "the shape 'decode-long' fits no Llama"),
        ("--peer flash", "--peer"),
        ("--peer sdpa --no-peers", "not allowed with"),
        ("--threads 0", "--threads: expected a whole number of at least 1, got '0'"),
        ("--threads 1000000", "--threads: the thread count n is 1000000; expected"),
        ("--q-len 1.5", "--q-len: expected a whole number"),
        ("--seconds nan", "--seconds: expected a number of seconds"),
        ("--seconds soon", "--seconds: expected a number of seconds"),
        ("--backend cpu-warp", "cpu-generic"),
        ("encoder --causal", "--causal describes a shape of your own"),
        ("--variant window", "--variant describes a shape of your own"),
        ("--q-len 8 --kv-len 9 --variant window", "--variant needs a --kv-len equal"),
        ("--q-len 8 --variant window --causal", "not allowed with"),
        ("encoder --work mask", "has no mask function"),
        ("encoder --peer flex", "it runs only shapes with functions"),
        ("programmable --peer sdpa", "it runs only shapes without functions"),
        ("--batch 2", "--batch describes a shape of your own"),
        ("--q-len 8 --heads 6 --kv-heads 4", "--heads (6) must be a multiple of --kv-heads (4)"),
        ("--q-len 1000000000000", "MiB of memory"),
        ("--fast", "unrecognized arguments: --fast"),
    ],
)
def test_a_bad_argument_gets_one_line(bench, arguments, words):
    assert_refused_in_one_line(bench, arguments, words)


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("", "encoder small-decoder grouped long short"),
        ("decode", "decode-long decode-batch decode-plain"),
        ("--work backward", "encoder small-decoder grouped long short"),
        ("--work paged", "decode-long decode-batch decode-plain"),
        ("--work model", "model-plain model-grouped"),
        ("programmable", "causal window documents alibi softcap"),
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
