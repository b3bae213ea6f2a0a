"""The functions of `xformers.ops`."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rapt
from rapt.compat.xformers import ops
from rapt.compat.xformers.ops import fmha, memory_efficient_attention
from support.errors import assert_names
from support.graphs import compiled
from support.processes import needs_procfs, peak_growth_megabytes
from support.rerouting import serving
from support.xformers import CASES, both_passes, definition

RANKS = {"3 axes": (), "4 axes": (3,), "5 axes": (2, 3)}
each_rank = pytest.mark.parametrize("heads", RANKS.values(), ids=RANKS)


def inputs_with(heads, dtype=torch.float64):
    return CASES["LowerTriangularMask"].inputs(heads, dtype)


@each_rank
def test_a_tensor_bias_and_a_scale_in_both_passes(heads):
    # Programs slice a bias out of a wider one, to align its rows.
    inputs = *inputs_with(heads), torch.randn(2, *heads, 5, 16, dtype=torch.float64)[..., :9]
    expected = both_passes(lambda q, k, v, x: definition(q, k, v, None, x, 0.3)[0], *inputs)

    def attend(*arguments):
        op = ops.MemoryEfficientAttentionFlashAttentionOp
        return memory_efficient_attention(*arguments, 0, 0.3, op=op)

    with serving(1):
        results = both_passes(attend, *inputs)
    assert_close(results, expected)
    assert results[0].is_contiguous()
    assert_close(both_passes(compiled(attend), *inputs), expected)


@pytest.mark.parametrize("shape", [(2, 6, 5, 9), (2, 1, 1, 9), (1, 2, 1, 5, 9), (2, 1, 3, 5, 9)])
def test_groups_take_a_bias_that_broadcasts_or_has_one_axis_of_heads(shape):
    inputs = *inputs_with((2, 3)), torch.randn(shape, dtype=torch.float64)

    def plain(q, k, v, bias):
        bias = bias if bias.ndim == 5 else bias.expand(2, 6, 5, 9).reshape(2, 2, 3, 5, 9)
        return definition(q, k, v, None, bias)[0]

    assert_close(both_passes(memory_efficient_attention, *inputs), both_passes(plain, *inputs))


@pytest.mark.parametrize("heads", [(3,), (2, 3)], ids=["heads", "groups"])
@pytest.mark.parametrize(
    "name", ["LowerTriangularMask", "BlockDiagonalMask", "PagedBlockDiagonalPaddedKeysMask"]
)
def test_each_head_of_expanded_keys_gets_its_own_gradient(heads, name):
    case = CASES[name]
    (q, *kv), bias, visible = case.inputs(heads), case.make(fmha.attn_bias), case.visible()
    inputs = q, *(x[..., :1, :].expand_as(x) for x in kv)
    expected = both_passes(lambda *qkv: definition(*qkv, visible)[0], *inputs)
    assert_close(memory_efficient_attention(*inputs, bias), expected[0])
    results = both_passes(lambda *qkv: memory_efficient_attention(*qkv, bias), *inputs)
    assert_close(results, expected)
    assert results[0].is_contiguous()


@needs_procfs
@pytest.mark.parametrize("is_tracked", [False, True])
def test_expanded_keys_are_not_copied(is_tracked):
    """A copy would take 128 MB."""
    q = torch.randn(1, 1, 2, 64, 64)
    k = torch.randn(1, 4096, 2, 1, 64, requires_grad=is_tracked).expand(-1, -1, -1, 64, -1)
    assert peak_growth_megabytes(lambda: memory_efficient_attention(q, k, k)) < 32


@each_rank
@pytest.mark.parametrize("name", ["LowerTriangularMask", "BlockDiagonalCausalMask"])
def test_the_two_passes_may_be_called_apart(heads, name):
    case = CASES[name]
    inputs, bias, visible = case.inputs(heads), case.make(fmha.attn_bias), case.visible()
    out, lse = definition(*(x.requires_grad_() for x in inputs), visible)
    grad = torch.randn_like(out)

    def passes(*qkv):
        saved = ops.memory_efficient_attention_forward_requires_grad(*qkv, bias)
        return *saved, *ops.memory_efficient_attention_backward(grad, *saved, *qkv, bias)

    expected = out, lse if heads else lse[:, None], *torch.autograd.grad(out, inputs, grad)
    results = ops.memory_efficient_attention_forward(*inputs, bias), *passes(*inputs)
    assert_close(results, (out, *expected))
    assert not any(x.requires_grad for x in results)
    if heads == (2, 3):
        assert_close(compiled(passes)(*inputs), expected)


@pytest.mark.parametrize("heads", [(3,), (2, 3)], ids=["heads", "groups"])
@pytest.mark.parametrize("join", [list, torch.stack])
def test_partial_results_merge_into_the_whole(heads, join):
    inputs = inputs_with(heads)

    def in_parts(q, k, v):
        pairs = zip(k.split([4, 0, 5], 1), v.split([4, 0, 5], 1), strict=True)
        parts = [fmha.memory_efficient_attention_partial(q, *pair) for pair in pairs]
        return fmha.merge_attentions(*map(join, zip(*parts, strict=True)))

    assert_close(in_parts(*inputs), definition(*inputs))
    assert_close(*(both_passes(lambda *x, f=f: f(*x)[0], *inputs) for f in (in_parts, definition)))


def test_a_wider_output_type_is_not_rounded_on_the_way():
    inputs = inputs_with((2,), torch.bfloat16)
    exact = both_passes(lambda *qkv: definition(*qkv)[0], *(x.double() for x in inputs))
    out, *gradients = both_passes(
        lambda *qkv: memory_efficient_attention(*qkv, output_dtype=torch.float32), *inputs
    )
    assert out.dtype == fmha.memory_efficient_attention_partial(*inputs)[0].dtype == torch.float32
    assert (out != out.bfloat16()).any()
    assert_close([x.double() for x in (out, *gradients)], list(exact), atol=2**-6, rtol=2**-7)

    parts, lses = torch.tensor([1, 2**-9]).bfloat16().view(2, 1, 1, 1, 1), torch.zeros(2, 1, 1, 1)
    merged, lse = fmha.merge_attentions(parts, lses, write_lse=False, output_dtype=torch.float32)
    assert (merged.item(), lse) == (0.5 + 2**-10, None)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_dropout_drops_weights_and_survives_a_checkpoint(is_reentrant):
    q, k = torch.randn(2, 1, 32, 2, 8, dtype=torch.float64)
    v = torch.eye(32, dtype=torch.float64)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    out = checkpoint(memory_efficient_attention, q, k, v, None, 0.25, use_reentrant=is_reentrant)
    out.sum().backward()
    assert 0.2 < (out == 0).double().mean() < 0.3
    assert_close(out, definition(q, k, v)[0] * (out != 0) / 0.75)
    assert_close(v.grad[..., 0], out.sum(1).mT)


@pytest.mark.parametrize("name", ["LowerTriangularMask", "BlockDiagonalPaddedKeysMask"])
def test_the_dropout_pattern_does_not_depend_on_grad_mode(name):
    (q, k, _), bias = CASES[name].inputs((2, 3)), CASES[name].make(fmha.attn_bias)
    k = k.requires_grad_()[..., :1, :].expand_as(k)

    def attend(is_tracked):
        torch.manual_seed(0)
        with torch.set_grad_enabled(is_tracked):
            return memory_efficient_attention(q, k, k, bias, p=0.5)

    assert_close(attend(False), attend(True))


def test_autocast_only_settles_mixed_types():
    q, k, v = inputs_with((2,), torch.float32)
    plain = memory_efficient_attention(q, k, v)
    narrow = memory_efficient_attention(q.bfloat16(), k.bfloat16(), v.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(memory_efficient_attention(q, k, v), plain)
        assert_close(memory_efficient_attention(q, k, v.bfloat16()), narrow)


class _OwnBias(fmha.LowerTriangularMask):
    pass


X, GROUPED = torch.zeros(2, 3, 2, 8), torch.zeros(2, 3, 2, 2, 8)
ONE_ROW = fmha.attn_bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens(
    [1, 2], [1, 1], torch.tensor([[0]]), 3
)
PADDED = CASES["BlockDiagonalPaddedKeysMask"].make(fmha.attn_bias)


@pytest.mark.parametrize(
    ("function", "arguments", "word"),
    [
        (memory_efficient_attention, [X[0, 0]] * 3, "query"),
        (memory_efficient_attention, [X, X[0], X], "key"),
        (memory_efficient_attention, [GROUPED, GROUPED, GROUPED[:, :, :1]], "value"),
        (memory_efficient_attention, [X, X, X, torch.zeros(2, 3, 3)], "attn_bias"),
        (memory_efficient_attention, [*[GROUPED] * 3, torch.zeros(2, 3, 2, 3, 3)], "attn_bias"),
        (memory_efficient_attention, [*[X[:1]] * 3, ONE_ROW], "block_tables"),
        (memory_efficient_attention, [X, X, X, "causal"], "attn_bias"),
        (memory_efficient_attention, [X, X, X, _OwnBias()], "attn_bias"),
        (memory_efficient_attention, [X, X, X, PADDED], "batch"),
        (ops.memory_efficient_attention_forward_requires_grad, [X, X, X, None, 0.1], "p"),
        (ops.memory_efficient_attention_backward, [X, X, X[..., 0], X, X, X], "lse"),
        (ops.memory_efficient_attention_backward, [X, X, X, X, X, X, PADDED], "attn_bias"),
    ],
)
def test_bad_input_is_refused_by_name(function, arguments, word):
    with pytest.raises(rapt.Error) as raised:
        function(*arguments)
    assert_names(raised.value, word)


def test_an_operator_says_what_it_supports():
    forward, wide = ops.MemoryEfficientAttentionCutlassOp[0], torch.zeros(1, 1, 1, 1025)
    for dtype in forward.SUPPORTED_DTYPES:
        assert memory_efficient_attention(*[X.to(dtype)] * 3).dtype == dtype
    assert forward.supports(fmha.Inputs(query=X, key=X, value=X, attn_bias=None))
    assert forward.not_supported_reasons(fmha.Inputs(wide, wide, wide)) == [
        "a head has 1025 channels"
    ]


def test_a_program_imports_it_by_its_own_name():
    with rapt.compat.install():
        import xformers.ops
        from xformers._cpp_lib import _register_extensions
        from xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask
        from xformers.ops.fmha.flash import FwOp

    _register_extensions()
    assert xformers.version.__version__ == xformers.__version__
    assert xformers.ops.memory_efficient_attention is memory_efficient_attention
    assert (BlockDiagonalCausalMask, FwOp) == (
        fmha.attn_bias.BlockDiagonalCausalMask,
        fmha.flash.FwOp,
    )


@pytest.mark.parametrize("dim", [0, 2, -1])
def test_views_are_stacked_without_a_copy(dim):
    x = torch.randn(2, 3, 4)
    assert ops.stack_or_none(ops.unbind(x, dim), dim).data_ptr() == x.data_ptr()
    assert_close(
        both_passes(lambda x: ops.stack_or_none(ops.unbind(x, dim), dim), x),
        both_passes(torch.clone, x),
    )
    assert ops.stack_or_none([x[0], x.clone()[1]], dim) is None
    assert ops.stack_or_none([x[:, 0], x[:, 2], x[:, 1]], dim) is None


def test_samples_are_gathered_and_added_back():
    rows, inputs = torch.tensor([2, 0]), (torch.randn(3, 2, 4), torch.randn(4))

    def ours(x, scaling):
        x = x.clone()
        chosen = ops.index_select_cat([x.flatten(1)] * 2, [rows[:1], rows[1:]]).view(2, 2, 4)
        assert ops.scaled_index_add(x, rows, chosen.sin(), scaling=scaling, alpha=1.5) is x
        return x

    def plain(x, scaling):
        return x + 1.5 * scaling * x.sin() * torch.tensor([1, 0, 1])[:, None, None]

    assert_close(both_passes(ours, *inputs), both_passes(plain, *inputs))


def test_the_layers_load_xformers_checkpoints():
    x, w12, b12 = torch.randn(2, 3, 4), torch.randn(10, 4), torch.randn(10)
    w3, b3 = torch.randn(6, 5), torch.randn(6)
    expected = (functional.silu(x @ w12[:5].T + b12[:5]) * (x @ w12[5:].T + b12[5:])) @ w3.T + b3
    last = {"w3.weight": w3, "w3.bias": b3}
    halves = {"w1.weight": w12[:5], "w1.bias": b12[:5], "w2.weight": w12[5:], "w2.bias": b12[5:]}
    for packs, first in ((True, {"w12.weight": w12, "w12.bias": b12}), (False, halves)):
        layer = ops.SwiGLU(4, 5, 6, _pack_weights=packs)
        layer.load_state_dict(first | last)
        assert_close(layer(x), expected)
    assert_close(ops.swiglu(x, *(halves | last).values()), expected)

    norm, total = ops.RMSNorm(4, eps=0.5), x + 1
    norm.load_state_dict({"weight": w12[0]})
    expected = total / (total.square().mean(-1, keepdim=True) + 0.5).sqrt() * w12[0]
    assert_close((norm.increment_and_forward_(x, torch.ones(4)), x), (expected, total))
