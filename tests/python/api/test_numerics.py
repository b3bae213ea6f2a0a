"""NaN, extreme scores, long sums and rounding."""

import math

import pytest
import torch

from rapt._cli import machine as _machine
from support.accuracy import Expectation, assert_same_bits, check
from support.calls import (
    CPU_BACKENDS,
    FP64_BACKENDS,
    backend_or_torch,  # noqa: F401
    dense_call,
    run,
)


def rounds_weights(backend):
    """Whether it multiplies bfloat16 as it is, for a result in that type."""
    return backend == "cpu-amx" or (backend == "cpu-avx512" and _machine.multiplies_bfloat16())


def test_nan_in_the_unused_tail_of_a_cache_does_not_reach_the_output(backend):
    used = torch.arange(3) < torch.tensor([[1], [3]])
    cache = torch.where(used, 0.5, math.nan)[..., None, None].repeat(1, 1, 1, 64).half()
    call = {"q": torch.full((2, 1, 1, 64), 0.5).half(), "k": cache, "v": cache}
    packed = {name: x.flatten(0, 1) for name, x in call.items()}
    for variant in (
        call | {"key_mask": used},
        call | {"causal": True, "q_start": [0, 2]},
        packed | {"cu_seqlens_q": [0, 1, 1, 2], "cu_seqlens_k": [0, 1, 3, 6]},
    ):
        assert (run(variant, backend).out == 0.5).all()


@pytest.mark.parametrize(
    "hiding",
    [
        {"mask": torch.tensor([[True, False], [True, False]])},
        {"key_mask": torch.tensor([True, False])},
        {"bias": torch.tensor([[0.0, -math.inf], [0.0, -math.inf]])},
    ],
    ids=lambda hiding: next(iter(hiding)),
)
def test_nan_in_a_hidden_key_does_not_spread(backend, hiding):
    call = dense_call((1, 2, 4), **hiding)
    call["k"][0, 1, 0] = math.nan
    assert_same_bits(run(call, backend).out, call["v"][:, :1].expand(1, 2, 4))


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_a_bias_is_ignored_where_a_mask_hides(backend, queries, garbage):
    mask, bias = torch.rand(queries, 90) < 0.5, torch.randn(queries, 90)
    call = dense_call((1, 2, queries, 8), (1, 2, 90, 8), mask=mask, bias=bias)
    dirty = call | {"bias": bias.masked_fill(~mask, garbage)}
    assert_same_bits(run(dirty, backend), check(call, backend))


def test_nan_queries_give_nan(backend, dtype):
    call = dense_call((2, 4, 16, 8), dtype=dtype)
    call["q"].fill_(math.nan)
    out, lse = run(call, backend)
    assert out.isnan().all()
    assert lse.isnan().all()


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"softcap": 5.0}, {"sinks": [0.0] * 4}], ids=str
)
@pytest.mark.parametrize("q_length", [2, 16, 70])
def test_one_nan_query_spoils_only_its_row(backend, q_length, options):
    call = dense_call((2, 4, q_length, 8), (2, 2, 150, 8), **options)
    call["q"][1, 2, 1, 5] = math.nan
    out, _ = check(call, backend)
    assert out.isnan().all(-1).nonzero().tolist() == [[1, 2, 1]]


@pytest.mark.parametrize("key", [0, 1500, 2999])
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_visible_nan_stays_nan_and_stays_in_its_head(backend, queries, name, key):
    call = dense_call((1, 2, queries, 4), (1, 2, 3000, 4))
    clean = run(call, backend).out
    call[name][0, 1, key] = math.nan
    out = run(call, backend).out
    assert out[0, 1].isnan().all()
    assert_same_bits(out[0, 0], clean[0, 0])


def test_a_visible_nan_in_a_bias_spoils_only_its_row(backend, queries):
    bias = torch.randn(1, 2, queries, 150)
    bias[0, 1, 0, 70] = math.nan
    out, _ = check(dense_call((1, 2, queries, 8), (1, 1, 150, 8), bias=bias), backend)
    assert out.isnan().all(-1).nonzero().tolist() == [[0, 1, 0]]


def test_a_nan_score_is_not_mistaken_for_an_empty_row(backend, queries):
    call = dense_call((1, 1, queries, 8), (1, 1, 150, 8), key_mask=torch.arange(150)[None] == 77)
    call["k"][0, 0, 77, 0] = math.nan
    assert run(call, backend).out.isnan().all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("keys", [1, 128])
def test_a_huge_score_does_not_overflow(backend, queries, keys, sign):
    kv = torch.full((1, 1, keys, 64), 133120.0, dtype=torch.bfloat16)
    q = sign * kv[:, :, :1].repeat(1, 1, queries, 1)
    assert (run({"q": q, "k": kv, "v": kv, "layout": "bhsd"}, backend).out == 133120).all()


def test_scores_near_the_largest_float_pick_the_best_key(backend, queries):
    call = dense_call((1, 1, queries, 1), (1, 1, 200, 1), value_dim=8)
    call["q"].fill_(1.8e19)
    call["k"] = torch.linspace(-1.8e19, 1.8e19, 200).roll(77).view(1, 1, 200, 1)
    assert_same_bits(run(call, backend).out, call["v"][:, :, 76:77].expand(1, 1, queries, 8))


@pytest.mark.parametrize("step", [0.05, 3.0, -3.0])
def test_a_maximum_that_keeps_moving(backend, queries, step):
    bias = step * torch.arange(700.0).view(1, 1, 1, 700)
    check(dense_call((1, 1, queries, 8), (1, 1, 700, 8), bias=bias), backend)


@pytest.mark.parametrize("sink", [-300.0, 40.0, 300.0])
def test_a_sink_far_from_the_scores(backend, queries, sink):
    check(dense_call((1, 1, queries, 8), (1, 1, 90, 8), sinks=[sink]), backend)


@pytest.mark.parametrize("softcap", [1e-3, 1e4, 1e30])
def test_softcap_is_accurate_far_from_the_scores(backend, queries, softcap):
    check(dense_call((1, 1, queries, 8), (1, 1, 90, 8), softcap=softcap), backend)


def test_a_score_at_the_softcap_changes_no_bit_of_the_small_ones_beside_it(backend):
    call = dense_call((1, 1, 60, 8), softcap=30.0, causal=True)
    before = run(call, backend).out
    call["k"][:, :, 40] *= 1000
    out, _ = check(call, backend)
    assert torch.equal(out[:, :, :40], before[:, :, :40])


@pytest.mark.parametrize("scale", [0.0, -0.0, -0.5])
def test_a_zero_or_negative_scale_is_used_as_given(backend, queries, scale):
    check(dense_call((1, 2, queries, 16), (1, 2, 90, 16), scale=scale, causal=True), backend)


def test_a_single_key_gives_its_value(backend):
    for _ in range(50):
        call = dense_call((1, 1, 1, 16), dtype=torch.float16)
        call |= {name: 3 * call[name] for name in "qkv"}
        assert torch.equal(run(call, backend).out, call["v"])
    call["q"].fill_(6)
    call["k"].fill_(-6)
    assert torch.equal(run(call, backend).out, call["v"])


def test_a_long_half_precision_sum_does_not_overflow(backend, queries):
    call = dense_call((1, 1, queries, 16), (1, 1, 4096, 16), dtype=torch.float16)
    call["q"].zero_()
    call["v"].fill_(100)
    assert (run(call, backend).out == 100).all()


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_inputs_are_summed_in_fp32_and_rounded_once(backend, queries, narrow):
    call = dense_call((1, 2, queries, 40), (1, 1, 300, 40), dtype=narrow, scale=0.7)
    wide = run(call | {"out": torch.empty(1, 2, queries, 40)}, backend)
    Expectation(call | {"q": call["q"].float()}).check(wide)
    if narrow is torch.bfloat16 and rounds_weights(backend):
        Expectation(call).check(run(call, backend))
    else:
        assert_same_bits(run(call, backend).out, wide.out.to(narrow))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_every_normal_16_bit_value_survives_a_call(backend, narrow):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow)
    # Subnormal bf16 values are subnormal in fp32 too, where a kernel may flush them.
    values[values.float().abs() < torch.finfo(torch.float32).tiny] = 0
    call = dense_call((64, 1, 1, 8), dtype=narrow) | {"v": values.view(64, 1, 1, 1024)}
    torch.testing.assert_close(run(call, backend).out, call["v"], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_the_output_is_rounded_to_nearest_even(backend, queries, narrow):
    eps = torch.finfo(narrow).eps
    ties = [1 + eps / 2, 1 + 3 * eps / 2, -1 - eps / 2, 2 - eps / 2]
    limits = [65519.0, 65520.0, 3.4e38, 2.0**-25, 3 * 2.0**-25, 1e-6]
    v = torch.cat([torch.tensor(ties + limits), torch.randn(27)]).view(1, 1, 1, 37)
    call = dense_call((1, 1, queries, 8), (1, 1, 1, 8)) | {"v": v}
    out = run(call | {"out": torch.empty(1, 1, queries, 37, dtype=narrow)}, backend).out
    assert_same_bits(out, v.to(narrow).expand_as(out))


@pytest.mark.parametrize("name", FP64_BACKENDS)
def test_fp64_keeps_its_range_and_the_digits_of_its_options(name, queries):
    call = dense_call((1, 1, queries, 8), (1, 1, 90, 8), dtype=torch.float64)
    call |= {"scale": 1 / 3, "softcap": 10 / 3, "alibi": [1 / 70], "sinks": [1 / 7]}
    out, lse = check(call, name)
    big = 2.0**400
    rescaled = {"q": call["q"] * big, "k": call["k"] / big, "v": call["v"] * big}
    assert_same_bits(run(call | rescaled, name), (out * big, lse))


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_the_callers_floating_point_mode_is_kept_and_changes_nothing(backend, queries):
    call = dense_call((1, 2, queries, 8), (1, 2, 90, 8))
    call["v"] *= 1e-38
    smallest = math.ulp(0.0)
    expected = run(call, backend)
    assert smallest * 2 > 0

    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormal numbers")
    try:
        flushed = run(call, backend)
        still_flushing = smallest * 2 == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert_same_bits(flushed, expected)
