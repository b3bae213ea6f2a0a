"""The SDPA drop-in against PyTorch's math kernel in float64."""

import inspect
import itertools
import math

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import rapt
from rapt.compat import _count
from rapt.compat.sdpa import scaled_dot_product_attention as sdpa
from support.accuracy import Expectation, assert_same_bits
from support.errors import assert_names
from support.graphs import compiled
from support.processes import needs_procfs, peak_growth_megabytes

# The axes of q, k and v before their tokens.
BROADCASTS = [
    ((), (), ()),
    ((3,), (3,), (3,)),
    ((2, 4), (2, 4), (2, 4)),
    ((2, 3, 2, 4),) * 3,
    ((2, 4), (2, 1), (2, 1)),
    ((2, 4), (1, 4), (2, 1)),
    ((1, 1), (2, 4), (2, 4)),
    ((2, 1), (), (4,)),
    ((), (3, 1, 4), (2, 1)),
    ((0, 4), (1, 4), (0, 1)),
    ((2, 0), (2, 1), (2, 0)),
]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def inputs(leading=((2, 4),) * 3, queries=5, keys=7, dim=8, value_dim=3):
    q, k, v = leading
    return normal(*q, queries, dim), normal(*k, keys, dim), normal(*v, keys, value_dim)


def mask_of(kind, *shape):
    return torch.rand(shape) < 0.6 if kind == "bool" else normal(*shape)


def pytorch(*arguments, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*arguments, **keywords)


def assert_same_gradients(actual, expected, tensors):
    assert_close(actual, expected)
    wanted = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    upstream = torch.randn_like(expected)

    def gradients(out):
        # With nothing to compute, PyTorch returns zeros that may depend on no input.
        if not out.requires_grad:
            return [torch.zeros_like(tensor) for tensor in wanted]
        return torch.autograd.grad(out, wanted, upstream, materialize_grads=True)

    assert_close(gradients(actual), gradients(expected))


def assert_as_pytorch(*tensors, **keywords):
    assert_same_gradients(sdpa(*tensors, **keywords), pytorch(*tensors, **keywords), tensors)


def test_the_signature_is_pytorchs():
    signature = inspect.signature(sdpa)
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])
    assert str(bare) == (
        "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, "
        "scale=None, enable_gqa=False)"
    )


@pytest.mark.parametrize("leading", BROADCASTS, ids=str)
def test_ranks_and_broadcasts(leading):
    q, k, v = inputs(leading)
    whole = torch.broadcast_shapes(*leading)
    # Given an empty input, PyTorch forgets to broadcast.
    expected = pytorch(*(x.expand(*whole, -1, -1) for x in (q, k, v)), is_causal=True)
    assert_same_gradients(sdpa(q, k, v, is_causal=True), expected, (q, k, v))


@pytest.mark.parametrize("scale", [None, 0.3, 0.0, -0.5])
@pytest.mark.parametrize(("queries", "keys"), [(1, 6), (3, 6), (6, 3)])
def test_is_causal_aligns_the_first_query_with_the_first_key(scale, queries, keys):
    assert_as_pytorch(*inputs(queries=queries, keys=keys), is_causal=True, scale=scale)


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize(
    "shape", [(), (7,), (5, 7), (1, 7), (5, 1), (4, 5, 7), (4, 1, 1, 7), (1, 4, 5, 7)], ids=str
)
def test_masks_broadcast_from_the_right(kind, shape):
    assert_as_pytorch(*inputs(((4, 4),) * 3), mask_of(kind, *shape))


@pytest.mark.parametrize("leading", [(), (3,), (2, 3, 2)], ids=str)
def test_masks_at_other_ranks(leading):
    assert_as_pytorch(*inputs((leading,) * 3), normal(*leading[-2:], 5, 7))


@pytest.mark.parametrize("mask_shape", [(5, 7), (12, 5, 7), (2, 1, 1, 7)], ids=str)
@pytest.mark.parametrize(("k_heads", "v_heads"), [(3, 3), (1, 4), (12, 2), (2, 4), (4, 6)])
def test_keys_and_values_may_be_grouped_differently(k_heads, v_heads, mask_shape):
    tensors = inputs(((2, 12), (2, k_heads), (1, v_heads)))
    assert_as_pytorch(*tensors, normal(*mask_shape), enable_gqa=True)


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_mask_combines_with_is_causal(kind):
    q, k, v = inputs()
    mask, future = mask_of(kind, 5, 7), ~torch.ones(5, 7, dtype=torch.bool).tril()
    expected = pytorch(q, k, v, mask.masked_fill(future, False if kind == "bool" else -math.inf))
    assert_same_gradients(sdpa(q, k, v, mask, 0.0, True), expected, (q, k, v, mask))


def test_a_hidden_row_is_zero_and_a_row_of_finfo_min_is_the_mean():
    q, k, v = inputs()
    mask = torch.zeros(5, 7)
    mask[0], mask[1] = -math.inf, torch.finfo(mask.dtype).min
    out = sdpa(q, k, v, mask)
    assert not out[:, :, 0].any()
    assert_close(out[:, :, 1], v.mean(-2))
    assert_as_pytorch(q, k, v, mask)


def test_nan_in_a_hidden_key_does_not_spread():
    q, k, v = (torch.randn(1, 2, 4) for _ in range(3))
    k[0, 1, 0] = math.nan
    assert_close(sdpa(q, k, v, torch.tensor([[True, False]] * 2)), v[:, :1].expand(1, 2, 4))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (5, 5), (7, 3)])
def test_causal_bias(make, queries, keys):
    q, k, v = inputs(queries=queries, keys=keys)
    diagonal = keys - queries if make is causal_lower_right else 0
    expected = pytorch(q, k, v, torch.ones(queries, keys, dtype=torch.bool).tril(diagonal))
    assert_same_gradients(sdpa(q, k, v, make(queries, keys)), expected, (q, k, v))


@pytest.mark.parametrize(
    "sizes",
    [{"keys": 0}, {"queries": 0}, {"dim": 0}, {"value_dim": 0}, {"dim": 301, "value_dim": 1}],
    ids=str,
)
def test_extreme_sizes(sizes):
    assert_as_pytorch(*inputs(**sizes), scale=0.1)


def test_narrow_types_with_an_fp32_mask(dtype):
    q, k, v = (x.detach().to(dtype) for x in inputs(queries=40, keys=70))
    bias = torch.randn(40, 70)
    out = sdpa(q, k, v, bias)
    assert out.dtype == dtype
    Expectation({"q": q, "k": k, "v": v, "bias": bias, "layout": "bhsd"}).check_output(out)


def test_autocast_unifies_the_types_and_spares_float64():
    wide = inputs()
    q, k, v = wide[0].bfloat16(), wide[1].float(), wide[2].float()
    with torch.autocast("cpu"):
        out = sdpa(q, k, v)
        assert sdpa(*wide).dtype == torch.float64
    assert_same_bits(out, sdpa(q, k.bfloat16(), v.bfloat16()))
    assert [g.dtype for g in torch.autograd.grad(out.sum(), (q, k))] == [q.dtype, k.dtype]
    with pytest.raises(rapt.ArgumentTypeError):
        sdpa(q, k, v)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2)], ids=str)
def test_the_result_has_pytorchs_strides(order):
    x = torch.randn(3, 4, 5, 8)[(0,) * (4 - len(order))].permute(order)
    out, expected = sdpa(x, x, x), functional.scaled_dot_product_attention(x, x, x)
    assert_close(out, expected)
    assert out.stride() == (expected if x.ndim == 4 else expected.contiguous()).stride()


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_a_result_with_its_tokens_first_is_right_in_both_passes(backend):
    def double(attend, x):
        return attend(*[x.transpose(1, 2)] * 3) * 2

    x = torch.randn(2, 5, 3, 8, dtype=torch.float64, requires_grad=True)
    out = (compiled(double, backend) if backend else double)(sdpa, x)
    with sdpa_kernel(SDPBackend.MATH):
        expected = double(functional.scaled_dot_product_attention, x)
    assert out.transpose(1, 2).is_contiguous()
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in (out, expected)))


@pytest.mark.parametrize("v_heads", [2, 4])
def test_dropout_follows_the_seed_and_reaches_the_gradients(v_heads):
    q, k, v = inputs(((2, 4), (2, 2), (2, v_heads)), queries=40, keys=60)
    one_hot = torch.eye(60, dtype=v.dtype).expand(2, v_heads, 60, 60)

    def run(values):
        torch.manual_seed(3)
        return sdpa(q, k, values, None, 0.25, enable_gqa=True)

    kept = run(one_hot) != 0
    assert kept.double().mean() == pytest.approx(0.75, abs=0.02)
    assert len(kept.flatten(0, 1).unique(dim=0)) == 8
    weights = pytorch(q, k, one_hot, enable_gqa=True) * kept / 0.75
    assert_same_gradients(run(v), weights @ v.repeat_interleave(4 // v_heads, 1), (q, k, v))
    assert not sdpa(q, k, v, dropout_p=1, enable_gqa=True).any()


@needs_procfs
@pytest.mark.parametrize("form", ["learned bias", "dropout", "causal bias", "two head counts"])
def test_forward_and_backward_need_no_quadratic_memory(form):
    length = 2**12  # One head's scores would take 64 MB.
    q, k, v = (torch.randn(4 if "head" in form else 1, length, 2) for _ in range(3))
    arguments = {
        "learned bias": {"attn_mask": torch.randn(1, 1, length, requires_grad=True)},
        "dropout": {"dropout_p": 0.1},
        "causal bias": {"attn_mask": causal_lower_right(length - 1, length)},
        "two head counts": {"enable_gqa": True, "is_causal": True},
    }[form]
    rapt.set_num_threads(2)
    q = q[:, 1:].requires_grad_()
    assert peak_growth_megabytes(lambda: sdpa(q, k[:2], v, **arguments).sum().backward()) < 16


@needs_procfs
def test_broadcast_keys_are_not_expanded_even_by_autocast():
    q, kv = torch.randn(64, 2, 1, 64, requires_grad=True), torch.randn(2**13, 64)
    rapt.set_num_threads(2)
    with torch.autocast("cpu"):
        assert peak_growth_megabytes(lambda: sdpa(q, kv, kv).sum().backward()) < 16


def test_one_graph_serves_every_length():
    def forms(q, k, v, mask):
        grouped = sdpa(q, k, v, mask, is_causal=True, enable_gqa=True)
        return grouped + sdpa(q, k[0, 0], v[:, :1], mask > 0)

    compiled = torch.compile(forms, backend="eager", fullgraph=True, dynamic=True)
    for queries, keys, stance in [(5, 7, "default"), (11, 9, "fail_on_recompile")]:
        tensors = (*inputs(((2, 4), (2, 2), (2, 4)), queries, keys), normal(queries, keys))
        with torch.compiler.set_stance(stance):
            assert_same_gradients(compiled(*tensors), forms(*tensors), tensors)


def test_a_causal_bias_can_enter_a_graph():
    tensors, bias = inputs(), causal_lower_right(5, 7)
    compiled = torch.compile(lambda *args: sdpa(*args), backend="eager", fullgraph=True)
    assert_close(compiled(*tensors, bias), sdpa(*tensors, bias))


def test_meta_tensors_give_a_shape():
    q, k, v = (x.to("meta") for x in inputs(((2, 4), (4,), (1, 1))))
    out = sdpa(q, k, v)
    assert (out.shape, out.is_meta) == ((2, 4, 5, 3), True)


def test_a_call_is_counted_once_however_many_it_takes():
    before = _count.counts()
    sdpa(*inputs(((6,), (2,), (3,))), enable_gqa=True)
    assert _count.counts() == before | {"sdpa": before["sdpa"] + 1}


def nested(values, lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q_heads", "kv_heads"), [((4,), (4,)), ((4,), (2,)), ((), ()), ((2, 4), (1, 2))], ids=str
)
def test_jagged_tensors_attend_within_each_sequence(q_heads, kv_heads, is_causal):
    queries, keys = [3, 0, 6, 2], [5, 2, 4, 0]
    tensors = q, k, v = normal(11, *q_heads, 8), normal(11, *kv_heads, 8), normal(11, *kv_heads, 3)
    options = {"is_causal": is_causal, "enable_gqa": q_heads != kv_heads}

    def jagged(x, lengths):
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        return torch.nested.nested_tensor_from_jagged(x.movedim(0, -2), offsets, None, x.ndim - 1)

    query = jagged(q, queries)
    out = sdpa(query, jagged(k, keys), jagged(v, keys), **options)
    assert out.shape == (*query.shape[:-1], 3)
    sequences = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    outs = [pytorch(*(x.movedim(0, -2) for x in qkv), **options) for qkv in sequences]
    assert_same_gradients(out.values(), torch.cat(outs, -2), tensors)


def test_a_jagged_block_runs_and_compiles_as_it_is_usually_written():
    def block(x):
        q, k, v = ((x * n).unflatten(-1, (2, 4)).transpose(1, 2) for n in (1, 2, 3))
        return x + sdpa(q, k, v, is_causal=True).transpose(1, 2).flatten(-2)

    values = normal(7, 8)
    for run in (block, torch.compile(block, backend="aot_eager", fullgraph=True)):
        expected = torch.cat([block(x[None])[0] for x in values.split([3, 4])])
        assert_same_gradients(run(nested(values, [3, 4])).values(), expected, [values])


def test_gaps_between_jagged_sequences_are_never_read():
    padded = torch.randn(2, 6, 2, 8, dtype=torch.float64)
    padded[0, 4:] = padded[1, :2] = math.nan
    starts, lengths = torch.tensor([0, 2]), torch.tensor([4, 3])
    x = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged).transpose(1, 2)
    expected = [pytorch(own, own, own) for own in x.unbind()]
    assert_close(sdpa(x, x, x).unbind(), expected)


def test_a_ragged_batch_axis_is_just_a_batch():
    values = normal(5, 2, 6, 8)
    x = nested(values, [2, 3])
    assert_same_gradients(sdpa(x, x, x).values(), pytorch(values, values, values), [values])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_tensors():
    parts = [normal(2, 3, 8), normal(2, 5, 8)]
    x = torch.nested.as_nested_tensor(parts)
    expected = torch.cat([pytorch(own, own, own) for own in parts], 1)
    assert_same_gradients(torch.cat(sdpa(x, x, x).unbind(), 1), expected, parts)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("single", [(0,), (1, 2), (0, 2), (0, 1, 2)], ids=str)
def test_a_strided_nested_batch_of_one_broadcasts(single):
    parts = [[normal(2, 4, 8) for _ in range(1 if n in single else 3)] for n in range(3)]
    out = sdpa(*(torch.nested.as_nested_tensor(own) for own in parts))
    expected = pytorch(*(torch.stack(own) for own in parts))
    assert_same_gradients(torch.stack(out.unbind()), expected, [*itertools.chain(*parts)])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_dense_query_attends_to_strided_nested_keys():
    q, parts = normal(2, 2, 4, 8), [normal(2, 3, 8), normal(2, 5, 8)]
    kv = torch.nested.as_nested_tensor(parts)
    expected = [pytorch(own, part, part) for own, part in zip(q, parts, strict=True)]
    assert_close(sdpa(q, kv, kv).unbind(), expected)
    with pytest.raises(rapt.ArgumentError, match=r"batches of \[3, 2, 2\]"):
        sdpa(normal(3, 2, 4, 8), kv, kv)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_bool_mask_may_change_before_the_backward_pass(is_compiled):
    tensors, mask = inputs(), mask_of("bool", 5, 7)
    attend = torch.compile(sdpa, backend="aot_eager", fullgraph=True) if is_compiled else sdpa
    out, expected = attend(*tensors, mask), pytorch(*tensors, mask)
    mask.logical_not_()
    assert_same_gradients(out, expected, tensors)


def test_nested_tensors_must_agree():
    x, other = (nested(torch.randn(5, 8), lengths) for lengths in ([2, 3], [3, 2]))
    with pytest.raises(rapt.ArgumentError, match="value has the offsets"):
        sdpa(x, x, other)
    with pytest.raises(rapt.ArgumentTypeError, match="key and query"):
        sdpa(x, torch.randn(2, 3, 8), x)
    with pytest.raises(rapt.ArgumentError, match="attn_mask"):
        sdpa(x, x, x, torch.ones(3, 3))


@pytest.mark.parametrize(
    ("change", "error_type", "words"),
    [
        ({"query": torch.zeros(8)}, ValueError, ["query"]),
        ({"value": None}, TypeError, ["value", "NoneType"]),
        ({"key": torch.zeros(3, 4, 7, 8)}, ValueError, ["key", "broadcast"]),
        ({"key": torch.zeros(2, 2, 7, 8)}, ValueError, ["enable_gqa"]),
        ({"key": torch.zeros(2, 3, 7, 8), "enable_gqa": True}, ValueError, ["key", 3, 4]),
        ({"key": torch.zeros(2, 0, 7, 8), "enable_gqa": True}, ValueError, ["key", 0]),
        ({"attn_mask": torch.ones(5, 7, dtype=torch.int64)}, TypeError, ["attn_mask"]),
        ({"attn_mask": torch.ones(2, 5, 7)}, ValueError, ["attn_mask"]),
        ({"attn_mask": torch.ones(1, 2, 4, 5, 7)}, ValueError, ["attn_mask"]),
        ({"attn_mask": causal_lower_right(5, 8)}, ValueError, ["CausalBias", 8, 7]),
        ({"attn_mask": causal_upper_left(5, 7), "is_causal": True}, ValueError, ["is_causal"]),
        ({"dropout_p": -0.1}, ValueError, ["dropout"]),
    ],
)
def test_bad_input_is_refused(change, error_type, words):
    valid = {name: torch.zeros(2, 4, 7, 8) for name in ("key", "value")}
    with pytest.raises(error_type) as raised:
        sdpa(**{"query": torch.zeros(2, 4, 5, 8), **valid, **change})
    assert isinstance(raised.value, rapt.Error)
    assert_names(raised.value, *words)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_result_lies_in_the_order_of_a_four_axis_query(order):
    shape = (2, 3, 5)
    stored = torch.randn(*(shape[axis] for axis in order), 8)
    x = stored.permute(*(order.index(axis) for axis in range(3)), 3)
    out = sdpa(x, x, x)
    assert out.stride() == x.stride()
    assert_close(out, functional.scaled_dot_product_attention(x, x, x))
