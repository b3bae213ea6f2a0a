"""flash-attn's caches against its own definition, one sequence at a time in float64."""

import inspect
import math

import pytest
import torch
from torch.testing import assert_close

import rapt
from rapt.compat import _count
from rapt.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from support.accuracy import assert_same_bits
from support.arrays import far_apart
from support.caches import in_cache
from support.calls import packed_call
from support.errors import assert_names
from support.flash_attn import one_sequence
from support.graphs import compiled

SIGNATURE = (
    "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
    "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False"
)
ANGLES = torch.arange(13.0, dtype=torch.float64)[:, None] * torch.tensor([1.0, 0.3, 0.1])
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
TABLE = torch.tensor([[7, 1, -1], [0, 5, 2], [3, -1, -1]], dtype=torch.int32)
SCORES = {
    "softmax_scale": 0.7,
    "softcap": 2.0,
    "alibi_slopes": torch.rand(3, 4, generator=torch.Generator()),
}
PADDING = torch.tensor([2, 9, 0])
CASES = {
    "append": {},
    "no append": {"k": None, "v": None, "causal": True},
    "the whole cache": {"k": None, "v": None, "cache_seqlens": None},
    "one length": {"cache_seqlens": 5, "causal": True, "num_splits": 4},
    "rows": {"cache_batch_idx": torch.tensor([4, 0, 2], dtype=torch.int32), "causal": True},
    "left padding": {"cache_leftpad": PADDING, "causal": True, **SCORES, **ROTARY},
    "rotary without an order": ROTARY,
    "rotary halves in a window": {"window_size": (2, -1), "rotary_interleaved": False, **ROTARY},
    "pages": {"block_table": TABLE, "causal": True, **ROTARY},
    "pages, rows and padding": {
        "block_table": TABLE.flip(0),
        "cache_batch_idx": torch.tensor([2, 1, 0]),
        "cache_leftpad": PADDING,
        "window_size": (3, 1),
    },
}


def arguments_for(case):
    rows = (8, 4) if "block_table" in case else (5, 12)
    shapes = {"q": (3, 3, 4, 8), "k": (3, 2, 2, 8), "v": (3, 2, 2, 5)}
    shapes |= {"k_cache": (*rows, 2, 8), "v_cache": (*rows, 2, 5)}
    arrays = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    return arrays | {"cache_seqlens": torch.tensor([4, 10, 0], dtype=torch.int32)} | case


def rotated(x, positions, interleaved):
    """Each pair of channels, as a complex number, turns by its angle."""
    first, second = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    turned = torch.complex(x[..., first], x[..., second]) * (1j * ANGLES[positions, None]).exp()
    x = x.clone()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def definition(arguments):
    """The output, the lse, and the caches afterwards."""
    get = arguments.get
    k_cache, v_cache = get("k_cache").clone(), get("v_cache").clone()
    options = {name: get(name) for name in arguments.keys() & {*SCORES, "causal", "window_size"}}
    results = []
    for b, q in enumerate(get("q")):
        row = int(get("cache_batch_idx", range(3))[b])
        pages = get("block_table")[row].tolist() if "block_table" in arguments else [row]
        slots = [(page, slot) for page in pages for slot in range(k_cache.shape[1])]
        filled = len(slots) if get("cache_seqlens") is None else get("cache_seqlens")
        filled = int(torch.as_tensor(filled).expand(3)[b])
        k, v = ([] if get(name) is None else get(name)[b] for name in "kv")
        if "rotary_cos" in arguments:
            is_ordered = get("causal") or "window_size" in arguments
            positions = [filled + (t if is_ordered else 0) for t in range(len(q))]
            q = rotated(q, positions, get("rotary_interleaved", True))
            k = rotated(k, filled + torch.arange(len(k)), get("rotary_interleaved", True))
        for t in range(len(k)):
            k_cache[slots[filled + t]], v_cache[slots[filled + t]] = k[t], v[t]
        seen = torch.tensor(slots)[int(get("cache_leftpad", [0] * 3)[b]) : filled + len(k)].unbind(
            1
        )
        own = options | (
            {"alibi_slopes": get("alibi_slopes")[b]} if "alibi_slopes" in options else {}
        )
        results.append(one_sequence(q, k_cache[seen], v_cache[seen], **own)[:2])
    return *(torch.stack(column) for column in zip(*results, strict=True)), k_cache, v_cache


def run(arguments, function=flash_attn_with_kvcache):
    out, lse = function(**arguments, return_softmax_lse=True)
    return out, lse, arguments["k_cache"], arguments["v_cache"]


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


REFUSALS = {
    "v": {"v": None},
    "cache_seqlens": {"cache_seqlens": torch.tensor([4, -1, 0])},
    "cache_batch_idx": {"cache_batch_idx": torch.tensor([0, 1, 5])},
    "cache_leftpad": {"cache_leftpad": torch.tensor([7, 0, 0])},
    "rotary_cos": {name: table[:11] for name, table in ROTARY.items()},
    "rotary_sin": {"rotary_cos": ANGLES},
    "k": {"k": None, "v": None, **ROTARY},
    "page_table": {"block_table": TABLE.where(TABLE != 7, 8)},
    "slots": {"cache_batch_idx": torch.tensor([1, 1, 0]), "cache_seqlens": 3},
    "q": {"q": torch.zeros(3, 1, 3, 8).double()},
    "softcap": {"softcap": math.inf},
}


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
    for run in (attend, compiled(attend)):
        results = run(call["q"].clone().requires_grad_())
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
