"""Gradients where backward passes tend to go wrong: empty rows, extreme scores and odd layouts."""

import itertools
import math

import pytest
import torch

from support.accuracy import (
    GradientExpectation,
    assert_same_bits,
    check_gradients,
    check_gradients_tightly,
)
from support.arrays import far_apart, fenced, map_arrays
from support.calls import Result, backends_for, dense_call, packed_call, run
from support.gradients import differentiable_inputs, normal_upstream, run_backward


def check_on_every_backend(call, upstream):
    expectation = GradientExpectation(call, upstream)
    for backend in backends_for(call["q"].dtype):
        print("on", backend)
        expectation.check(run_backward(call, upstream, backend))


def assert_all_zero(*gradients):
    assert all((gradient == 0).all() for gradient in gradients)


def learned(heads, q_length, k_length):
    return {"bias": torch.randn(1, heads, q_length, k_length), "sinks": torch.randn(heads)}


TIGHT_CALLS = {
    "tiny": lambda: dense_call((1, 2, 16, 8)),
    "cross": lambda: dense_call((1, 1, 70, 64), (1, 1, 130, 64)),
    "causal": lambda: dense_call((1, 2, 50, 128), (1, 1, 50, 128), causal=True),
    "decode": lambda: dense_call((1, 4, 1, 64), (1, 1, 500, 64)),
    "softcap": lambda: dense_call((1, 1, 70, 32), (1, 1, 90, 32), softcap=50.0),
    "learned": lambda: dense_call((2, 4, 40, 16), (2, 2, 50, 16), **learned(4, 40, 50)),
    "dropout": lambda: dense_call((1, 1, 70, 32), (1, 1, 90, 32), dropout=0.1, seed=1),
}


@pytest.mark.parametrize("name", TIGHT_CALLS)
def test_fp32_gradients_pass_the_tight_check(backend, name):
    check_gradients_tightly(
        TIGHT_CALLS[name],
        lambda call, upstream: run_backward(call, upstream, backend),
        through_lse=name == "learned",
    )


@pytest.mark.parametrize("dim", [1, 3, 17, 65, 1024])
def test_head_sizes_from_1_to_1024(queries, dim):
    call = dense_call((1, 2, queries, dim), (1, 1, 67, dim), value_dim=1025 - dim)
    check_on_every_backend(call, normal_upstream(call))


@pytest.mark.parametrize("storage", ["dense", "packed"])
@pytest.mark.parametrize(
    "shape", list(itertools.product([1, 3], [1, 4], [1, 50], [1, 70])), ids=str
)
def test_a_bias_gets_its_gradient_in_its_own_shape(shape, storage):
    options = {"bias": torch.randn(shape), "causal": True, "sinks": torch.randn(4)}
    if storage == "dense":
        call = dense_call((3, 4, 50, 8), (3, 2, 70, 8), **options)
    else:
        call = packed_call([50, 1, 20], [60, 70, 9], dim=8, **options)
    # Without lse and a sink, a bias that is constant along the keys would have no gradient.
    check_on_every_backend(call, normal_upstream(call, lse=True))


def test_triangle_attention_sums_each_bias_over_its_own_axes(dtype):
    padding = torch.where(torch.rand(2, 21, 1, 1, 21) < 0.8, 0.0, -1e4)
    biases = [padding.to(dtype), torch.randn(2, 1, 3, 21, 21).to(dtype)]
    call = dense_call((2, 21, 3, 21, 8), dtype=dtype, bias=biases)
    check_on_every_backend(call, normal_upstream(call))


def test_a_tensor_used_several_times_gets_the_sum_of_its_gradients(backend):
    x, bias = torch.randn(1, 70, 2, 16), torch.randn(70, 70)
    call = {"q": x, "k": x, "v": x, "bias": [bias, bias]}
    upstream = normal_upstream(call)
    apart = check_gradients(call, backend, upstream)
    x.requires_grad_(), bias.requires_grad_()
    run(call, backend).out.backward(upstream.out)
    assert_same_bits(bias.grad, apart["bias0"] + apart["bias1"])
    orders = itertools.permutations(apart[name] for name in "qkv")
    assert any(torch.equal(x.grad, a + b + c) for a, b, c in orders)


def test_a_row_with_no_visible_key_has_no_gradient(backend, dtype):
    mask = torch.ones(6, 10, dtype=torch.bool).tril()
    mask[5] = False
    call = dense_call((1, 2, 6, 8), (1, 2, 10, 8), dtype=dtype, mask=mask, bias=torch.randn(6, 10))
    gradients = check_gradients(call, backend, normal_upstream(call, lse=True))
    assert_all_zero(gradients["q"][:, :, 5], gradients["bias0"][5])


def test_the_lse_of_an_empty_row_passes_its_gradient_to_the_sink(backend, queries):
    sinks = torch.tensor([1.5, -200.0, 3e4, -math.inf])
    call = dense_call((1, 4, queries, 8), (1, 2, 9, 8), key_mask=torch.zeros(1, 9, dtype=bool))
    upstream = normal_upstream(call)._replace(lse=torch.ones(1, 4, queries))
    gradients = run_backward(call | {"sinks": sinks}, upstream, backend)
    assert gradients.pop("sinks").tolist() == [queries, queries, queries, 0]
    assert_all_zero(*gradients.values())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q_shape", "k_shape"),
    [
        pytest.param((2, 2, 4, 64), (2, 2, 0, 64), id="no keys"),
        pytest.param((2, 2, 0, 64), (2, 2, 4, 64), id="no queries"),
        pytest.param((0, 2, 4, 64), (0, 2, 4, 64), id="no sequences"),
        pytest.param((2, 0, 4, 64), (2, 2, 4, 64), id="no query heads"),
    ],
)
def test_with_no_pairs_every_gradient_is_zero(backend, dtype, q_shape, k_shape, causal):
    call = dense_call(q_shape, k_shape, dtype=dtype, causal=causal, bias=torch.ones(1, 1))
    gradients = run_backward(call, normal_upstream(call, lse=True), backend)
    assert_all_zero(*gradients.values())


@pytest.mark.parametrize(
    ("offsets", "outside"),
    [([0, 4, 10], [10, 11]), ([3, 4, 12], [0, 1, 2]), ([5, 5], range(12))],
    ids=["after", "before", "one empty sequence"],
)
def test_tokens_outside_every_sequence_have_no_gradient(backend, dtype, offsets, outside):
    call = packed_call([12], [12], heads=(2, 2), dtype=dtype, sinks=torch.randn(2))
    call |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    upstream, outside = normal_upstream(call, lse=True), list(outside)
    expectation = GradientExpectation(call, upstream)
    for array in (call["q"], call["k"], call["v"], upstream.out, upstream.lse.T):
        array[outside] = math.nan

    # Freed at once, for the allocator to hand out again.
    [torch.full_like(call["q"], math.nan) for _ in range(4)]
    gradients = run_backward(call, upstream, backend)
    expectation.check(gradients)
    assert_all_zero(*(gradients[name][outside] for name in "qkv"))


def test_packed_sequences_may_lack_queries_or_keys(dtype):
    call = packed_call([0, 3, 70, 0, 2], [5, 0, 70, 0, 9], dtype=dtype, causal=True)
    check_on_every_backend(call, normal_upstream(call, lse=True))


def test_a_row_biased_by_finfo_min_keeps_equal_weights_in_the_backward_pass(backend):
    bias = torch.ones(3, 3)
    bias[0] = torch.finfo(torch.float32).min
    call = dense_call((1, 1, 3, 4))
    upstream = normal_upstream(call)
    gradients = run_backward(call | {"bias": bias}, upstream, backend)
    assert all(gradient.isfinite().all() for gradient in gradients.values())

    # So large a bias swallows the scores, as a query of zeros would; only dk tells the two apart.
    # Weights recomputed from a rounded lse would be 1 each, and not a third.
    call["q"][:, :, 0] = 0
    del gradients["k"]
    GradientExpectation(call | {"bias": torch.ones(3, 3)}, upstream).check(gradients)


@pytest.mark.parametrize("silenced", [slice(0, 128), slice(32, 160)], ids=["first", "last"])
def test_keys_biased_by_finfo_min_get_no_gradient_beside_others(backend, dtype, queries, silenced):
    bias = torch.zeros(1, 1, 1, 160, dtype=dtype)
    bias[..., silenced] = torch.finfo(dtype).min
    call = dense_call((1, 1, queries, 4), (1, 1, 160, 4), dtype=dtype)
    upstream = normal_upstream(call)
    masked = GradientExpectation(call | {"mask": bias == 0, "bias": bias * 0}, upstream)
    masked.check(run_backward(call | {"bias": bias}, upstream, backend))


def test_a_single_key_takes_the_whole_gradient_of_the_output(backend):
    # Each head is a draw of its own; the first has the lowest score.
    call = dense_call((1, 200, 1, 16), dtype=torch.float16)
    call |= {name: 3 * call[name] for name in "qkv"}
    call["q"][:, 0], call["k"][:, 0] = 6, -6
    upstream = normal_upstream(call)
    assert_same_bits(check_gradients(call, backend, upstream)["v"], upstream.out)


def test_a_huge_score_leaves_the_gradients_finite(backend):
    huge = torch.full((1, 1, 1, 64), 133120, dtype=torch.bfloat16)
    call = {"q": huge, "k": huge, "v": huge}
    upstream = normal_upstream(call)
    gradients = run_backward(call, upstream, backend)
    assert_same_bits(gradients["v"], upstream.out)
    assert all(gradient.isfinite().all() for gradient in gradients.values())


def test_sums_over_many_queries_are_not_kept_in_half_precision(backend):
    call = dense_call((1, 2, 2048, 16), (1, 1, 1, 16), dtype=torch.float16)
    gradients = run_backward(call, Result(torch.ones_like(call["q"]), None), backend)
    assert (gradients["v"] == 4096).all()


def test_a_nan_query_shows_in_its_own_row_and_head_only(backend, queries):
    call = dense_call((1, 2, queries, 8), (1, 2, 90, 8))
    call["q"][0, 1, 0, 3] = math.nan
    gradients = run_backward(call, normal_upstream(call), backend)
    assert gradients["q"].isnan().any(-1).nonzero().tolist() == [[0, 1, 0]]
    for name in "kv":
        assert gradients[name][0, 0].isfinite().all()
        assert gradients[name][0, 1].isnan().all()


UPSTREAM_LAYOUTS = {
    "permuted": lambda x: (
        x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1])
    ),
    "every second column": lambda x: torch.stack([x, x * math.nan], -1)[..., 0],
    "all strides 0": lambda x: x.flatten()[0].expand_as(x),
}


@pytest.mark.parametrize("layout", UPSTREAM_LAYOUTS)
def test_an_upstream_gradient_may_be_laid_out_unlike_its_result(backend, layout):
    call = dense_call((2, 32, 4, 128), (2, 32, 1, 128), dtype=torch.float16, layout="bshd")
    odd = Result(*map(UPSTREAM_LAYOUTS[layout], normal_upstream(call, lse=True)))
    expected = check_gradients(call, backend, Result(*(x.contiguous() for x in odd)))
    assert_same_bits(run_backward(call, odd, backend), expected)


@pytest.mark.parametrize("axis", range(4))
def test_an_upstream_gradient_may_reach_past_32_bits(backend, axis):
    call = dense_call((3, 3, 3, 3), dtype=torch.float16)
    upstream = normal_upstream(call)
    spread = Result(far_apart(upstream.out, axis, 2**30 + 64), None)
    assert_same_bits(run_backward(call, spread, backend), run_backward(call, upstream, backend))


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("lengths", [(1, 1), (3, 67), (17, 5), (193, 63)], ids=str)
def test_the_backward_pass_reads_no_array_past_its_edge(backend, dtype, lengths, side):
    q_length, k_length = lengths
    options = {"mask": torch.rand(lengths) < 0.9, **learned(3, q_length, k_length)}
    call = dense_call((1, 3, q_length, 13), (1, 1, k_length, 13), dtype=dtype, **options)
    upstream = normal_upstream(call, lse=True)
    guarded = map_arrays(lambda x: fenced(x, side), call)
    gradients = run_backward(guarded, Result(*(fenced(x, side) for x in upstream)), backend)
    assert_same_bits(gradients, run_backward(call, upstream, backend))


def test_the_backward_pass_leaves_what_it_reads_unchanged(backend, queries):
    call = dense_call((1, 2, queries, 8), (1, 1, 90, 8), **learned(2, queries, 90))
    upstream = normal_upstream(call, lse=True)
    read = (*differentiable_inputs(call).values(), *upstream)
    before = tuple(array.clone() for array in read)
    run_backward(call, upstream, backend)
    assert_same_bits(read, before)
