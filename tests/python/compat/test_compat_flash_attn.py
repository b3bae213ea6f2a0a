"""The flash-attn functions against flash-attn's own definition, in float64."""

import inspect
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import rapt
from rapt.compat import _count, flash_attn
from rapt.compat.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_unpadded_func,
    flash_attn_unpadded_kvpacked_func,
    flash_attn_unpadded_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from support.accuracy import Expectation, assert_same_bits
from support.calls import offsets_of
from support.errors import assert_names
from support.flash_attn import each_sequence, one_sequence

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
TAIL_1X = (
    "dropout_p=0.0, softmax_scale=None, causal=False, return_attn_probs=False, deterministic=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "flash_attn_varlen_func": f"q, k, v, {LENGTHS}, {TAIL}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {TAIL}",
    "flash_attn_unpadded_func": f"q, k, v, {LENGTHS}, {TAIL_1X}",
    "flash_attn_unpadded_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL_1X}",
    "flash_attn_unpadded_kvpacked_func": f"q, kv, {LENGTHS}, {TAIL_1X}",
}
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window_size": (2, 1)},
    "left side": {"window_size": (1, -1)},
    "side wider than the keys": {"window_size": (-1, 5)},
    "causal window": {"causal": True, "window_size": (2, 3)},
    "zero scale": {"softmax_scale": 0.0, "causal": True},
    "negative scale": {"softmax_scale": -0.4, "causal": True},
    "softcap": {"softcap": 1.5},
    "causal alibi": {"alibi_slopes": SLOPES, "causal": True},
    "everything": {
        "softmax_scale": 0.7,
        "window_size": (4, 2),
        "softcap": 2.0,
        "alibi_slopes": torch.stack([SLOPES, SLOPES.flip(0), 3 * SLOPES]),
    },
}


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assert_same_gradients(actual, expected, inputs):
    upstream = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (actual, expected)))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_flash_attns(name):
    function = getattr(flash_attn, name)
    parameters = inspect.signature(function).parameters.values()
    assert {p.kind for p in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]
    assert getattr(flash_attn.flash_attn_interface, name) is function


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (1, 9), (3, 9), (13, 4)])
def test_dense_results_and_gradients(options, queries, keys):
    q, k, v = normal(3, queries, 4, 5), normal(3, keys, 2, 5), normal(3, keys, 2, 5)
    out, lse, dropped = flash_attn_func(q, k, v, **options, return_attn_probs=True)
    outs, lses, _ = each_sequence(q, k, v, **options)
    assert_close(lse, torch.stack(lses))
    assert dropped.numel() == 0
    assert out.is_contiguous()
    assert_same_gradients(out, torch.stack(outs), (q, k, v))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [([3, 9, 1], [8, 4, 6]), ([0, 4, 2], [3, 0, 2])])
def test_varlen_results_and_gradients(options, queries, keys):
    q, k, v = normal(sum(queries), 4, 5), normal(sum(keys), 2, 5), normal(sum(keys), 2, 5)
    lengths = offsets_of(queries), offsets_of(keys), max(queries), max(keys)
    out, lse, _ = flash_attn_varlen_func(q, k, v, *lengths, **options, return_attn_probs=True)
    outs, lses, _ = each_sequence(q.split(queries), k.split(keys), v.split(keys), **options)
    assert_close(lse, torch.cat(lses, 1))
    assert_same_gradients(out, torch.cat(outs), (q, k, v))


def test_stacked_forms_take_every_option_by_position():
    tail = (0.0, 0.7, True, (3, -1), 2.0, SLOPES, True, True)
    qkv, offsets = normal(2, 6, 3, 4, 8), offsets_of([6, 6])
    flat = qkv.flatten(0, 1)
    results = [
        flash_attn_qkvpacked_func(qkv, *tail),
        flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *tail),
        flash_attn_varlen_qkvpacked_func(flat, offsets, 6, *tail),
        flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], offsets, offsets, 6, 6, *tail),
    ]
    for out, _, _ in results:
        outs = [one_sequence(*entry.unbind(1), *tail[1:6])[0] for entry in qkv]
        assert_same_gradients(out, torch.stack(outs).view(out.shape), qkv)


def test_the_1x_functions_have_their_own_order_and_alignment():
    qkv, own, keys = normal(6, 3, 2, 8), offsets_of([4]), offsets_of([6])
    q, k, v = qkv.unbind(1)
    tail = (0.0, 0.3, True, True)
    # Aligned at the first key, the first four queries are those of a square causal call.
    expected = one_sequence(q, k, v, 0.3, True)[0]
    assert_close(flash_attn_unpadded_qkvpacked_func(qkv, keys, 6, *tail)[0], expected)
    assert_close(flash_attn_unpadded_func(q[:4], k, v, own, keys, 4, 6, *tail)[0], expected[:4])
    out, _, _ = flash_attn_unpadded_kvpacked_func(q[:4], qkv[:, 1:], own, keys, 4, 6, *tail)
    assert_close(out, expected[:4])


@pytest.mark.parametrize(("version", "seen"), [("2.0.9", 1), ("2", 1), ("2.1.0", 5), ("2.10", 5)])
def test_causal_alignment_is_that_of_the_presented_release(monkeypatch, version, seen):
    monkeypatch.setattr(flash_attn, "__version__", version)
    q, k, v = normal(1, 1, 2, 8), normal(1, 5, 2, 8), normal(1, 5, 2, 8)
    expected = one_sequence(q[0], k[0, :seen], v[0, :seen])[0]
    assert_close(flash_attn_func(q, k, v, causal=True)[0], expected)


def test_any_type_and_head_size_gives_qs_type_and_an_fp32_lse(dtype):
    q, k, v = (torch.randn(2, 20, 2, size).to(dtype) for size in (301, 301, 7))
    out, lse, _ = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    Expectation({"q": q, "k": k, "v": v, "causal": True}).check_output(out)


def test_autocast_changes_nothing(dtype):
    qkv = torch.randn(1, 9, 3, 2, 8).to(dtype)
    with torch.autocast("cpu"):
        out = flash_attn_qkvpacked_func(qkv)
    assert_same_bits(out, flash_attn_qkvpacked_func(qkv))


@pytest.mark.parametrize(
    "spelling",
    [
        {"window_size": (-1, 0)},
        {"window_size": [-7, 0]},
        {"window_size": (None, 0)},
        {"window_size": (200, 0)},
        {"causal": True, "window_size": (2**70, 9)},
        {"causal": True, "softcap": -1.0, "deterministic": True},
    ],
    ids=str,
)
def test_spellings_of_one_call_give_the_same_bits(spelling):
    qkv = torch.randn(1, 200, 3, 2, 8)
    expected = flash_attn_qkvpacked_func(qkv, causal=True)
    assert_same_bits(flash_attn_qkvpacked_func(qkv, **spelling), expected)


@pytest.mark.parametrize(
    ("offsets", "longest"),
    [
        (torch.tensor([0, 4, 10], dtype=torch.int32), 1),
        (torch.tensor([0, 4, 10]), torch.tensor(4096)),
        (torch.tensor([0, -1, 4, -1, 10], dtype=torch.int32)[::2], 6),
        (torch.tensor([0, 4, 10, 10, 10], dtype=torch.int32), 6),
    ],
    ids=["max_seqlen too small", "int64 and a tensor", "strided", "repeated end"],
)
def test_only_the_values_of_the_offsets_matter(offsets, longest):
    qkv = torch.randn(10, 3, 2, 16)
    expected = flash_attn_varlen_qkvpacked_func(qkv, offsets_of([4, 6]), 6, causal=True)
    assert_same_bits(flash_attn_varlen_qkvpacked_func(qkv, offsets, longest, causal=True), expected)


def test_tokens_past_the_last_offset_get_zeros():
    q, k, v = (normal(12, 2, 16, dtype=torch.float32) for _ in range(3))
    offsets, upstream = offsets_of([4, 6]), torch.randn(12, 2, 16)
    # Once freed, these are what the allocator hands out next.
    [torch.full_like(q, math.nan) for _ in range(8)]
    out = flash_attn_varlen_func(q, k, v, offsets, offsets, 6, 6)
    for result in (out, *torch.autograd.grad(out, (q, k, v), upstream)):
        assert result[:10].isfinite().all()
        assert result[:10].any()
        assert not result[10:].any()


@pytest.mark.parametrize("offsets", [[0, 8, 16, 24], [0, 6, 4, 8], [-2, 4, 8]], ids=str)
def test_offsets_outside_the_tokens_are_refused(offsets):
    qkv = torch.randn(8, 3, 2, 16)
    with pytest.raises(rapt.ArgumentError, match="cu_seqlens"):
        flash_attn_varlen_qkvpacked_func(qkv, torch.tensor(offsets, dtype=torch.int32), 8)


@pytest.mark.parametrize("stored", [(128, 4, 32, 2), (1, 1, 1, 1)], ids=["permuted", "stride 0"])
def test_the_layout_of_the_incoming_gradient_does_not_matter(stored):
    inputs = [normal(2, 32, heads, 128, dtype=torch.float16) for heads in (4, 1, 1)]
    out = flash_attn_func(*inputs)
    upstream = torch.randn(stored).half().permute(3, 2, 1, 0).expand_as(out)
    expected = torch.autograd.grad(out, inputs, upstream.contiguous(), retain_graph=True)
    assert_same_bits(torch.autograd.grad(out, inputs, upstream), expected)


def test_gradients_flow_through_lse_beside_dead_rows():
    q, k, v = normal(1, 6, 2, 4), normal(1, 4, 2, 4), normal(1, 4, 2, 4)
    _, lse, _ = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert_same_gradients(lse[0], one_sequence(q[0], k[0], v[0], causal=True)[1], (q, k))


def test_slopes_are_constants_even_as_a_parameter():
    qkv, slopes = normal(1, 5, 3, 4, 8), torch.nn.Parameter(SLOPES.clone())
    flash_attn_qkvpacked_func(qkv, alibi_slopes=slopes).sum().backward()
    assert qkv.grad is not None
    assert slopes.grad is None


@pytest.mark.parametrize("storage", ["dense", "varlen"])
def test_s_dmask_shows_the_dropout_that_made_the_output_and_gradients(storage):
    queries, keys = ([40, 40], [140, 140]) if storage == "dense" else ([40, 7], [30, 140])
    q, k, v = normal(sum(queries), 4, 8), normal(sum(keys), 2, 8), normal(sum(keys), 2, 8)
    options = {"causal": True, "softcap": 3.0}

    def run(**keywords):
        torch.manual_seed(5)
        if storage == "dense":
            return flash_attn_func(*(x.unflatten(0, (2, -1)) for x in (q, k, v)), 0.25, **keywords)
        lengths = offsets_of(queries), offsets_of(keys), 40, 140
        return flash_attn_varlen_func(q, k, v, *lengths, 0.25, **keywords)

    out, _, signed = run(**options, return_attn_probs=True)
    assert_same_bits(out, run(**options))
    assert signed.shape == (2, 4, 128, 256)
    assert (signed < 0).sum() / (signed != 0).sum() == pytest.approx(0.25, abs=0.02)

    _, _, all_weights = each_sequence(q.split(queries), k.split(keys), v.split(keys), **options)
    outs = []
    for own, weights, values in zip(signed, all_weights, v.split(keys), strict=True):
        own = own[:, : weights.shape[1], : weights.shape[2]]
        # flash-attn's tests take each block of keys to be relative to the maximum from there on.
        size = flash_attn.flash_attn_interface._get_block_size_n(own.device, 8, True, True)
        for first in range(0, own.shape[-1], size):
            largest = weights[..., first:].amax(-1, keepdim=True)
            block = slice(first, first + size)
            assert_close(own[..., block].abs() * largest, weights[..., block])
        survivors = weights * (own > 0) / 0.75
        outs.append(torch.einsum("hij,jhd->ihd", survivors, values.repeat_interleave(2, 1)))
    assert_same_gradients(out.view(-1, 4, 8), torch.cat(outs), (q, k, v))


def test_dropping_everything_gives_zeros():
    qkv = normal(1, 5, 3, 2, 8)
    out = flash_attn_qkvpacked_func(qkv, 1.0)
    assert not out.any()
    assert not torch.autograd.grad(out.sum(), qkv)[0].any()


def test_empty_batches_and_sequences():
    assert flash_attn_qkvpacked_func(normal(0, 5, 3, 2, 8)).shape == (0, 5, 2, 8)
    out, lse, _ = flash_attn_kvpacked_func(
        normal(2, 4, 2, 8), normal(2, 0, 2, 2, 8), return_attn_probs=True
    )
    assert not out.any()
    assert (lse == math.inf).all()


def test_one_graph_serves_every_length_and_a_tensor_max_seqlen():
    def both(q, kv, offsets, longest):
        packed, lse, _ = flash_attn_varlen_kvpacked_func(
            q, kv, offsets, offsets, longest, longest, window_size=(3, -1), return_attn_probs=True
        )
        dense = flash_attn_kvpacked_func(q[None], kv[None], causal=True)
        return packed + dense[0] + lse.T[..., None]

    compiled = torch.compile(both, backend="eager", fullgraph=True, dynamic=True)
    for lengths, stance in [([4, 6], "default"), ([9, 1, 3], "fail_on_recompile")]:
        q, kv = normal(sum(lengths), 4, 16), normal(sum(lengths), 2, 4, 16)
        arguments = q, kv, offsets_of(lengths), torch.tensor(max(lengths))
        with torch.compiler.set_stance(stance):
            assert_same_gradients(compiled(*arguments), both(*arguments), (q, kv))


@pytest.mark.parametrize("name", SIGNATURES)
def test_each_call_is_counted_once(name):
    rows = (1, 4) if "cu_seqlens" not in SIGNATURES[name] else (4,)
    stacks = {"qkv": (3,), "kv": (2,)}
    arguments = [
        offsets_of([4]) if "seqlen" in word else torch.randn(*rows, *stacks.get(word, ()), 2, 8)
        for word in itertools.takewhile(lambda word: "=" not in word, SIGNATURES[name].split(", "))
    ]
    before = _count.counts()
    getattr(flash_attn, name)(*arguments, dropout_p=0.5, return_attn_probs=True)
    assert _count.counts() == before | {"flash_attn": before["flash_attn"] + 1}


X, OFFSETS = torch.zeros(4, 2, 8), offsets_of([4])
REFUSALS = {
    "q": (lambda: flash_attn_func(X, X, X), rapt.ArgumentError),
    "k": (lambda: flash_attn_func(X[None], X[None].numpy(), X[None]), rapt.ArgumentTypeError),
    "qkv": (lambda: flash_attn_qkvpacked_func(torch.zeros(1, 4, 2, 3, 8)), rapt.ArgumentError),
    "kv": (lambda: flash_attn_varlen_kvpacked_func(X, X, OFFSETS, OFFSETS, 4, 4), ValueError),
    "window_size": (lambda: flash_attn_func(*[X[None]] * 3, window_size=3), rapt.ArgumentTypeError),
    "softcap": (lambda: flash_attn_func(*[X[None]] * 3, softcap=math.nan), rapt.ArgumentError),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_its_cause_and_is_not_counted(name):
    call, error_type = REFUSALS[name]
    before = _count.counts()
    with pytest.raises(error_type) as raised:
        call()
    assert_names(raised.value, name)
    assert _count.counts() == before
