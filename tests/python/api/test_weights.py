"""Chosen rows' weights, and each key's total."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import rapt
from rapt._torch.derivatives import REFUSALS
from support.accuracy import assert_same_bits
from support.arrays import Foreign
from support.calls import (
    backend_or_torch,  # noqa: F401
    backends_for,
    dense_call,
    token_axis,
)
from support.errors import UNTOUCHED, assert_names
from support.graphs import Recorder, compiled
from support.processes import needs_procfs, peak_growth_megabytes
from support.random_calls import describe, draw_call, draw_dropout, store_at_random
from support.weights import key_weights, totals_checker, weights, weights_checker, with_values


def draw_choice(rng, count):
    if count == 0 or rng.random() < 0.3:
        return slice(None)
    return [rng.randrange(-count, count) for _ in range(rng.choice([1, 3, 40]))]


@pytest.mark.parametrize("seed", range(60))
def test_random_calls_agree_with_the_oracle(seed):
    rng = random.Random(seed)
    draws = (draw_call(1000 * attempt + seed, packed=False) for attempt in range(100))
    call = next(each for each in draws if each["k"].shape[token_axis(each)] < 300)
    if rng.random() < 0.3:
        call |= draw_dropout(rng)
    print(describe(call))
    heads, queries = call["q"].transpose(token_axis(call), -2).shape[-3:-1]
    choice = {"rows": draw_choice(rng, queries), "heads": draw_choice(rng, heads)}
    check_weights, check_totals = weights_checker(call, **choice), totals_checker(call)
    stored = store_at_random(call, rng, as_numpy=rng.random() < 0.5)
    for backend in backends_for(call["q"].dtype):
        check_weights(weights(stored, **choice, backend=backend))
        check_totals(key_weights(stored, backend=backend))


@pytest.mark.parametrize("built", [False, True], ids=["function", "block mask"])
def test_functions_see_the_chosen_rows_own_positions_and_heads(backend, built):
    def mask(b, h, p, j):
        return (p * (h + 1) + j + b) % 5 != 0

    call = dense_call((2, 4, 200, 8), (2, 2, 210, 8), causal=True, mask=mask)
    call["score_mod"] = lambda s, b, h, p, j: s + (p - j) % 7 * 0.25 * h
    choice = {"rows": list(range(199, 0, -7)), "heads": [3, 0, 1]}
    given = call | {"mask": rapt.block_mask(mask, 210, 210, batch=2, heads=4)} if built else call
    weights_checker(call, **choice)(weights(given, **choice, backend=backend))
    totals_checker(call)(key_weights(given, backend=backend))


def test_few_rows_over_many_keys(backend):
    call = dense_call((1, 3, 8), (1, 2100, 8), window=(1200, 0), sinks=torch.tensor([3.0]))
    weights_checker(call)(weights(call, backend=backend))


def test_weights_times_values_is_attention_under_the_same_drawn_seed():
    call = dense_call((2, 2, 50, 8), dropout=0.5, causal=True)
    torch.manual_seed(1)
    kept = weights(call) != 0
    torch.manual_seed(1)
    shown = rapt.attention(**with_values(call, torch.eye(50)))
    assert torch.equal(kept, shown != 0)
    assert not torch.equal(kept, weights(call) != 0)


CHOICES = [
    (3, [3]),
    (np.int32(-1), [5]),
    (slice(1, None, 2), [1, 3, 5]),
    (slice(-2, 99), [4, 5]),
    (slice(4, 0, -3), [4, 1]),
    (slice(None, None, -1), [5, 4, 3, 2, 1, 0]),
    (range(-2, 2), [4, 5, 0, 1]),
    (range(0), []),
    ([], []),
    ((2, 2, -6), [2, 2, 0]),
    (np.array([5, 9, 0], np.uint8)[::-2], [0, 5]),
    (torch.tensor([1, -1], dtype=torch.int32), [1, 5]),
    (torch.tensor(2), [2]),
]


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize(("choice", "numbers"), CHOICES, ids=str)
def test_every_spelling_of_a_choice(choice, numbers, layout):
    for name, axis, shape in (("rows", -2, (2, 9, 6, 4)), ("heads", -3, (2, 6, 9, 4))):
        call = dense_call(shape, causal=True, backend="reference")
        expected = weights(call).index_select(axis, torch.tensor(numbers, dtype=torch.int64))
        if layout == "bshd":
            call |= {"layout": layout} | {x: call[x].transpose(1, 2) for x in "qk"}
        assert_same_bits(weights(call, **{name: choice}), expected)
        with Recorder():  # It sends the call through the operator.
            through_operator = weights(call, **{name: choice})
        assert_same_bits(through_operator, expected)


@pytest.mark.parametrize("function", [rapt.weights, rapt.key_weights])
class TestBoth:
    def test_it_takes_the_keywords_of_attention(self, function):
        own = dict(inspect.signature(function).parameters)
        for name, parameter in inspect.signature(rapt.attention).parameters.items():
            assert name in ("v", "return_lse") or own.pop(name) == parameter
        assert own.keys() <= {"rows", "heads"}

    def test_it_answers_in_kind_or_in_out(self, function):
        q = torch.randn(2, 9, 2, 8).half()
        expected = function(q, q)
        assert expected.dtype == torch.float32
        assert np.array_equal(function(q.numpy(), q.numpy()), expected.numpy())
        assert type(function(q.numpy(), q.numpy())) is np.ndarray
        assert_same_bits(torch.from_dlpack(function(Foreign(q), Foreign(q))), expected)
        out = torch.empty_like(expected, dtype=torch.float64)
        assert function(q, q, out=out) is out
        assert torch.equal(out.float(), expected)

    @pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "graph"])
    def test_a_gradient_is_refused_only_when_it_is_asked_for(self, function, wrap):
        torch.compiler.reset()
        q, table = torch.randn(9, 2, 8, requires_grad=True), torch.randn(9, requires_grad=True)

        def call(q, table):
            options = {"bias": table[None], "score_mod": lambda s, b, h, p, j: s * table[j]}
            return function(q, q, **options), q.sum()

        result, other = wrap(call)(q, table)
        assert_same_bits(result.detach(), call(q.detach(), table.detach())[0])
        (gradient,) = torch.autograd.grad(other + result.detach().sum(), q, retain_graph=True)
        assert (gradient == 1).all()
        with pytest.raises(rapt.UnsupportedError, match="detach"):
            (other + result.square().sum()).backward()

    def test_it_follows_autocast(self, function):
        q = torch.randn(9, 2, 8)
        with torch.autocast("cpu", torch.bfloat16):
            result = function(q, q)
        assert_same_bits(result, function(q.bfloat16(), q.bfloat16()))

    def test_vmap_meta_and_fake_tensors(self, function):
        q = torch.randn(3, 9, 2, 8)
        expected = function(q, q)
        assert_same_bits(torch.vmap(function)(q, q), expected)
        assert function(q.to("meta"), q.to("meta")).shape == expected.shape
        with FakeTensorMode() as mode:
            assert function(mode.from_tensor(q), mode.from_tensor(q)).shape == expected.shape

    def test_the_operator_passes_pytorchs_own_checks(self, function):
        q = torch.randn(2, 9, 4, 8).half()
        with Recorder() as recorder:
            function(q, q[:, :5, :2], causal=True)
        (operator,) = (each for each in recorder.arguments if "rapt.weigh" in str(each))
        torch.library.opcheck(operator, *recorder.arguments[operator])


def test_one_graph_serves_every_length():
    torch.compiler.reset()

    def inspect_both(q, k):
        options = {"causal": True, "dropout": 0.25, "seed": 3}
        last = rapt.weights(q, k, rows=slice(-2, None), heads=[3, 0], **options)
        reversed_rows = rapt.weights(q, k, rows=slice(None, None, -1), heads=range(2), **options)
        return last, reversed_rows, rapt.key_weights(q, k, **options)

    function = compiled(inspect_both, dynamic=True)
    for step, length in enumerate((11, 17, 70)):
        q, k = torch.randn(2, length, 4, 8), torch.randn(2, length + 3, 2, 8)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same_bits(function(q, k), inspect_both(q, k))


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"rows": 5}, rapt.ArgumentError, ["rows", 5, -5, 4]),
        ({"rows": [0, -6]}, rapt.ArgumentError, ["rows", -6]),
        ({"rows": 2**70}, rapt.ArgumentError, ["rows"]),
        ({"rows": range(2**50)}, rapt.ArgumentError, ["rows", 5]),
        ({"rows": range(2**70)}, rapt.ArgumentError, ["rows"]),
        ({"rows": np.array([2**64 - 1], np.uint64)}, rapt.ArgumentError, ["rows"]),
        ({"rows": slice(0, 1, 0)}, rapt.ArgumentError, ["rows", "step"]),
        ({"rows": slice(0.5)}, rapt.ArgumentTypeError, ["rows", "stop"]),
        ({"rows": 1.0}, rapt.ArgumentTypeError, ["rows", "float"]),
        ({"rows": True}, rapt.ArgumentTypeError, ["rows", "bool"]),
        ({"rows": [[1]]}, rapt.ArgumentTypeError, ["rows", "list"]),
        ({"rows": torch.ones(5, dtype=torch.bool)}, rapt.ArgumentTypeError, ["rows", "bool"]),
        ({"rows": np.zeros(1)}, rapt.ArgumentTypeError, ["rows", "float64"]),
        ({"rows": np.zeros((1, 1), int)}, rapt.ArgumentError, ["rows", "shape"]),
        ({"heads": [0, 1, 2, 4]}, rapt.ArgumentError, ["heads", 4]),
        ({"rows": None}, rapt.ArgumentError, ["out", "shape"]),
        ({"q": torch.zeros(5, 8)}, rapt.ArgumentError, ["q"]),
        ({"k": torch.zeros(2, 7, 9)}, rapt.ArgumentError, ["k", 9]),
        ({"k": torch.zeros(2, 7, 8).double()}, rapt.ArgumentTypeError, ["k", "float64"]),
        ({"k": np.zeros((2, 7, 8), np.float32)}, rapt.ArgumentTypeError, ["k"]),
        ({"sinks": [1.0]}, rapt.ArgumentError, ["sinks"]),
        ({"backend": "none"}, rapt.BackendError, ["none"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_input_is_named_before_anything_is_written(keywords, error, words):
    out = torch.full((4, 1, 7), UNTOUCHED)
    with pytest.raises(error) as raised:
        weights(dense_call((4, 5, 8), (2, 7, 8), rows=0, out=out) | keywords)
    assert_names(raised.value, *words)
    assert (out == UNTOUCHED).all()


def test_an_out_that_requires_a_gradient_is_refused():
    with pytest.raises(rapt.UnsupportedError, match="out requires a gradient"):
        key_weights(dense_call((1, 5, 8)), out=torch.zeros(1, 5, requires_grad=True))


@needs_procfs
def test_key_weights_need_only_linear_memory():
    rapt.set_num_threads(2)
    call = dense_call((1, 2**13, 8), causal=True)
    assert peak_growth_megabytes(lambda: key_weights(call)) < 16


@needs_procfs
def test_a_scattered_choice_costs_only_its_own_rows():
    """All the rows would be 2^36 pairs, under a mask that range analysis cannot decide."""
    rapt.set_num_threads(2)
    call = dense_call((1, 2**18, 4), mask=lambda b, h, p, j: (p * j + j) % 3 == 0)
    results = []
    assert peak_growth_megabytes(lambda: results.append(weights(call, rows=[-1, 0, 2**17]))) < 16
    assert (results[0] != 0).sum(-1).tolist() == [[2**18 // 3 + 1, 2**18 // 3 + 1, 2**18]]


def test_a_deferred_refusal_keeps_and_guards_every_result():
    """No operation of this kind has two results yet, but the manual offers it to a new one."""
    q = torch.ones(2, requires_grad=True)
    results = REFUSALS["deferred"]({"q": q}, lambda _call: [torch.zeros(1), torch.ones(2)])
    assert [result.tolist() for result in results] == [[0], [1, 1]]
    for result in results:
        with pytest.raises(rapt.UnsupportedError, match="has no derivative"):
            result.sum().backward()
