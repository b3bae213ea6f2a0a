"""Rotary embeddings against multiplication by complex numbers."""

import pytest
import torch
from torch.testing import assert_close

import rapt
from rapt.compat.flash_attn.layers import rotary
from rapt.compat.flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
from rapt.compat.flash_attn.ops.triton.rotary import apply_rotary
from support.derivatives import direction, dual_tangent, tangent
from support.gradients import assert_same_with_gradients

# Twelve positions, and three pairs: the last two of a head's eight channels pass through.
ANGLES = torch.arange(36, dtype=torch.float64).view(12, 3) * 0.37
COS, SIN, TURNS = ANGLES.cos(), ANGLES.sin(), torch.exp(1j * ANGLES)

either_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "neighbours"])


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def turned(x, turns, interleaved=False):
    """Multiplies the pairs of (..., H, D) by the complex (..., R / 2)."""
    pairs = torch.arange(turns.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    result = x.double().clone()
    product = torch.complex(result[..., real], result[..., imaginary]) * turns.unsqueeze(-2)
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


@either_pairing
@pytest.mark.parametrize("offset", [0, 7])
def test_an_int_offset_shifts_every_sequence(interleaved, offset):
    x = normal(2, 5, 3, 8)
    out = apply_rotary_emb(x, COS, SIN, interleaved, False, offset)
    assert_same_with_gradients(out, turned(x, TURNS[offset : offset + 5], interleaved), x)


@either_pairing
def test_a_tensor_offset_leaves_tokens_past_the_table_alone(interleaved):
    x = normal(2, 5, 3, 8)
    out = apply_rotary_emb(x, COS, SIN, interleaved, seqlen_offsets=torch.tensor([1, 9]).int())
    turns = torch.stack([TURNS[1:6], torch.cat([TURNS[9:], torch.ones(2, 3)])])
    assert_same_with_gradients(out, turned(x, turns, interleaved), x)


@pytest.mark.parametrize(
    ("offsets", "positions"),
    [(2, [2, 3, 4, 2, 3]), (torch.tensor([5, 0, 1]), [5, 6, 7, 1, 2])],
    ids=["int", "tensor"],
)
def test_packed_tokens_count_from_their_own_sequence(offsets, positions):
    x, edges = normal(8, 3, 8), torch.tensor([1, 4, 4, 6], dtype=torch.int32)
    out = apply_rotary_emb(x, COS, SIN, seqlen_offsets=offsets, cu_seqlens=edges, max_seqlen=1)
    assert_same_with_gradients(out, torch.cat([x[:1], turned(x[1:6], TURNS[positions]), x[6:]]), x)


def test_16_bit_inputs_are_rounded_once():
    x, cos, sin = (t.detach().bfloat16() for t in (normal(2, 12, 3, 8), COS, SIN))
    # Products of bfloat16 numbers are exact in float32, so only their sum is rounded there.
    expected = turned(x, torch.complex(cos.double(), sin.double())).float().bfloat16()
    assert torch.equal(apply_rotary_emb(x, cos, sin), expected)


@pytest.mark.parametrize("source", ["result", "leaf", "unbound", "constant"])
def test_in_place_works_on_whatever_flash_attn_overwrites(source):
    leaf, cos = normal(2, 2, 5, 3, 8), COS.clone().requires_grad_(source != "constant")
    expected = turned(leaf[0], torch.complex(cos, SIN)[:5])
    x = {
        "result": lambda: leaf.clone()[0],
        "leaf": lambda: leaf[0],
        "unbound": lambda: leaf.clone().unbind()[0],
        "constant": lambda: leaf.detach().clone()[0],
    }[source]()
    out = apply_rotary_emb(x, cos, SIN, inplace=True)
    assert_close(x, expected)
    if source != "constant":
        assert_same_with_gradients(out, expected, (leaf, cos))


@either_pairing
@pytest.mark.parametrize("own_tables", [False, True])
def test_stacked_inputs_keep_their_values(interleaved, own_tables):
    leaf = normal(2, 5, 3, 2, 8)
    q, k, v = leaf.unbind(2)
    tables, turns = ((COS, -SIN), TURNS.conj()) if own_tables else ((None, None), TURNS)
    parts = turned(q, TURNS[1:6], interleaved), turned(k, turns[1:6], interleaved), v
    qkv = leaf.clone()
    assert rotary.apply_rotary_emb_qkv_(qkv, COS, SIN, *tables, interleaved, 1) is qkv
    assert_same_with_gradients(qkv, torch.stack(parts, 2), leaf)

    kv = leaf[:, :, ::2].clone()
    assert rotary.apply_rotary_emb_kv_(kv, COS, SIN, interleaved, 1) is kv
    assert_close(kv, torch.stack(parts[::2], 2))


def test_grouped_heads_may_share_one_axis():
    leaf = normal(2, 5, 4 + 2 + 2, 8)
    out = rotary.apply_rotary_emb_qkv_(leaf.clone(), COS, SIN, num_heads_q=4)
    expected = torch.cat([turned(leaf[:, :, :6], TURNS[:5]), leaf[:, :, 6:]], 2)
    assert_same_with_gradients(out, expected, leaf)


@either_pairing
def test_the_plain_formulas(interleaved):
    x, rows = normal(2, 5, 3, 8), torch.randint(12, (2, 5))
    assert_close(rotary.rotate_half(x, interleaved), turned(x, torch.full((4,), 1j), interleaved))
    for own in (rows, rows[0]):
        out = rotary.apply_rotary_emb_torch(x, COS[own], SIN[own], interleaved)
        assert_close(out, turned(x, TURNS[own], interleaved))
    assert rotary.apply_rotary_emb_torch(x.half(), COS[rows], SIN[rows]).dtype == torch.float64


def frequencies(base, dim):
    return base ** -(torch.arange(0, dim, 2, dtype=torch.float64) / dim)


@either_pairing
@pytest.mark.parametrize("offset", [0, 4, torch.tensor([0, 4])], ids=["0", "int", "tensor"])
def test_the_module_grows_its_tables(interleaved, offset):
    module = RotaryEmbedding(6, 100.0, interleaved)
    assert not module.state_dict()
    module(torch.randn(2, 2, 3, 2, 8))
    qkv = torch.randn(2, 3, 3, 2, 8)
    positions = torch.as_tensor(offset)[..., None] + torch.arange(3)
    turns = torch.exp(1j * positions[..., None] * frequencies(100, 6))
    q, k, v = qkv.unbind(2)
    parts = turned(q, turns, interleaved).float(), turned(k, turns, interleaved).float(), v
    assert_close(module(qkv.clone(), seqlen_offset=offset), torch.stack(parts, 2))
    apart = module(q.clone(), qkv[:, :, 1:].clone(), offset, max_seqlen=16)
    assert_close(apart, (parts[0], torch.stack(parts[1:], 2)))


def test_xpos_scales_queries_and_keys_inversely():
    qkv, positions = torch.randn(1, 6, 3, 2, 8), torch.arange(6)[:, None]
    turns = torch.exp(1j * positions * frequencies(10000, 8))
    decay = ((torch.arange(0, 8, 2) + 0.4 * 8) / (1.4 * 8)) ** ((positions - 3) / 4)
    q, k, v = qkv.unbind(2)
    expected = torch.stack([turned(q, turns * decay), turned(k, turns / decay), v], 2)
    assert_close(RotaryEmbedding(8, scale_base=4)(qkv), expected.float())


def test_casting_the_module_does_not_round_its_frequencies():
    qkv = torch.randn(1, 3, 3, 2, 16).bfloat16()
    expected = RotaryEmbedding(16, scale_base=512)(qkv.clone(), seqlen_offset=3000)
    cast = RotaryEmbedding(16, scale_base=512).bfloat16()
    assert torch.equal(cast(qkv, seqlen_offset=3000), expected)


def test_tables_made_in_inference_mode_do_not_break_training():
    module, leaf = RotaryEmbedding(8), torch.randn(1, 4, 3, 2, 8, requires_grad=True)
    with torch.inference_mode():
        module(torch.randn(1, 4, 3, 2, 8))
    module(leaf.clone()).square().sum().backward()
    assert_close(leaf.grad, 2 * leaf)


def test_every_form_compiles_whole():
    module, edges = RotaryEmbedding(6), torch.tensor([0, 3, 10], dtype=torch.int32)

    def forms(qkv):
        x = module(qkv.clone(), seqlen_offset=2)[:, :, 0]
        x = apply_rotary_emb(x, COS, SIN, seqlen_offsets=edges[:2])
        return apply_rotary_emb(x.flatten(0, 1), COS, SIN, True, True, 1, edges, 7)

    qkv = normal(2, 5, 3, 2, 8)
    compiled = torch.compile(forms, backend="aot_eager", fullgraph=True)
    assert_same_with_gradients(compiled(qkv), forms(qkv), qkv)


@pytest.mark.parametrize(
    ("shape", "keywords", "name"),
    [
        ((2, 5, 3, 8), {"seqlen_offsets": 8}, "seqlen_offsets is 8"),
        ((2, 5, 3, 8), {"seqlen_offsets": -1}, "seqlen_offsets is -1"),
        ((2, 5, 3, 8), {"seqlen_offsets": torch.tensor([1, 2, 3])}, "seqlen_offsets has shape"),
        ((13, 3, 8), {"cu_seqlens": torch.tensor([0, 13]), "max_seqlen": 1}, "position 12"),
        ((2, 5, 3, 4), {}, "rotates 6 channels"),
        ((5, 3, 8), {}, "x has shape"),
    ],
)
def test_bad_input_is_refused(shape, keywords, name):
    with pytest.raises(rapt.ArgumentError, match=name):
        apply_rotary_emb(torch.zeros(shape), COS, SIN, **keywords)


@either_pairing
def test_apply_rotary_turns_back_if_conjugate(interleaved):
    x, offsets, starts = normal(7, 3, 8), torch.tensor([0, 4, 7]), torch.tensor([2, 5])
    out = apply_rotary(x, COS, SIN, starts, offsets, 4, interleaved, conjugate=True)
    turns = torch.cat([TURNS[2:6], TURNS[5:8]]).conj()
    assert_same_with_gradients(out, turned(x, turns, interleaved), x)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_apply_rotary_in_place_reaches_the_gradient_of_a_views_base(compiled):
    def model(x):
        qk = x * 1
        for part in range(2):
            apply_rotary(qk[:, :, part], COS, SIN, inplace=True)
        return qk

    x = normal(2, 5, 2, 3, 8)
    out = (torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model)(x)
    assert_same_with_gradients(out, turned(x, TURNS[:5, None]), x)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("push", [tangent, dual_tangent])
@torch.no_grad()
def test_apply_rotary_in_place_turns_a_tangent_outside_grad_mode(push):
    x = normal(2, 5, 3, 8)
    actual = push(lambda x: apply_rotary(x * 1, COS, SIN, inplace=True), x)
    assert_close(actual, turned(direction(x), TURNS[:5]))


def test_apply_rotary_may_overwrite_views_inside_an_autograd_function():
    class Rotation(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return apply_rotary(x, COS, SIN, inplace=True)

        @staticmethod
        def backward(ctx, gradient):
            return apply_rotary(gradient, COS, SIN, conjugate=True)

    x = normal(2, 5, 2, 3, 8)
    out = torch.stack([Rotation.apply(part) for part in (x * 1).unbind(2)], 2)
    assert_same_with_gradients(out, turned(x, TURNS[:5, None]), x)


def test_positions_are_rounded_only_without_pos_idx_in_fp32():
    qkv = torch.ones(1, 258, 3, 1, 2, dtype=torch.bfloat16)
    for in_fp32 in (True, False):
        out = RotaryEmbedding(2, pos_idx_in_fp32=in_fp32).bfloat16()(qkv.clone())
        assert torch.equal(out[0, 256], out[0, 257]) != in_fp32
