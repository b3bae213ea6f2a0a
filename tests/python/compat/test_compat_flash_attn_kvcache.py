"""flash-attn's caches against its own definition, one sequence at a time in float64."""

import inspect
import math

import pytest
import torch
from torch.testing import assert_close

import rapt
from rapt.compat import _count
from rapt.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from rapt.compat.flash_attn.layers.rotary import apply_rotary_emb
from support.accuracy import assert_same_bits
from support.arrays import far_apart
from support.caches import in_cache
from support.calls import packed_call
from support.errors import assert_names
from support.graphs import compiled
from support.kvcache import CASES, PADDING, REFUSALS, ROTARY, arguments_for, definition, run

SIGNATURE = (
    "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
    "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False"
)


def test_the_signature_is_flash_attns():
    parameters = inspect.signature(flash_attn_with_kvcache).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURE


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_results_and_caches_follow_the_definition_and_the_call_is_counted(case):
    arguments = arguments_for(case)
    expected, served = definition(arguments), _count.counts()["flash_attn"]
    assert_close(run(arguments), expected)
    assert _count.counts()["flash_attn"] == served + 1


@pytest.mark.parametrize("name", ["no append", "one length", "left padding"])
def test_it_compiles(name):
    torch.compiler.reset()
    arguments = arguments_for(CASES[name])
    expected = definition(arguments)
    assert_close(run(arguments, compiled(flash_attn_with_kvcache)), expected)


def test_garbage_in_the_padding_and_past_the_length_has_no_effect():
    cache, q = torch.full((1, 5, 1, 8), math.nan), torch.ones(1, 1, 1, 8)
    cache[0, 2] = 0.5
    with torch.autocast("cpu"):
        out = flash_attn_with_kvcache(q, cache, cache, cache_seqlens=3, cache_leftpad=PADDING[:1])
    assert torch.equal(out, q / 2)


def test_an_append_to_a_far_row_does_not_wrap():
    k_cache, v_cache = (far_apart(torch.zeros(5, 4, 1, 16).half(), 0, 2**30) for _ in "kv")
    x = torch.randn(1, 3, 1, 16).half()
    flash_attn_with_kvcache(
        x, k_cache, v_cache, x, x, cache_seqlens=0, cache_batch_idx=torch.tensor([4])
    )
    assert torch.equal(k_cache[4:, :3], x)
    assert not k_cache[:4].any()


@pytest.mark.parametrize("table", [None, torch.tensor([[0, 1]])], ids=["dense", "paged"])
def test_an_append_to_a_full_cache_changes_neither_it_nor_its_neighbours(table):
    memory, x = torch.zeros(2, 16, 1, 8), torch.ones(1, 1, 1, 8)
    caches = memory[:, :8].unflatten(1, (1, 8) if table is None else (2, 4))
    with pytest.raises(rapt.ArgumentError, match=r"cache_seqlens\[0\] is 8.* capacity is 8"):
        flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=8, block_table=table)
    assert not memory.any()


@pytest.mark.parametrize("word", REFUSALS)
def test_every_refusal_comes_before_the_append(word):
    arguments = arguments_for(REFUSALS[word])
    caches = arguments["k_cache"], arguments["v_cache"]
    before, counts = tuple(cache.clone() for cache in caches), _count.counts()
    with pytest.raises(rapt.Error) as raised:
        flash_attn_with_kvcache(**arguments)
    assert_names(raised.value, word)
    assert_same_bits(caches, before)
    assert _count.counts() == counts


def test_varlen_reads_pages_through_a_block_table():
    call = packed_call([1, 5, 3], [9, 20, 2], dtype=torch.float64)
    paged = in_cache(call, 4)
    rest = call["cu_seqlens_q"], call["cu_seqlens_k"], 5, 20
    options = {"causal": True, "window_size": (6, 0), "return_attn_probs": True}
    expected = flash_attn_varlen_func(call["q"], call["k"], call["v"], *rest, **options)

    def attend(q, **more):
        caches = paged["k_cache"], paged["v_cache"]
        table = paged["page_table"]
        return flash_attn_varlen_func(q, *caches, *rest, **options, **more, block_table=table)

    served = _count.counts()["flash_attn"]
    assert_close(attend(call["q"]), expected)
    assert _count.counts()["flash_attn"] == served + 1
    assert_close(compiled(attend)(call["q"]), expected)
    torch.manual_seed(1)
    dropping = flash_attn_varlen_func(call["q"], call["k"], call["v"], *rest, 0.5, **options)
    assert (dropping[2] < 0).any()
    torch.manual_seed(1)
    assert_close(attend(call["q"], dropout_p=0.5), dropping)
    for each in (attend, compiled(attend)):
        results = each(call["q"].clone().requires_grad_())
        assert_close(results, expected)
        with pytest.raises(rapt.UnsupportedError, match="cannot pass through it"):
            results[0].sum().backward()


@pytest.mark.parametrize("name", ["q", "k", "v_cache"])
def test_a_call_in_grad_mode_runs_and_only_a_backward_pass_through_it_raises(name):
    plain = arguments_for({})
    tracked = {key: x.clone() if torch.is_tensor(x) else x for key, x in plain.items()}
    tracked[name].requires_grad_()
    out = flash_attn_with_kvcache(**tracked)
    assert_close(out, flash_attn_with_kvcache(**plain))
    assert_close(tracked["v_cache"], plain["v_cache"], equal_nan=True)
    out += 1
    with pytest.raises(rapt.UnsupportedError, match="cannot pass through it"):
        out.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_long_prompt_is_stored_as_apply_rotary_emb_gives_it(dtype, interleaved):
    q, k, v = torch.randn(3, 2, 300, 80, 4).to(dtype).mT
    angles = torch.rand(310, 24)
    tables, filled = (angles.cos(), angles.sin()), torch.tensor([10, 3])
    caches = torch.zeros(2, 2, 310, 4, 80, dtype=dtype)
    options = {"cache_seqlens": filled, "causal": True, "rotary_interleaved": interleaved}
    out = flash_attn_with_kvcache(q, *caches, k, v, *tables, **options)
    q, k = (apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=filled) for x in (q, k))
    expected = torch.zeros_like(caches)
    assert_same_bits(out, flash_attn_with_kvcache(q, *expected, k, v, **options))
    assert_same_bits(caches, expected)


def test_one_graph_serves_every_length():
    torch.compiler.reset()
    step = compiled(flash_attn_with_kvcache, "inductor", dynamic=True)
    for filled in (2, 3, 7):
        arguments = arguments_for({"cache_seqlens": filled, "causal": True, **ROTARY})
        expected = definition(arguments)
        with torch.compiler.set_stance("fail_on_recompile" if filled > 2 else "default"):
            assert_close(run(arguments, step), expected)
