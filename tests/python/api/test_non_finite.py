"""A NaN or an infinity crosses only the pairs that are visible. All else keeps its bits."""

import math

import pytest
import torch

from support.accuracy import assert_same_bits
from support.calls import (
    backend_or_torch,  # noqa: F401
    dense_call,
    run,
)
from support.gradients import normal_upstream, run_backward

GARBAGE = torch.tensor([math.nan, math.inf, -math.inf])
CHANNELS = [0, 17, 36]  # In a whole vector, in the second of a pair, and in a partial vector.
KEYS = 150

# Query heads that share the one KV head, and queries. The first three stream their keys.
SHAPES = pytest.mark.parametrize(("heads", "queries"), [(1, 3), (2, 4), (1, 7), (1, 21), (2, 110)])
HIDINGS = pytest.mark.parametrize("hiding", ["window", "mask", "bias", "score_mod"])


def hidden_call(hiding, heads, queries, dtype):
    """A call, and its visible pairs. Key -2 is seen by the last query, and not by the first."""
    call = dense_call((1, heads, queries, 37), (1, 1, KEYS, 37), dtype=dtype)
    behind = torch.arange(KEYS - queries, KEYS)[:, None] - torch.arange(KEYS)
    visible = ((behind >= 0) & (behind <= 70)).repeat(heads, 1, 1)
    if hiding != "window":
        visible &= torch.rand(visible.shape) < 0.7
        visible[:, -1, -2] = True

    def score_mod(score, b, h, i, j):
        return torch.where(visible[h, i, j], score, -math.inf)

    options = {
        "window": {"window": (70, 0)},
        "mask": {"mask": visible[None]},
        "bias": {"bias": torch.where(visible[None], 0.0, -math.inf)},
        "score_mod": {"score_mod": score_mod, "q_start": 0},
    }
    return call | options[hiding], visible


def with_garbage(array, head, token):
    spoiled = array.clone()
    spoiled[0, head, token, CHANNELS] = GARBAGE.to(array.dtype)
    return spoiled


def train(call, upstream, backend):
    results = run(call, backend)._asdict() | run_backward(call, upstream, backend, "qkv")
    return {name: x[0] for name, x in results.items()}


def assert_same_bits_in(actual, expected, names, where):
    for name in names:
        assert_same_bits(actual[name][where], expected[name][where])


def assert_holds_only_the_garbage(actual, clean):
    expected = clean.clone()
    expected[:, CHANNELS] = GARBAGE.to(clean.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@SHAPES
@HIDINGS
def test_a_key_or_value_reaches_only_the_rows_that_see_it(backend, dtype, hiding, heads, queries):
    call, visible = hidden_call(hiding, heads, queries, dtype)
    upstream = normal_upstream(call, lse=True)
    clean = train(call, upstream, backend)
    sees = visible[..., -2]
    untouched_keys = ~visible[sees].any(0, keepdim=True)
    of_value, of_key = (
        train(call | {name: with_garbage(call[name], 0, -2)}, upstream, backend) for name in "vk"
    )
    for spoiled in (of_value, of_key):
        assert_same_bits_in(spoiled, clean, ["out", "lse", "q"], ~sees)
        assert_same_bits_in(spoiled, clean, "kv", untouched_keys)
        assert spoiled["q"][sees].isnan().all()
    assert of_key["out"][sees].isnan().all()
    assert_holds_only_the_garbage(of_value["out"][sees], clean["out"][sees])
    assert_same_bits_in(of_value, clean, ["lse", "v"], ...)


@SHAPES
@HIDINGS
def test_a_query_or_its_gradient_reaches_only_the_keys_that_it_sees(
    backend, dtype, hiding, heads, queries
):
    call, visible = hidden_call(hiding, heads, queries, dtype)
    upstream = normal_upstream(call)
    clean = train(call, upstream, backend)
    head, query = heads - 1, queries // 2
    seen = visible[None, head, query]
    other_rows = torch.ones(heads, queries, dtype=torch.bool)
    other_rows[head, query] = False
    of_query = train(call | {"q": with_garbage(call["q"], head, query)}, upstream, backend)
    of_gradient = train(
        call, upstream._replace(out=with_garbage(upstream.out, head, query)), backend
    )
    for spoiled in (of_query, of_gradient):
        assert_same_bits_in(spoiled, clean, ["out", "q"], other_rows)
        assert_same_bits_in(spoiled, clean, "kv", ~seen)
        assert spoiled["k"][seen].isnan().all()
    assert of_query["v"][seen].isnan().all()
    assert_holds_only_the_garbage(of_gradient["v"][seen], clean["v"][seen])


@pytest.mark.parametrize("queries", [4, 40])
def test_a_value_in_one_split_of_one_head_spares_the_others(backend, queries):
    call = dense_call((1, 3, queries, 37), (1, 3, 5000, 37), causal=True, dropout=0.3, seed=1)
    clean = run(call, backend).out
    spoiled = run(call | {"v": with_garbage(call["v"], 1, -1)}, backend).out
    assert spoiled[0, 1, -1, 0].isnan()
    spoiled[0, 1, -1, CHANNELS] = clean[0, 1, -1, CHANNELS]
    assert_same_bits(spoiled, clean)


def test_the_gradient_of_a_row_that_sees_only_its_sink_reaches_no_key(backend):
    call = dense_call((1, 1, 30, 37), (1, 1, 20, 37), causal=True, sinks=torch.zeros(1))
    upstream = normal_upstream(call)
    spoiled = upstream._replace(out=with_garbage(upstream.out, 0, 5))
    assert_same_bits(train(call, spoiled, backend), train(call, upstream, backend))
