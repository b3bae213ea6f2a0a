"""Error does not grow with the length.

The terms here have one sign, so that what a running sum loses adds up. One side of each call is
long, and the other repeats a token, so that the formula in float64 stays cheap.
"""

import math

import pytest
import torch

import rapt
from support.accuracy import assert_same_bits, check, check_gradients
from support.calls import CPU_BACKENDS, Result, dense_call, run
from support.gradients import normal_upstream, run_backward

LENGTH = 2**20
# A few dozen tiles are summed plainly, and each may lose half a unit in the last place.
TOLERANCE = 1e-5

SCORES = {
    "one strong key": lambda: torch.zeros(LENGTH).index_fill(0, torch.tensor(70), 21),
    "equal keys": lambda: torch.zeros(LENGTH),
    "a creeping maximum": lambda: torch.linspace(0, 0.4, LENGTH),
}


@pytest.fixture(params=[name for name in CPU_BACKENDS if name != "reference"])
def backend(request):
    """The reference sums in float64."""
    return request.param


def column(numbers):
    return numbers.view(1, 1, -1, 1)


def call_of(q, k, v):
    return {"q": column(q), "k": column(k), "v": column(v), "layout": "bhsd"}


def assert_near(actual, exact, tolerance=TOLERANCE):
    assert (actual.double() - exact).abs().max() <= tolerance * exact.abs().max()


@pytest.mark.parametrize("queries", [1, 9, 129], ids=["streamed", "split", "whole"])
@pytest.mark.parametrize("scores", SCORES)
def test_no_key_is_lost_from_the_output(backend, scores, queries):
    k = SCORES[scores]()
    v = torch.where(k > 0.2, 0.7, 0.1)
    out, lse = run(call_of(torch.ones(queries), k, v), backend)
    assert_near(out, k.double().softmax(0) @ v.double())
    assert_near(lse.double().exp(), k.double().exp().sum())


def test_no_split_is_lost_from_the_merge(backend):
    """A split of 1,024 weak keys weighs under half the last bit of the strong one."""
    k = torch.zeros(LENGTH).index_fill(0, torch.tensor(0), 24.1)
    v = torch.full((LENGTH,), 1.5)
    assert_near(run(call_of(torch.ones(1), k, v), backend).out, v[0])


def test_no_key_is_lost_from_the_sum_of_weights(backend):
    k = SCORES["one strong key"]()[: LENGTH // 4]
    totals = rapt.key_weights(column(torch.ones(129)), column(k), layout="bhsd", backend=backend)
    assert_near(totals[0, 0], 129 * k.double().softmax(0))


@pytest.mark.parametrize("queries", [2, 9], ids=["few", "tiled"])
def test_no_key_is_lost_from_the_gradient_of_a_query(backend, queries):
    """The gradient of the lse is the mean of the keys."""
    k = torch.full((LENGTH,), 0.7)
    upstream = Result(None, torch.full((1, 1, queries), 0.3))
    grad_q = run_backward(call_of(torch.ones(queries), k, k), upstream, backend, "q")["q"]
    assert_near(grad_q, torch.tensor(0.7 * 0.3))


def test_no_query_is_lost_from_the_gradients_of_a_key(backend, dtype):
    q, k, v = (x.to(dtype) for x in (torch.ones(LENGTH), torch.zeros(2), torch.tensor([1, -1])))
    grad_out = torch.full((LENGTH,), 2.0**-30, dtype=torch.float32)
    # The last query is summed first, and a strip of the others is under half its term's last bit.
    grad_out[-1] = 1
    grad_out = (grad_out * 2**10).to(dtype)
    gradients = run_backward(call_of(q, k, v), Result(column(grad_out), None), backend, "kv")
    half = grad_out.double().sum() / 2
    tolerance = max(TOLERANCE, torch.finfo(dtype).eps / 2)
    assert_near(gradients["v"], half, tolerance)
    assert_near(gradients["k"], half * column(v), tolerance)


@pytest.mark.parametrize(("queries", "keys"), [(130, 9000), (7000, 70)])
def test_long_sums_are_accurate_and_the_threads_change_no_bit(backend, dtype, queries, keys):
    call = dense_call((1, 1, queries, 67), (1, 1, keys, 67), value_dim=5, dtype=dtype)
    call["mask"] = (torch.arange(queries)[:, None] // 50 + torch.arange(keys) // 64) % 7 != 0
    upstream = normal_upstream(call)
    rapt.set_num_threads(1)
    result, gradients = check(call, backend), check_gradients(call, backend, upstream)
    rapt.set_num_threads(5)
    assert_same_bits(run(call, backend), result)
    assert_same_bits(run_backward(call, upstream, backend), gradients)


def test_a_wavefront_parks_its_sums_where_one_thread_does(backend):
    call = dense_call((1, 1, 4500, 3), causal=True, dtype=torch.bfloat16)
    upstream = normal_upstream(call)
    rapt.set_num_threads(1)
    expected = run_backward(call, upstream, backend)
    rapt.set_num_threads(3)
    assert_same_bits(run_backward(call, upstream, backend), expected)


def test_infinity_survives_a_long_sum(backend):
    v = torch.ones(10_000).index_fill(0, torch.tensor(3), math.inf)
    call = call_of(torch.ones(129), torch.linspace(0, 3, 10_000), v)
    assert run(call, backend).out.isposinf().all()


def test_a_float16_gradient_may_pass_its_range_on_the_way(backend):
    grad_out = torch.full((16_384,), 100.0).index_fill(0, torch.arange(8191), -100).half()
    call = call_of(*(torch.ones(n).half() for n in (16_384, 1, 1)))
    assert run_backward(call, Result(column(grad_out), None), backend, "v")["v"].item() == 200
