"""`weights` is attention over the identity, and `key_weights` is dV for a dO of ones.

So both are held to the bounds of those, in the type of the sums.
"""

import torch

import rapt
from support.accuracy import Expectation, GradientExpectation
from support.arrays import to_torch
from support.calls import Result, token_axis


def weights(call, **keywords):
    return to_torch(rapt.weights(**without_values(call), **keywords))


def key_weights(call, **keywords):
    return to_torch(rapt.key_weights(**without_values(call), **keywords))


def without_values(call):
    return {name: value for name, value in call.items() if name != "v"}


def with_values(call, values):
    """The same scores in the type of the sums, over `values` of shape (Lk, Dv) in every head."""
    dtype = torch.promote_types(call["q"].dtype, torch.float32)
    values = values if token_axis(call) == -2 else values[:, None]
    v = values.to(dtype).expand(*call["k"].shape[:-1], -1)
    return call | {"q": call["q"].to(dtype), "k": call["k"].to(dtype), "v": v}


def weights_checker(call, rows=slice(None), heads=slice(None)):
    axis = token_axis(call)
    keys = call["k"].shape[axis]
    expectation = Expectation(with_values(call, torch.eye(keys)))

    def chosen(array):
        return array.transpose(axis, -2)[..., heads, :, :][..., rows, :]

    def check(result):
        assert result.dtype == expectation.sum_type
        expectation.out._replace(exact=chosen(expectation.out.exact)).check("weights", result)
        assert not result[chosen(expectation.zeros)].any()

    return check


def totals_checker(call):
    axis = token_axis(call)
    twin = with_values(call, torch.zeros(call["k"].shape[axis], 1))
    ones = twin["q"].new_ones(*twin["q"].shape[:-1], 1)
    expectation = GradientExpectation(twin, Result(ones, None))
    return lambda result: expectation.check({"v": result[..., None].transpose(axis, -2)})
