"""Every drop-in has the tangents and second derivatives of the formula."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from rapt.compat import flash_attn, flash_attn_3, flex
from rapt.compat._varlen import varlen_attn
from rapt.compat.flash_attn import cute
from rapt.compat.flash_attn.modules.mha import MHA
from rapt.compat.sdpa import scaled_dot_product_attention
from rapt.compat.xformers import ops
from support.derivatives import MAIN_WAYS, WAYS

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

LENGTH = 5
OFFSETS = torch.tensor([0, LENGTH, 2 * LENGTH], dtype=torch.int32)


def heads_first(attend):
    return lambda *qkv: attend(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def packed(attend, **options):
    def function(*qkv):
        arrays = (x.flatten(0, 1) for x in qkv)
        return first(attend(*arrays, OFFSETS, OFFSETS, LENGTH, LENGTH, **options)).view_as(qkv[0])

    return function


def first(results):
    return results[0] if isinstance(results, tuple) else results


@heads_first
def by_math(*qkv):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)


@heads_first
def by_flex(*qkv):
    mask = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, LENGTH, LENGTH, "cpu")
    return flex.flex_attention(*qkv, score_mod=lambda s, b, h, i, j: s + i, block_mask=mask)


def by_xformers_blocks(*qkv):
    bias = ops.fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens([LENGTH, LENGTH])
    out = ops.memory_efficient_attention(*(x.flatten(0, 1)[None] for x in qkv), bias)
    return out.view_as(qkv[0])


def by_flash_4_packed(*qkv):
    offsets = {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS}
    results = cute.flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), causal=True, **offsets)
    return first(results).view_as(qkv[0])


# Each is causal, over arrays of (B, L, H, D).
DROP_INS = {
    "sdpa": heads_first(lambda *qkv: scaled_dot_product_attention(*qkv, is_causal=True)),
    "flex": by_flex,
    "varlen": packed(varlen_attn, window_size=(-1, 0)),
    "flash 2": lambda *qkv: flash_attn.flash_attn_func(*qkv, causal=True),
    "flash 2 with weights": lambda *qkv: flash_attn.flash_attn_func(
        *qkv, causal=True, return_attn_probs=True
    )[0],
    "flash 2 stacked": lambda *qkv: flash_attn.flash_attn_qkvpacked_func(
        torch.stack(qkv, 2), causal=True
    ),
    "flash 2 packed": packed(flash_attn.flash_attn_varlen_func, causal=True),
    "flash 3": lambda *qkv: first(flash_attn_3.flash_attn_func(*qkv, causal=True)),
    "flash 3 packed": packed(flash_attn_3.flash_attn_varlen_func, causal=True),
    "flash 4": lambda *qkv: first(cute.flash_attn_func(*qkv, causal=True)),
    "flash 4 packed": by_flash_4_packed,
    "xformers": lambda *qkv: ops.memory_efficient_attention(*qkv, ops.LowerTriangularMask()),
    "xformers blocks": by_xformers_blocks,
}


@pytest.mark.parametrize("way", [*MAIN_WAYS, "dual tensors"])
@pytest.mark.parametrize("drop_in", DROP_INS)
def test_a_drop_in_has_the_math_kernels_derivatives(drop_in, way):
    def derivative(attend):
        return WAYS[way](lambda x: attend(x, x.sin(), x.square()), x)

    x = torch.randn(2, LENGTH, 2, 4, dtype=torch.float64)
    assert_close(derivative(DROP_INS[drop_in]), derivative(by_math), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("way", [*MAIN_WAYS, "dual tensors"])
def test_xformers_way_of_stacking_views_has_every_derivative(way):
    def restacked(x):
        parts = ops.unbind(x.sin(), 1)
        view = ops.stack_or_none(parts, 1)
        return torch.stack(parts, 1) if view is None else view

    x = torch.randn(2, 3, dtype=torch.float64)
    assert_close(WAYS[way](restacked, x), WAYS[way](torch.sin, x))


def test_a_gradient_penalty_passes_through_jagged_tensors():
    def penalty(out, x, values):
        (slope,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return values(torch.autograd.grad(values(slope).square().sum(), x)[0])

    x = torch.randn(2, LENGTH, 2, 4, dtype=torch.float64, requires_grad=True)
    jagged = torch.nested.nested_tensor_from_jagged(x.detach().flatten(0, 1), OFFSETS)
    jagged = jagged.detach().requires_grad_()
    out = DROP_INS["sdpa"](jagged, jagged, jagged)
    assert_close(
        penalty(out.values(), jagged, lambda x: x.values()),
        penalty(by_math(x, x, x), x, lambda x: x.flatten(0, 1)),
    )


def test_a_bool_mask_may_change_when_only_a_tangent_needs_a_gradient():
    x, speed = torch.randn(2, 1, 2, 3, 4, dtype=torch.float64)
    mask = torch.ones(3, 3, dtype=torch.bool).tril()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, speed.requires_grad_())
        pushed = forward_ad.unpack_dual(scaled_dot_product_attention(dual, dual, dual, mask))[1]
    mask.fill_(True)
    _, pull = torch.func.vjp(lambda x: heads_first(by_math)(x, x, x), x)
    assert_close(torch.autograd.grad(pushed, speed, x), pull(x))


def test_a_layer_with_rotation_passes_gradcheck():
    layer = MHA(8, 2, rotary_emb_dim=4, causal=True, use_flash_attn=True, dtype=torch.float64)
    x = torch.randn(1, LENGTH, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, x, check_fwd_over_rev=True, fast_mode=True)
