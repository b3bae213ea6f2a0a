"""The "torch" back end. The property tests, and modules with `backend_or_torch`, test it too."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rapt
from rapt._arrays.torch import internals
from rapt._calls import ATTEND, WRITE_CACHE
from rapt._cli import main
from rapt._torch import schema
from rapt._torch.unfused import checks, chunks
from rapt.compat import flash_attn
from support import derivatives
from support.accuracy import Expectation, GradientExpectation, check, check_gradients
from support.calls import Result, dense_call, entry_point, packed_call
from support.gradients import differentiate, normal_upstream
from support.processes import DEADLINE_SECONDS
from support.random_calls import draw_call

TESTS = Path(__file__).parents[1]


def on_both(compute):
    """What it gives on this back end, and on the reference."""
    results = []
    for name in ("torch", "reference"):
        torch.default_generator.manual_seed(0)
        with rapt.use_backend(name):
            results.append(compute())
    return results


def operators_in(compute):
    with torch.profiler.profile(record_shapes=True) as profile:
        compute()
    return profile.events()


def test_it_is_explained_but_runs_on_a_cpu_only_when_named(monkeypatch, capsys):
    call = dense_call((1, 2, 5, 8))
    assert "not a fused kernel" in rapt.explain(**call).passed_over["torch"]
    assert "not a fused kernel" in rapt.explain(**call, backend="torch").reason
    monkeypatch.setenv("RAPT_BACKEND", "torch")
    assert "RAPT_BACKEND" in rapt.explain(**call).reason
    with rapt.use_backend("reference"):
        assert rapt.explain(**call).backend == "reference"
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count("not a fused kernel") == 2


def test_arrays_that_are_not_tensors_are_refused():
    x = np.ones((1, 2, 1, 4), np.float32)
    with pytest.raises(rapt.BackendError, match="asks for 'torch', but that takes only PyTorch"):
        rapt.attention(x, x, x, backend="torch")
    assert "torch" not in rapt.backends()  # A program may try each of those on NumPy's arrays.


@pytest.mark.skipif(not schema.READS_ON_HOST, reason="this PyTorch has no such tag")
@pytest.mark.parametrize("operation", [ATTEND, WRITE_CACHE], ids=lambda each: each.name)
def test_on_rocm_the_compiler_keeps_the_operators_out_of_cuda_graphs(monkeypatch, operation):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with torch.library._scoped_library("rapt", "FRAGMENT") as library:
        monkeypatch.setattr(schema, "LIBRARY", library)
        operator = schema.Operator(f"{operation.name}_on_rocm", operation, operation.inputs, {})
        assert all(set(schema.READS_ON_HOST) <= set(each.tags) for each in operator.overloads)


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_fake_tensors_of_other_devices_get_their_results_there(device):
    with FakeTensorMode():
        x = torch.empty(1, 5, 2, 8, device=device)
        out, lse = rapt.attention(x, x, x, alibi=[0.1, 0.2], dropout=0.1, return_lse=True)
    assert (out.device, out.shape, lse.device) == (x.device, x.shape, x.device)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_call_may_be_cut_into_many_chunks(monkeypatch, seed):
    monkeypatch.setattr(chunks, "MOST_ROWS", 19)
    check(draw_call(seed), "torch")
    check_gradients(draw_call(seed), "torch")


@pytest.mark.parametrize(
    ("make_call", "is_fused"),
    [
        (lambda **more: dense_call((2, 4, 70, 16), (2, 2, 70, 16), causal=True, **more), True),
        (lambda **more: dense_call((2, 4, 1, 16), (2, 2, 70, 16), causal=True, **more), True),
        (lambda **more: packed_call([5, 40], [5, 40], causal=True, **more), True),
        (lambda **more: dense_call((2, 4, 9, 16), (2, 2, 70, 16), causal=True, **more), False),
        (lambda **more: dense_call((2, 4, 70, 16), window=(68, None), **more), False),
    ],
    ids=["causal", "decode", "packed", "bottom right", "window"],
)
def test_pytorchs_fused_kernel_runs_where_it_gives_the_result(make_call, is_fused, dtype):
    call = make_call(dtype=dtype)
    upstream = normal_upstream(call)

    def attend(call):
        return Result(entry_point(call)(**call, backend="torch"), None)

    names = {event.name for event in operators_in(lambda: differentiate(attend, call, upstream))}
    assert ("aten::_scaled_dot_product_flash_attention_for_cpu_backward" in names) == is_fused
    assert ("aten::matmul" in names) != is_fused
    Expectation(call).check_output(attend(call).out)
    GradientExpectation(call, upstream).check(differentiate(attend, call, upstream))


def test_a_fused_kernel_that_lacks_a_backward_pass_is_not_asked_for_one(monkeypatch):
    """SDPA would fall back on its plain formula, whose memory is quadratic."""

    def has_kernel(q, *_, **__):
        return not (torch.is_grad_enabled() and q.requires_grad)

    monkeypatch.setattr(internals, "has_fused_sdpa", has_kernel)
    x = torch.randn(1, 9, 2, 8, requires_grad=True)
    events = operators_in(lambda: rapt.attention(x, x, x, backend="torch").sum().backward())
    assert [event.name for event in events].count("aten::scaled_dot_product_attention") == 1


def test_a_hidden_nan_does_not_get_through_the_fused_kernel():
    call = dense_call((1, 1, 9, 8), causal=True)
    call["v"][:, :, 5] = torch.nan
    assert_close(*on_both(lambda: rapt.attention(**call)), equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [{"window": (50, 0)}, {"mask": lambda b, h, p, j: (j < 4) | ((p - j).abs() < 25)}],
    ids=["band", "function"],
)
def test_both_passes_hold_only_a_chunk_of_the_keys_that_it_sees(options):
    call = dense_call((1, 1, 2048, 8), **options)
    events = operators_in(
        lambda: differentiate(
            lambda call: rapt.attention(**call, backend="torch", return_lse=True),
            call,
            normal_upstream(call),
        )
    )
    sizes = [max(x) for event in events if event.name == "aten::matmul" for x in event.input_shapes]
    assert chunks.MOST_ROWS <= max(sizes) <= chunks.MOST_ROWS + 54


SCORE_MODS = {
    "integers": lambda t: lambda s, b, h, p, j: (
        s + ((p - j) // 3 + (j - p) % 4 + ((p ^ j) << 1 >> 2) + (~j | h & 1) + (-j).abs() ** 2) / 50
    ),
    "narrow types": lambda t: lambda s, b, h, p, j: (
        s + (j * 37).to(torch.int8) / 99 + (j / 7).half() + (p / -3).long() * (j > 2)
    ),
    "floats": lambda t: lambda s, b, h, p, j: (
        s.tanh() + s.sigmoid() * s.erf() - s.sin().exp() + s.cos().exp2() + s.atan().expm1()
        + (s * s + 1).sqrt().log() + s.abs().log1p() + (j / 4).round() + (j + 1).log2().floor()
        + torch.maximum(s, t[h, 0]) + torch.minimum(s, t[h, -1]) + (j / 2) % 1.5 + (j / 2) // 1.5
    ),
    "guarded faults": lambda t: lambda s, b, h, p, j: (
        s + torch.where((j < 6) & (t[h, j] > 0), t[h, j], 0) + torch.where(j > 0, p // j, 0)
    ),
    "NaN where hidden or untaken": lambda t: lambda s, b, h, p, j: (
        s * t[h, 1] * (p - j + 1).log() + torch.where(s > 0, (s + t[h, 2] ** 2).sqrt(), s)
    ),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", SCORE_MODS)
def test_each_operation_of_a_function_has_the_references_values_and_derivatives(name, dtype):
    def compute():
        q, k, v = torch.randn(3, 2, 9, 2, 4, dtype=dtype)

        def attend(x):
            table = x[0, :6, :, 0].T
            return rapt.attention(q + x, k, v, causal=True, score_mod=SCORE_MODS[name](table))

        x = torch.randn_like(q)
        return attend(x), *(derivatives.WAYS[way](attend, x) for way in ("jvp", "gradient penalty"))

    close = {"atol": 2e-3, "rtol": 1e-4} if dtype == torch.float32 else {"atol": 1e-9, "rtol": 1e-9}
    assert_close(*on_both(compute), **close)


@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "options"])
@pytest.mark.parametrize(
    "way", [*derivatives.MAIN_WAYS, "grad of jvp", "backward of a dual tensor"]
)
def test_tangents_and_second_derivatives_are_the_references(way, is_plain):
    def attend(x):
        if is_plain:
            return rapt.attention(x, x.sin(), x.cos(), causal=True)
        out, lse = rapt.attention(
            x, x.sin()[:, :, :1], x.cos()[:, :, :1], window=(3, 1), softcap=2.0, alibi=[0.1, 0.3],
            bias=x[0, :, 0, :1].T, sinks=x[0, 0, :, 0], dropout=0.3, seed=1, return_lse=True,
        )  # fmt: skip
        return out * lse.mT[..., None]

    assert_close(*on_both(lambda: derivatives.WAYS[way](attend, torch.randn(2, 7, 2, 4).double())))


def test_it_runs_compiled_and_inside_a_checkpoint():
    def attend(x):
        return rapt.attention(x, x, x, softcap=2.0, dropout=0.2, seed=3)

    def compute():
        x = torch.randn(1, 9, 2, 8, requires_grad=True)
        compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
        pushed = checkpoint(derivatives.dual_tangent, attend, x, use_reentrant=False)
        return torch.autograd.grad((compiled(x) * pushed).sum(), x)

    assert_close(*on_both(compute))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("scales", ["fixed", "token"])
@pytest.mark.parametrize("is_shared", [False, True], ids=["apart", "v in k"])
def test_a_write_stores_the_kernels_bits(dtype, scales, is_shared):
    def compute():
        k_cache, v_cache = torch.zeros(2, 3, 4, 2, 8).to(dtype)
        k, v = 30 * torch.randn(2, 5, 2, 8)
        k_scale = torch.tensor([0.125, 0.5])
        if scales == "token" and dtype.itemsize == 1:
            k_scale = torch.zeros(3, 4, 2)
        v_scale = k_scale.clone()
        if is_shared:
            v_cache, v, v_scale = k_cache[..., 2:], k[..., 2:], k_scale
        rapt.write_cache(
            k_cache, v_cache, k, v, [7, -1, 0, 11, 4], k_scale=k_scale, v_scale=v_scale
        )
        return k_cache.float(), v_cache.float(), k_scale, v_scale

    assert_close(*on_both(compute), atol=0, rtol=0)


def test_a_write_that_is_refused_stores_nothing():
    caches, (k, v) = torch.zeros(2, 1, 2, 1, 4, dtype=torch.int8), torch.ones(2, 2, 1, 4)
    v[1, 0, 3] = torch.nan
    with rapt.use_backend("torch"):
        with pytest.raises(rapt.ArgumentError, match="nan"):
            rapt.write_cache(*caches, k, v, [0, 1], k_scale=1.0, v_scale=1.0)
        with pytest.raises(rapt.ArgumentError, match="v_cache"):
            rapt.write_cache(caches[0], caches[0], k, 2 * k, [0, 1], k_scale=1.0, v_scale=1.0)
    assert not caches.any()


def test_the_twin_of_a_write_overlaps_where_its_caches_do():
    """On a device with no kernels, C++ sees nothing else."""
    pool, k = torch.zeros(5, 2, 4, 1, 8), torch.ones(1, 1, 8)
    call = {"k": k, "v": k, "slots": torch.tensor([0])}
    checks.checked(WRITE_CACHE, call | {"k_cache": pool[1:, 0], "v_cache": pool[1:, 1]})
    with pytest.raises(rapt.ArgumentError, match="v_cache overlaps k_cache"):
        checks.checked(WRITE_CACHE, call | {"k_cache": pool[1:4, 0], "v_cache": pool[2:, 0]})


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attns_decoding_step(causal, is_interleaved):
    def compute():
        (q, k, v), caches, angles = (
            torch.randn(3, 2, 3, 2, 16),
            torch.randn(2, 3, 20, 2, 16),
            torch.randn(20, 6),
        )
        filled, rows, padding = torch.tensor([[9, 4], [2, 0], [3, 0]], dtype=torch.int32)
        out = flash_attn.flash_attn_with_kvcache(
            q, *caches, k, v, angles.cos(), angles.sin(), filled, rows, padding, causal=causal,
            rotary_interleaved=is_interleaved,
        )  # fmt: skip
        return out, caches

    assert_close(*on_both(compute))


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this PyTorch cannot simulate a device in Python",
)
def test_programs_run_on_a_device_without_kernels_and_bad_indices_are_errors():
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    finished = subprocess.run(
        [sys.executable, Path(__file__).with_name("other_device_program.py")],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    for words in (
        "torch: Rapt has no kernels for other:0; it runs PyTorch's operations",
        "ArgumentError: k is on cpu, but q is on other:0",
        "BackendError: the backend argument asks for 'reference'",
        "ArgumentError: page_table[0, 0] is 7",
        "ArgumentError: slots holds 4",
        "TableIndexError: score_mod reads index 3",
        "TableIndexError: mask reads index 3",
        "TableIndexError: mask reads index (0, 0, 1, 0)",  # The FlexAttention list that is wrong.
    ):
        assert words in finished.stdout
