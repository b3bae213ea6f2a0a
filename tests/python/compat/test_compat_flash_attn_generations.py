"""FlashAttention 3 and 4, flash-attn 2's private functions and PyTorch's varlen, in float64."""

import inspect
import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rapt
from rapt.compat import _varlen, flash_attn_3, install
from rapt.compat.flash_attn import cute
from rapt.compat.flash_attn import flash_attn_interface as second
from rapt.compat.flash_attn_3 import flash_attn_interface as third
from support.accuracy import assert_same_bits
from support.errors import assert_names
from support.flash_attn import each_sequence
from support.flash_attn_calls import check_attention, check_cache, integers, normal

GENERATIONS = [2, 3, 4, "torch"]


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_both_passes_follow_the_definition(generation):
    for seed in range(60):
        check_attention(generation, seed)


def test_steps_over_a_cache_follow_the_definition():
    for seed in range(100):
        check_cache(seed)


@pytest.mark.parametrize(("generation", "seed"), [(2, 13), (3, 23), (3, 29), (4, 2), ("torch", 1)])
def test_both_passes_compile_whole(generation, seed):
    check_attention(generation, seed, compiled)


def test_a_step_compiles_whole():
    check_cache(149, compiled)


def test_the_dense_functions_take_their_own_order_under_a_checkpoint():
    q, k, v, qv = (normal(2, 6, heads, 8).requires_grad_() for heads in (4, 2, 2, 4))
    sink, options = normal(4), {"softmax_scale": 0.3, "causal": True, "softcap": 2.0}

    def check(function, *arguments, **extras):
        out = checkpoint(lambda: function(*arguments), use_reentrant=False)
        out = out if isinstance(out, torch.Tensor) else out[0]
        wanted = torch.stack(each_sequence(q, k, v, window_size=(2, 0), **options, **extras)[0])
        assert_close(out, wanted)
        assert_close(*(torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (out, wanted)))

    tail = None, None, None, (2, -1), 4, 2.0
    check(third.flash_attn_func, q, k, v, 0.3, True, None, *tail, attention_chunk=4)
    stacked = torch.cat((q, k, v), 2)
    check(third.flash_attn_qkvpacked_func, stacked, 0.3, True, *tail, False, 4, attention_chunk=4)
    check(
        cute.flash_attn_func,
        q,
        k,
        v,
        None,
        None,
        0.3,
        True,
        (2, None),
        sink,
        2.0,
        learnable_sink=sink,
    )

    out, lse = cute.flash_attn_func(None, None, v, qv)
    outs, lses, _ = each_sequence(qv, v, v)
    assert_close((out, lse), (torch.stack(outs), torch.stack(lses).mT))


@pytest.mark.parametrize("form", ["dense", "varlen", "cache", "fourth"])
def test_float8_inputs_are_descaled_and_give_bfloat16(form):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 6, heads, 16).to(torch.float8_e4m3fn) for heads in (4, 2, 2))
    # Powers of two leave the rounding of the result as the only error.
    descales = 2.0 ** torch.randint(-2, 2, (3, 2, 2))
    plain = [
        x.double() * descale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, descale in zip((q, k, v), descales, strict=True)
    ]
    named = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    if form == "dense":
        out = third.flash_attn_func(q, k, v, **named)
    elif form == "varlen":
        offsets, packed = integers([0, 6, 12]), [x.flatten(0, 1) for x in (q, k, v)]
        out = third.flash_attn_varlen_func(*packed, offsets, offsets, 6, 6, **named).view(q.shape)
    elif form == "cache":
        caches = torch.zeros(2, 2, 9, 2, 16).to(k.dtype)
        out = third.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, **named)
    else:
        out, _ = cute.flash_attn_func(q, k, v, scales=cute.TensorwiseScales(*descales))
    assert out.dtype == torch.bfloat16
    # The weights and the result may each be rounded to 8 bits.
    bound = 2 * 2**-8 * plain[2].abs().max().item()
    assert_close(out.double(), torch.stack(each_sequence(*plain)[0]), rtol=0, atol=bound)


def test_autocast_changes_nothing():
    q, k, v, qv = torch.randn(4, 1, 3, 2, 8).half()
    cos, sin = torch.rand(2, 3, 2).half()

    def step():
        return third.flash_attn_with_kvcache(q, k * 0, v * 0, k, v, qv, cos, sin, 0)

    with torch.autocast("cpu"):
        out = step()
    assert_same_bits(out, step())


def test_combine_joins_parts_whose_lses_have_heads_last():
    q, k, v = normal(3, 2, 6, 2, 8)
    cuts = slice(0, 0), slice(0, 2), slice(2, 6)
    parts = [third.flash_attn_func(q, k[:, s], v[:, s], return_attn_probs=True) for s in cuts]
    outs, lses = (torch.stack(column) for column in zip(*parts, strict=True))
    out, lse, _ = (torch.stack(column) for column in each_sequence(q, k, v))
    assert_close(third.flash_attn_combine(outs, lses.mT), (out, lse.mT))
    assert_close(third.flash_attn_combine(outs, lses.mT, None, torch.float32)[0], out.float())
    given = torch.empty_like(q)
    assert cute.interface.flash_attn_combine(outs, lses.mT, given, return_lse=False) == (
        given,
        None,
    )
    assert_close(given, out)


def test_results_go_to_the_tensors_that_are_given():
    q, k, v = normal(3, 5, 2, 8)
    offsets, given, lse = integers([0, 5]), normal(4, 5, 2, 8), normal(2, 5)
    named = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    third._flash_attn_forward(q, k, v, out_=given[0], **named)
    cute.interface._flash_attn_fwd(q, k, v, out=given[1], lse=lse, **named)
    _varlen.varlen_attn_out(given[2], q, k, v, offsets, offsets, 5, 5)
    batch = (x[None] for x in (q, k, v, given[3]))
    second.flash_attn_gpu.fwd(*batch, None, 0.0, None, False, -1, -1, 0.0, False, None)
    outs, lses, _ = each_sequence([q], [k], [v])
    assert_close((given, lse), (outs[0].expand_as(given), lses[0]))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_rng_state_replays_the_dropout(wrap):
    q, k, v = inputs = [normal(2, 9, 2, 8).requires_grad_() for _ in "qkv"]
    options, dout = (0.5, None, True, -1, -1, 0.0, None), normal(2, 9, 2, 8)
    out, lse, _, state = wrap(second._wrapped_flash_attn_forward)(q, k, v, *options, False)
    assert not torch.allclose(out, second.flash_attn_func(q, k, v, causal=True))
    found = normal(2, 9, 3, 2, 8).unbind(2)
    with torch.no_grad():
        wrap(second._wrapped_flash_attn_backward)(
            dout, q, k, v, out, lse, *found, *options, False, state
        )
    assert_close(found, torch.autograd.grad(out, inputs, dout))


@pytest.mark.parametrize(
    ("version", "names"),
    [
        ("2.5.8", "window_size alibi_slopes return_softmax"),
        ("2.6.3", "window_size softcap alibi_slopes return_softmax"),
        ("2.7.4", "window_size_left window_size_right softcap alibi_slopes return_softmax"),
    ],
)
def test_the_private_passes_are_those_of_the_presented_release(version, names):
    q, k, v = inputs = [normal(1, 6, 2, 8).requires_grad_() for _ in "qkv"]
    wanted, dout = each_sequence(q, k, v, window_size=(2, 1)), normal(1, 6, 2, 8)
    values = {"window_size": (2, 1), "window_size_left": 2, "window_size_right": 1, "softcap": 0.0}
    options = 0.0, None, False, *(values.get(name) for name in names.split())
    found = normal(3, 1, 6, 2, 8).unbind()
    with install(flash_attn_version=version):
        assert inspect.getfullargspec(second._flash_attn_forward).args[6:] == names.split()
        results = second._flash_attn_forward(q, k, v, *options)
        assert len(results) == (4 if version >= "2.7" else 8)
        out, lse = results[0], results[-3]
        second._flash_attn_backward(dout, q, k, v, out, lse, *found, *options, results[-1])
    assert_close((out[0], lse[0]), (wanted[0][0], wanted[1][0]))
    assert_close(found, torch.autograd.grad(wanted[0][0], inputs, dout[0]))
    assert "window_size_left" in inspect.signature(second._flash_attn_forward._init_fn).parameters


X, TWO = torch.zeros(1, 4, 2, 8), integers([2])
LSE, FLOAT8 = torch.zeros(1, 2, 4), X.to(torch.float8_e4m3fn)
REFUSALS = {
    "score_mod": lambda: cute.flash_attn_func(X, X, X, score_mod=math.tanh),
    "mask_mod": lambda: cute.flash_attn_varlen_func(X, X, X, mask_mod=max),
    "block_sparse_tensors": lambda: cute.flash_attn_func(X, X, X, block_sparse_tensors=(TWO, TWO)),
    "gather_kv_indices": lambda: cute.flash_attn_func(X, X, X, X, TWO),
    "scales": lambda: cute.flash_attn_func(X, X, X, scales=(X, X)),
    "seqused_k": lambda: cute.flash_attn_varlen_func(X, X, X, seqused_k=TWO + 3),
    "seqused_q": lambda: cute.flash_attn_varlen_func(X, X, X, seqused_q=-TWO),
    "leftpad_k": lambda: third._flash_attn_forward(X, X, X, seqused_k=TWO, leftpad_k=TWO + 1),
    "qv": lambda: third.flash_attn_func(X, X, X, qv=X[0]),
    "k_descale": lambda: third.flash_attn_func(FLOAT8, FLOAT8, FLOAT8, k_descale=X),
    "num_heads_q": lambda: flash_attn_3.flash_attn_qkvpacked_func(X, num_heads_q=1),
    "out": lambda: third._flash_attn_forward(X, X, X, out_=X[0]),
    "softmax_lse": lambda: third._flash_attn_backward(X, X, X, X, X, LSE.mT),
    "rng_state": lambda: second._flash_attn_backward(*[X] * 5, LSE, *[None] * 3, 0.1, 1.0, False),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_its_cause(name):
    with pytest.raises(rapt.Error) as raised:
        REFUSALS[name]()
    assert_names(raised.value, name)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"seqused_k": integers([5])}, "capacity"),
        ({"seqused_k": integers([-1])}, "cannot be appended"),
        ({"page_table": integers([[-1]])}, "page_table"),
        ({"page_table": integers([[0, 1]]), "seqused_k": integers([8])}, "page_table"),
        ({"kv_batch_idx": integers([1]), "page_table": integers([[0]])}, "page_table"),
        ({"rotary_cos": X[0, :3, 0, :2], "rotary_sin": X[0, :3, 0, :2]}, "rotary_cos"),
        ({"k_new": X[0], "v_new": X[0], "cu_seqlens_k_new": integers([0, 5])}, "cu_seqlens_k_new"),
        ({"q": X[0], "cu_seqlens_q": integers([0, 5])}, "cu_seqlens_q"),
        ({"q": X[..., :7]}, "channels"),
        ({"q": X.double()}, "float64"),
        ({"q": X.double(), "qv": X.double()}, "float64"),
        ({"qv": X[..., :7]}, "qv"),
        ({"qv": X.double()}, "qv"),
        ({"softmax_scale": math.nan}, "scale"),
        ({"attention_chunk": 2.5}, "attention_chunk"),
        ({"seqused_q": integers([5])}, "seqused_q"),
        ({"leftpad_k": integers([-1])}, "leftpad_k"),
        ({"leftpad_k": integers([5])}, "leftpad_k"),
        ({"out_": X[0]}, "out"),
    ],
)
def test_every_error_comes_before_the_append(wrong, message):
    k, v = caches = torch.ones(2, 1, 8, 2, 8)
    arguments = {"q": X, "k_new": X, "v_new": X, "seqused_k": integers([0]), "attention_chunk": 2}
    with pytest.raises(rapt.Error, match=message):
        third._flash_attn_forward(k=k, v=v, **arguments | wrong)
    assert_same_bits(caches, torch.ones_like(caches))


def test_an_append_is_made_whatever_the_queries_and_the_free_slots_hold():
    caches = torch.full((2, 1, 8, 2, 8), math.nan)
    third.flash_attn_with_kvcache(X + math.nan, *caches, X, X, X, cache_seqlens=0)
    assert_same_bits(caches[:, :, :4], torch.stack((X, X)))


def test_a_pass_that_fails_writes_none_of_its_results():
    first = torch.ones_like(X)
    with pytest.raises(rapt.ArgumentError, match="dv"):
        third._flash_attn_backward(*[X] * 5, LSE, dq=first, dv=X[0])
    with pytest.raises(rapt.ArgumentError, match="learnable_sink"):
        cute.interface._flash_attn_bwd(*[X] * 5, LSE, dq=first, learnable_sink=X)
    with pytest.raises(rapt.ArgumentError, match="out"):
        cute.interface._flash_attn_fwd(X, X, X, out=X[0], lse=first[..., 0].mT)
    assert_same_bits(first, torch.ones_like(X))


@pytest.mark.parametrize("form", ["rows", "pages", "compiled pages"])
def test_a_step_with_qv_takes_only_the_keys_in_use(form):
    is_paged, step = "pages" in form, third.flash_attn_with_kvcache
    # No machine could copy the whole of these caches.
    k, v = normal(2, 1, 1, 2, 8).expand(2, *((2**40, 4) if is_paged else (2, 2**40)), 2, 8)
    (q, qv), table = normal(2, 2, 1, 2, 8), integers([[7, -1], [2**30, 3]]) if is_paged else None
    step = compiled(step) if "compiled" in form else step
    out = step(q, k, v, qv=qv, cache_seqlens=integers([3, 4]), page_table=table)
    assert_close(out, v[:2, :1])


def test_qv_is_descaled_as_a_product_of_q_and_v():
    torch.manual_seed(0)
    inputs = torch.randn(4, 1, 6, 1, 16).to(torch.float8_e4m3fn).unbind()
    factors = 0.5, 4.0, 0.25, 0.5
    q, k, v, qv = (x.double() * factor for x, factor in zip(inputs, factors, strict=True))
    descales = torch.tensor(factors[:3]).view(3, 1, 1)
    out = third.flash_attn_func(*inputs[:3], None, False, inputs[3], *descales)
    wanted = each_sequence(q, k, v, qv=qv[0])[0][0]
    assert_close(out[0].double(), wanted, rtol=0, atol=2 * 2**-8 * v.abs().max().item())


def test_s_dmask_has_one_entry_for_each_sequence_that_is_partly_in_use():
    (q, k, v), offsets = normal(3, 12, 2, 8), integers([0, 6, 12])
    out, _, signed, _ = second._flash_attn_varlen_forward(
        q, k, v, offsets, offsets, 6, 6, 0.5, None, False, return_softmax=True,
        leftpad_k=integers([2, 1]), seqused_k=integers([5, 4]),
    )  # fmt: skip
    terms = signed[..., :6, :3]
    weights = 2 * terms.clamp(min=0) / terms.abs().sum(-1, keepdim=True)
    values = torch.stack((v[2:5], v[7:10]))
    assert_close(out, torch.einsum("bhij,bjhd->bihd", weights, values).flatten(0, 1))


def test_no_gradient_passes_through_pages():
    q = X.clone().requires_grad_()
    out, _ = cute.flash_attn_varlen_func(q, X, X, page_table=integers([[0]]))
    with pytest.raises(rapt.UnsupportedError):
        out.sum().backward()
