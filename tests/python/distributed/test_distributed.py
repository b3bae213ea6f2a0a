"""Attention across 1 to 4 real processes, against the oracle and against one process.

Each function that takes a `group` runs on every rank. Calls hold functions, which do not pickle, so
each rank draws them again from the same seed.
"""

import ctypes
import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import rapt
from rapt import distributed
from support.accuracy import Expectation, GradientExpectation, assert_same_bits
from support.calls import Result, backends_for, dense_call, run, token_axis
from support.functions import ScoreMod
from support.gradients import (
    differentiable_inputs,
    differentiate,
    normal_upstream,
    run_backward,
    with_inputs,
)
from support.processes import needs_procfs, peak_growth_megabytes
from support.random_calls import describe, draw_call, draw_dropout, draw_upstream, draw_wanted
from support.ranks import GROUPS, Ranks

LENGTH = 397  # No group divides it, and no chunk starts on a tile.
HEADS = 4


def spread_run(group, call, **options):
    """The whole result, from the ring."""
    axis = token_axis(call)
    parts = {name: distributed.shard(call[name], group, dim=axis) for name in "qkv"}
    out, lse = distributed.attention(**call | parts, group=group, return_lse=True, **options)
    return Result(distributed.gather(out, group, dim=axis), distributed.gather(lse, group, dim=-1))


def summed(group, gradient):
    total = gradient.double().contiguous()
    dist.all_reduce(total, group=group)
    return total.to(gradient.dtype)


def spread_gradients(group, call, upstream, names=None, **options):
    """Every input is whole on every rank, so each gradient is the sum of the ranks' shares."""
    shares = differentiate(lambda call: spread_run(group, call, **options), call, upstream, names)
    return {name: summed(group, share) for name, share in shares.items()}


def check_on_ranks(group, call, upstream, names=None, **options):
    result = spread_run(group, call, **options)
    gradients = spread_gradients(group, call, upstream, names, **options)
    if dist.get_rank(group) == 0:
        Expectation(call).check(result)
        GradientExpectation(call, upstream).check(gradients)
    return result, gradients


def relative(score, b, h, p, j, table):
    return score + table[h, (p - j).clamp(-50, 50) + 50]


def by_key(score, b, h, p, j, table):
    return score * (1 + 0.001 * j) + table[b, j] + 0.01 * (p % 7)


def documents():
    return rapt.masks.documents(lengths=[30, 1, 170, 64, LENGTH - 265])


def scattered(b, h, p, j):
    return ((p // 40 + j // 50 + h + b) % 3 == 0) & (j % 5 != 1)


OPTIONS = {
    "plain": dict,
    "causal": lambda: {"causal": True},
    "window": lambda: {"window": (70, 9)},
    "documents": lambda: {"mask": documents(), "causal": True},
    "mask function": lambda: {"mask": scattered},
    "block mask": lambda: {
        "mask": rapt.block_mask(scattered, LENGTH, LENGTH, batch=2, heads=HEADS)
    },
    "relative table": lambda: {"score_mod": ScoreMod(relative, torch.randn(HEADS, 101))},
    "table of keys": lambda: {"score_mod": ScoreMod(by_key, torch.randn(2, LENGTH))},
    "sinks": lambda: {"sinks": 3 * torch.randn(HEADS), "window": (5, 0), "q_start": -20},
    "dropout": lambda: {"dropout": 0.3, "seed": 5},
    "all": lambda: {
        "causal": True,
        "window": (200, None),
        "mask": documents() | rapt.masks.prefix(3),
        "key_mask": torch.rand(2, LENGTH) < 0.9,
        "bias": [torch.randn(LENGTH, LENGTH), torch.randn(2, 1, 1, LENGTH)],
        "alibi": [0.5, 0.1, 0.01, 0.0],
        "softcap": 20.0,
        "score_mod": ScoreMod(relative, torch.randn(HEADS, 101)),
        "sinks": torch.randn(HEADS),
        "dropout": 0.1,
        "seed": -3,
    },
}


def named_call(name, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (2, LENGTH, HEADS, 24), (2, LENGTH, 2, 24)
    return dense_call(*shapes, value_dim=16, dtype=dtype, layout="bshd", **OPTIONS[name]())


def check_option(group, name):
    call = named_call(name)
    upstream = normal_upstream(call, lse=True)
    result, gradients = check_on_ranks(group, call, upstream)
    torch.testing.assert_close(result, run(call))
    torch.testing.assert_close(gradients, run_backward(call, upstream), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_is_in_global_positions(ranks, name, size):
    ranks.run(check_option, name, members=GROUPS[size])


def count_batches(group):
    """With one key, most ranks have nothing to send or receive at most steps."""
    torch.manual_seed(0)
    call = dense_call((1, 9, 2, 8), (1, 1, 2, 8), layout="bshd")
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batch:
        check_on_ranks(group, call, normal_upstream(call))
    return batch.call_count


def test_a_rank_with_no_keys_joins_every_batch_of_messages(ranks):
    """NCCL may hang if some rank stays out of a group's first batch."""
    # The keys take three steps in each of two forward passes and a backward one, and dK takes four.
    assert ranks.run(count_batches) == [3 * 3 + 4] * 4


def check_backend(group, backend, dtype):
    call = named_call("all", dtype)
    check_on_ranks(group, call, normal_upstream(call), backend=backend)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [(name, t) for t in (torch.bfloat16, torch.float64) for name in backends_for(t)],
    ids=str,
)
def test_every_back_end_serves_the_ring(ranks, backend, dtype):
    ranks.run(check_backend, backend, dtype, members=GROUPS[2])


def check_drawn(group, seed):
    call, rng = draw_call(seed, packed=False), random.Random(seed)
    if rng.random() < 0.3:
        call |= draw_dropout(rng)
    # The bound allows for one rounding to 16 bits, and each rank would round its own share.
    shared = {name: x for name, x in differentiable_inputs(call).items() if name not in "qkv"}
    call = with_inputs(call, {name: x.float() for name, x in shared.items() if x.itemsize == 2})
    try:
        check_on_ranks(group, call, draw_upstream(call, rng), draw_wanted(call, rng))
    except AssertionError as error:
        raise AssertionError(describe(call)) from error


@pytest.mark.parametrize("seed", range(48))
def test_random_calls(ranks, seed):
    ranks.run(check_drawn, seed, members=GROUPS[seed % 4 + 1])


def check_large_scores(group):
    """Their lse is too coarse to hold the sum: only the maximum and the sum apart give 1/64."""
    q = torch.full((1, 1, 64, 1), 1e5)
    call = {"q": q, "k": q, "v": torch.randn(1, 1, 64, 4), "layout": "bhsd"}
    gradients = spread_gradients(group, call, Result(torch.ones(1, 1, 64, 4), None), ["v"])
    torch.testing.assert_close(gradients["v"], torch.ones(1, 1, 64, 4))


def test_states_are_merged_without_rounding_to_an_lse(ranks):
    ranks.run(check_large_scores)


def check_special_values(group):
    call = named_call("causal") | {"key_mask": (torch.arange(LENGTH) != 100).expand(2, -1)}
    clean = spread_run(group, call)
    call["k"][:, 100] = call["v"][:, 100] = math.nan
    assert_same_bits(spread_run(group, call), clean)
    call["q"][0, 300, 1, 0] = math.nan
    is_nan = spread_run(group, call).out.isnan().all(-1)
    assert is_nan.nonzero().tolist() == [[0, 300, 1]]


def test_a_hidden_nan_is_harmless_and_a_seen_one_stays_in_its_row(ranks):
    ranks.run(check_special_values, members=GROUPS[3])


def check_same_bits(group):
    call = named_call("all")
    upstream = normal_upstream(call)
    first = spread_run(group, call), spread_gradients(group, call, upstream, "qkv")
    rapt.set_num_threads(3)
    again = spread_run(group, call), spread_gradients(group, call, upstream, "qkv")
    rapt.set_num_threads(None)
    for actual, expected in zip(again, first, strict=True):
        assert_same_bits(actual, expected)


def test_no_bit_depends_on_the_run_or_the_threads(ranks):
    ranks.run(check_same_bits, members=GROUPS[3])


def check_drawn_seed(group):
    call = named_call("causal") | {"dropout": 0.5}
    torch.manual_seed(11)
    expected = run(call)
    torch.manual_seed(11 + dist.get_rank(group))
    torch.testing.assert_close(spread_run(group, call), expected)


def test_dropout_without_a_seed_uses_the_draw_of_rank_0(ranks):
    ranks.run(check_drawn_seed, members=GROUPS[3])


def check_wrapped(group, how):
    call = named_call("causal")

    def layer(q, k, v):
        return distributed.attention(2 * q, k, v, group=group, causal=True, dropout=0.2).sin()

    def gradients(function):
        torch.manual_seed(3)
        parts = [distributed.shard(call[name], group).requires_grad_() for name in "qkv"]
        function(*parts).sum().backward()
        return {name: x.grad for name, x in zip("qkv", parts, strict=True)}

    wrapped = {
        "reentrant": lambda *parts: checkpoint(layer, *parts, use_reentrant=True),
        "checkpoint": lambda *parts: checkpoint(layer, *parts, use_reentrant=False),
        "compiled": torch.compile(layer, backend="aot_eager"),
    }
    assert_same_bits(gradients(wrapped[how]), gradients(layer))


@pytest.mark.parametrize("how", ["reentrant", "checkpoint", "compiled"])
def test_checkpointed_and_compiled_code_gives_the_plain_gradients(ranks, how):
    ranks.run(check_wrapped, how, members=GROUPS[2])


def check_autocast_and_out(group):
    call = named_call("causal")
    narrow = call | {name: call[name].bfloat16() for name in "qkv"}
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(spread_run(group, call), spread_run(group, narrow))

    parts = {name: distributed.shard(narrow[name], group) for name in "qkv"}
    out = torch.empty(*parts["q"].shape[:-1], 16)
    assert distributed.attention(**narrow | parts, group=group, out=out) is out
    Expectation(narrow | {"q": narrow["q"].float()}).check_output(distributed.gather(out, group))


def test_autocast_is_followed_and_out_keeps_its_precision(ranks):
    ranks.run(check_autocast_and_out, members=GROUPS[2])


def count_pairs(group, options):
    """The (query, key) pairs in the calls that this rank makes, in either pass."""
    from rapt.distributed._sums import Gradients, State

    counts = {State: 0, Gradients: 0}

    def counting(kind, add):
        def counted(self, pair, *others):
            counts[kind] += pair.rows.length * pair.keys.length
            add(self, pair, *others)

        return counted

    q = distributed.shard(torch.randn(1, 1024, 1, 8), group).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        for kind in counts:
            patch.setattr(kind, "add", counting(kind, kind.add))
        distributed.attention(q, q, q, group=group, **options).sum().backward()
    assert counts[State] == counts[Gradients]
    return counts[State] // 128**2


@pytest.mark.parametrize(
    ("options", "chunk_pairs"),
    [
        ({}, [16] * 4),
        ({"causal": True}, [9] * 4),
        ({"mask": rapt.masks.causal()}, [9] * 4),
        ({"window": (10, 0)}, [3, 4, 4, 4]),
        ({"mask": rapt.block_mask(rapt.masks.chunks(256), 1024, 1024)}, [4] * 4),
    ],
)
def test_causal_work_is_balanced_and_hidden_chunks_are_skipped(ranks, options, chunk_pairs):
    assert ranks.run(count_pairs, options) == chunk_pairs


def arrays_for_both_passes(group):
    """Peak memory, in arrays the size of this rank's q."""
    q, k, v = (torch.randn(1, 4096, 4, 64, requires_grad=True) for _ in range(3))

    def train():
        distributed.attention(q, k, v, group=group, window=(16, 0)).backward(q.detach())

    # The C library must hand freed arrays back, or the peak would depend on its history.
    libc, mmap_threshold = ctypes.CDLL(None), -3
    libc.mallopt(mmap_threshold, 1 << 20)
    libc.malloc_trim(0)
    return peak_growth_megabytes(train) / (q.nbytes / 2**20)


@needs_procfs
def test_memory_follows_the_own_part_and_not_the_sequence(tmp_path):
    with Ranks(4, tmp_path, [GROUPS[3]]) as own:
        own.run(arrays_for_both_passes)  # The first call loads code.
        three, four = (max(own.run(arrays_for_both_passes, members=GROUPS[n])) for n in (3, 4))
    assert four < three + 1
    assert 10 < four < 18


def check_sharding(group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    for length in (0, 1, 2, 5, 7, 8, 9, 24, 101):
        where = distributed.positions(length, group)
        assert length // size <= len(where) <= -(-length // size)
        assert distributed.gather(where, group, dim=0).tolist() == list(range(length))
        for dtype in (torch.bfloat16, torch.int16, torch.bool):
            x = torch.randn(2, length, 3, 2, generator=torch.manual_seed(length)).relu().to(dtype)
            part = distributed.shard(x, group)
            assert torch.equal(part, x[:, where])
            assert torch.equal(distributed.gather(part, group), x)
            assert torch.equal(
                distributed.shard(x.transpose(1, 2), group, dim=-2), part.transpose(1, 2)
            )

    where = distributed.positions(4 * size, group).tolist()
    assert where == [2 * rank, 2 * rank + 1, 4 * size - 2 * rank - 2, 4 * size - 2 * rank - 1]

    part = torch.zeros(1, len(where), requires_grad=True)
    (distributed.gather(part, group) * torch.arange(4 * size)).sum().backward()
    assert part.grad[0].tolist() == where


@pytest.mark.parametrize("size", GROUPS)
def test_gather_undoes_shard_at_any_length(ranks, size):
    ranks.run(check_sharding, members=GROUPS[size])
