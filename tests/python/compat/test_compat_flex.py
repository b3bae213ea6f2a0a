"""The drop-in's `flex_attention` and its mask functions."""

import inspect
import math

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch
from torch.testing import assert_close

import rapt
from rapt.compat import flex
from rapt.compat.flex import AuxRequest, create_block_mask, flex_attention
from support.accuracy import Expectation
from support.errors import assert_names
from support.flex import assert_matches, assert_near, causal, dense_flex, flex_inputs, on_every_pair
from support.processes import needs_procfs, peak_growth_megabytes

BOTH = AuxRequest(lse=True, max_scores=True)


def tilt(score, b, h, q_idx, kv_idx):
    return score * (1 + b) + (kv_idx - q_idx) / (8 + h)


def late_start(b, h, q_idx, kv_idx):
    """The first rows see nothing."""
    return q_idx - 3 - b - 2 * h >= kv_idx


@pytest.mark.parametrize(
    "name",
    [
        "flex_attention",
        "create_block_mask",
        "create_mask",
        "BlockMask",
        "BlockMask.from_kv_blocks",
        "BlockMask._adjust",
    ],
)
def test_the_parameters_are_pytorchs(name):
    def parameters(module):
        function = module
        for part in name.split("."):
            function = getattr(function, part)
        return list(inspect.signature(function).parameters)

    theirs = parameters(pytorch)
    # Older releases lack some.
    assert [each for each in parameters(flex) if each in theirs] == theirs


def test_every_public_name_of_pytorchs_is_there():
    assert set(pytorch.__all__) - {"create_nested_block_mask"} <= set(flex.__all__)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_it_agrees_with_pytorch_on_unequal_lengths_and_grouped_heads():
    q, k, v = (x.detach() for x in flex_inputs(2, 4, 37, 150, kv_heads=2))
    results = [
        module.flex_attention(
            q, k, v, tilt, module.create_block_mask(late_start, 2, 4, 37, 150, "cpu"), 0.3, True
        )
        for module in (flex, pytorch)
    ]
    assert_near(*results)


@pytest.mark.parametrize(
    "sizes",
    [{}, {"kv_heads": 2}, {"kv_heads": 1}, {"kv_batch": 1}, {"q_len": 1, "kv_len": 64}],
    ids=["plain", "grouped", "one-kv-head", "shared-keys", "one-query"],
)
def test_both_passes_match_the_dense_form(sizes):
    q, k, v = qkv = flex_inputs(heads=4, **sizes)
    mask_mod = late_start if q.shape[2] > 1 else lambda b, h, q_idx, kv_idx: kv_idx < 40 + b
    block_mask = create_block_mask(mask_mod, 2, 4, q.shape[2], k.shape[2])
    out, aux = flex_attention(q, k, v, tilt, block_mask, 0.2, enable_gqa=True, return_aux=BOTH)
    expected, lse, maxima = dense_flex(q, k, v, tilt, mask_mod, 0.2)
    assert_near(aux.lse, lse)
    assert_near(aux.max_scores, maxima)
    assert (aux.lse.dtype, aux.max_scores.requires_grad) == (torch.float32, False)
    assert_matches(
        out + aux.lse.clamp(min=0)[..., None], expected + lse.clamp(min=0)[..., None], qkv
    )


def test_a_captured_tensor_is_learned_and_read_afresh_at_each_call():
    qkv, table = flex_inputs(q_len=20), torch.randn(2, 39, requires_grad=True)

    def relative(score, b, h, q_idx, kv_idx):
        return score + table[h, q_idx - kv_idx + 19]

    for _ in range(2):
        assert_matches(flex_attention(*qkv, relative), dense_flex(*qkv, relative)[0], [*qkv, table])
        table.detach().normal_()


def test_float64_keeps_its_precision():
    qkv = [x.detach().double() for x in flex_inputs(q_len=20)]

    def squash(score, b, h, q_idx, kv_idx):
        return torch.tanh(score / 3) * 3

    out, aux = flex_attention(*qkv, squash, return_aux=BOTH)
    assert_close((out, *aux), dense_flex(*qkv, squash), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("lse", [False, True])
@pytest.mark.parametrize("max_scores", [False, True])
def test_only_what_is_requested_is_returned(lse, max_scores):
    _, aux = flex_attention(*flex_inputs(q_len=3), return_aux=AuxRequest(lse, max_scores))
    assert (aux.lse is not None, aux.max_scores is not None) == (lse, max_scores)


def test_return_lse_warns_and_gives_the_natural_log():
    qkv = flex_inputs(q_len=9)
    with pytest.warns(FutureWarning, match="return_aux"):
        _, lse = flex_attention(*qkv, return_lse=True)
    assert_near(lse, dense_flex(*qkv)[1])


def test_kernel_options_change_nothing():
    qkv = flex_inputs(q_len=9)
    hints = {"BACKEND": "TRITON", "PRESCALE_QK": True, "ROWS_GUARANTEED_SAFE": True, "BLOCK_M": 16}
    assert torch.equal(flex_attention(*qkv, kernel_options=hints), flex_attention(*qkv))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_result_lies_in_memory_as_the_query_does(order):
    q = torch.randn(2, 3, 5, 8)
    laid_out = q.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
    out = flex_attention(laid_out, q, q, tilt)
    assert out.stride() == laid_out.stride()
    assert_near(out, dense_flex(q, q, q, tilt)[0])


def test_one_half_precision_query_over_fewer_keys_than_a_block():
    q, k, v = (x.detach().bfloat16() for x in flex_inputs(1, 1, 1, 64))
    one_block = torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1, dtype=torch.int32)
    expected = dense_flex(q, k, v)[0].bfloat16()
    for block_mask in (
        create_block_mask(flex.noop_mask, 1, 1, 1, 64, BLOCK_SIZE=128),
        flex.BlockMask.from_kv_blocks(*one_block, *one_block, seq_lengths=(1, 64)),
    ):
        assert_close(flex_attention(q, k, v, block_mask=block_mask), expected)


def test_autocast_unifies_the_types_before_they_are_checked():
    _, k, v = flex_inputs(1, 4, 36)
    q = torch.randn(1, 4, 36, 16, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        out = flex_attention(q, k, v)
    assert torch.equal(out, flex_attention(q, k.bfloat16(), v.bfloat16()))
    Expectation({"q": q, "k": k.bfloat16(), "v": v.bfloat16(), "layout": "bhsd"}).check_output(out)
    gradients = torch.autograd.grad(out.sum(), (q, k, v))
    assert [x.dtype for x in gradients] == [torch.bfloat16, torch.float32, torch.float32]
    with pytest.raises(rapt.ArgumentTypeError, match="bfloat16"):
        flex_attention(q, k, v)


def test_a_function_is_never_run_past_the_lengths():
    qkv, is_kept = flex_inputs(1, 1, 130), torch.rand(130) < 0.5

    def keeps(b, h, q_idx, kv_idx):
        return is_kept[q_idx] | is_kept[kv_idx]

    out = flex_attention(*qkv, block_mask=create_block_mask(keeps, 1, 1, 130, 130))
    assert_matches(out, dense_flex(*qkv, mask=keeps)[0], qkv)


@needs_procfs
def test_a_new_function_and_length_at_each_call_never_needs_quadratic_memory():
    def attend(length):
        q = torch.randn(1, 1, length, 16, requires_grad=True)
        window = flex.and_masks(causal, lambda b, h, q_idx, kv_idx: q_idx - kv_idx < length // 99)
        block_mask = create_block_mask(window, None, None, length, length)
        flex_attention(q, q, q, tilt, block_mask).sum().backward()

    for length in range(100, 1300, 100):
        attend(length)
    # One bit for each pair would be 32 MB.
    assert peak_growth_megabytes(lambda: attend(16384)) < 24


@pytest.mark.parametrize(
    "mask_mod",
    [
        flex.noop_mask,
        flex.and_masks(),
        flex.or_masks(),
        flex.and_masks(causal, late_start),
        flex.or_masks(late_start, pytorch.and_masks(lambda b, h, i, j: j == 8, pytorch.noop_mask)),
    ],
    ids=["noop", "and-of-none", "or-of-none", "and", "or"],
)
def test_create_mask_spells_out_a_mask_function(mask_mod):
    assert_close(flex.create_mask(mask_mod, 2, 3, 9, 11), on_every_pair(mask_mod, (2, 3, 9, 11)))


def test_the_combinators_are_pytorchs():
    for name in ("and_masks", "or_masks"):
        for parts in ((), (causal, late_start)):
            ours, theirs = (getattr(module, name)(*parts) for module in (flex, pytorch))
            assert_close(*(on_every_pair(each, (2, 2, 9, 9)) for each in (ours, theirs)))


def test_create_mask_knows_a_score_function_by_its_required_parameters():
    def hides(score, b, h, q_idx, kv_idx, unused=0):
        return torch.where(q_idx >= kv_idx, score + 1, -math.inf)

    expected = torch.ones(1, 1, 5, 7, dtype=torch.bool).tril()
    assert_close(flex.create_mask(hides, None, None, 5, 7), expected)
    assert_close(flex.create_mask(lambda b, h, i, j, k=0: i + k >= j, None, None, 5, 7), expected)
    assert_close(flex.create_mask(lambda b, h, i, j, **_: i >= j, None, None, 5, 7), expected)

    class Hides(torch.nn.Module):
        forward = staticmethod(hides)

    assert_close(flex.create_mask(Hides(), None, None, 5, 7), expected)


def zeros(*shape):
    return torch.zeros(shape)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"query": zeros(2, 5, 8)}, ValueError, ["query", "(2, 5, 8)"]),
        ({"key": None}, TypeError, ["key", "NoneType"]),
        ({"key": zeros(2, 1, 5, 8)}, ValueError, ["enable_gqa=True"]),
        ({"value": zeros(3, 2, 5, 8)}, ValueError, ["value", 3, 2]),
        ({"return_lse": True, "return_aux": BOTH}, ValueError, ["return_lse", "return_aux"]),
        ({"return_aux": True}, TypeError, ["return_aux", "AuxRequest"]),
        ({"kernel_options": "fast"}, TypeError, ["kernel_options", "str"]),
        ({"block_mask": causal}, TypeError, ["block_mask", "create_block_mask"]),
        ({"score_mod": causal}, TypeError, ["score_mod"]),
    ],
)
def test_a_bad_call_says_what_is_wrong(changes, error, words):
    q = zeros(2, 2, 5, 8)
    with pytest.raises(error) as raised:
        flex_attention(**{"query": q, "key": q, "value": q} | changes)
    assert isinstance(raised.value, rapt.Error)
    assert_names(raised.value, *words)
