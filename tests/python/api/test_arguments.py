"""C++ reads plain values as they are, and Python makes the others plain, which must not show."""

import inspect
import math
import warnings

import numpy as np
import pytest
import torch

import rapt
from rapt._calls.operations import OPERATIONS
from rapt._calls.parameters import PARAMETERS

Q, K, V = torch.randn(3, 2, 5, 5, 8, generator=torch.Generator().manual_seed(0))


def outcome(**options):
    try:
        return rapt.attention(Q, K, V, **options).tolist()
    except rapt.Error as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "bhsd", "causal": True},
        {"causal": True, "q_start": -2, "scale": 0.5},
        {"causal": 1, "scale": 2},
        {"causal": True, "q_start": [1, 2]},
        {"causal": True, "q_start": True},
        {"q_start": 2**62},
        {"q_start": -(2**70)},
        {"scale": math.nan},
        {"layout": "sbhd"},
        {"dropout": False},
        {"dropout": 2.0, "seed": 1},
        {"dropout": math.nan},
        {"dropout": 0.5, "seed": 2**63},
        {"dropout": 1, "seed": -1},
        {"window": (None, 1)},
        {"window": [2**70, 0]},
        {"window": (1, 2, 3)},
        {"softcap": 3},
        {"causal": None},
        {"backend": "nowhere"},
    ],
    ids=str,
)
def test_a_plain_value_gives_what_it_gives_beside_one_that_is_not(options):
    sinks = [-math.inf] * 5
    assert outcome(**options, sinks=torch.tensor(sinks)) == outcome(**options, sinks=sinks)


@pytest.mark.parametrize("name", list(inspect.signature(rapt.attention).parameters)[3:])
def test_every_option_is_read(name):
    with pytest.raises(rapt.Error, match=name):
        rapt.attention(Q, K, V, **{name: object()})


@pytest.mark.parametrize("arrays", [(Q, K, V), (Q.numpy(), K.numpy(), V.numpy())])
@pytest.mark.parametrize("name", ["casual", "page_table"])
def test_an_unknown_keyword_is_refused(arrays, name):
    with pytest.raises(TypeError, match=f"'{name}' is an unexpected keyword.* causal, "):
        rapt.attention(*arrays, **{name: None})


def test_the_operations_take_all_that_is_in_the_table():
    assert set().union(*(operation.keys for operation in OPERATIONS)) == set(PARAMETERS)


def test_the_backward_pass_has_the_window_that_the_forward_one_had():
    q, window = Q.clone().requires_grad_(), [1, 0]
    out = rapt.attention(q, K, V, window=window, layout="bhsd")
    window[0] = 4
    band = torch.ones(5, 5, dtype=torch.bool).tril().triu(-1)
    expected = torch.nn.functional.scaled_dot_product_attention(q, K, V, band)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), q) for x in (out, expected)))


def test_an_input_from_broadcast_arrays_is_read_without_a_warning():
    q = Q.numpy()
    k, _ = np.broadcast_arrays(K.numpy()[:1], q)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = rapt.attention(q, k, q)
    assert not caught
    np.testing.assert_array_equal(out, rapt.attention(q, k.copy(), q))
