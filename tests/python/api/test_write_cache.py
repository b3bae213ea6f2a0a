"""write_cache stores exactly what it should, or nothing at all."""

import math

import pytest
import torch

import rapt
from support.arrays import far_apart, map_arrays, to_numpy
from support.caches import FLOAT8, bits, quantise
from support.errors import assert_names

TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8, FLOAT8]


def arguments_for(stored=torch.float32):
    return {
        "k_cache": torch.full((3, 4, 2, 8), 7.0).to(stored),
        "v_cache": torch.full((3, 4, 2, 5), 7.0).to(stored),
        "k": 40 * torch.randn(4, 2, 8),
        "v": 40 * torch.randn(4, 2, 5),
        "slots": torch.tensor([11, -1, 0, 6]),
    }


@pytest.mark.parametrize("stored", TYPES, ids=str)
@pytest.mark.parametrize("way", ["tensors", "numpy", "bhsd"])
def test_tokens_are_scaled_rounded_and_put_in_their_slots(stored, way):
    own = arguments_for(stored)
    scales = {"k_scale": [0.125, 2], "v_scale": 0.25}
    passed = map_arrays(to_numpy, own) if way == "numpy" else dict(own)
    if way == "bhsd":
        passed |= {name: own[name].transpose(-2, -3) for name in own.keys() - {"slots"}}
        passed["layout"] = "bhsd"
    assert rapt.write_cache(**passed, **scales) is None
    for name in "kv":
        expected = torch.full((12, *own[name].shape[1:]), 7.0, dtype=torch.float64)
        expected[[11, 0, 6]] = quantise(
            own[name][[0, 2, 3]], stored, scales[f"{name}_scale"]
        ).double()
        assert torch.equal(own[f"{name}_cache"].double().flatten(0, 1), expected)


def test_float8_saturates_under_a_scale_and_keeps_nan():
    k_cache, v_cache = torch.zeros(2, 1, 1, 1, 4).to(FLOAT8)
    x = torch.tensor([[[math.inf, -1e9, math.nan, 17.0]]])
    rapt.write_cache(k_cache, v_cache, x, x.to(FLOAT8), [0], k_scale=1)
    expected = torch.tensor([math.nan, -448, math.nan, 16.0])
    torch.testing.assert_close(k_cache.float().flatten(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(bits(v_cache)[0], bits(x.to(FLOAT8)))


def test_a_write_two_to_the_32_elements_in_does_not_wrap():
    k_cache, v_cache = (far_apart(torch.zeros(5, 4, 1, 16).half(), 0, 2**30) for _ in "kv")
    x = torch.randn(3, 1, 16).half()
    rapt.write_cache(k_cache, v_cache, x, -x, [16, 17, 18])
    assert torch.equal(k_cache[4, :3], x)
    assert torch.equal(v_cache[4, :3], -x)
    assert not k_cache[:4].any()
    assert not v_cache[:4].any()
    out = rapt.attention_cached(x[None, :1], k_cache, v_cache, [1], page_table=[[4]])
    assert torch.equal(out[0], -x[:1])


def test_autograd_learns_that_the_cache_has_changed():
    arguments = arguments_for()
    weight = torch.ones((), requires_grad=True)
    losses = [(weight * arguments[name]).sum() for name in ("k_cache", "v_cache")]
    rapt.write_cache(**arguments)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def read_only(arguments):
    arrays = map_arrays(to_numpy, arguments)
    arrays["v_cache"].flags.writeable = False
    return arrays


REFUSALS = {
    "a slot twice": (lambda _: {"slots": [1, 2, 3, 1]}, ValueError, "slots"),
    "a slot past the end": (lambda _: {"slots": [1, 2, 3, 12]}, ValueError, "slots"),
    "a slot below -1": (lambda _: {"slots": [1, 2, 3, -2]}, ValueError, "slots"),
    "too few slots": (lambda _: {"slots": [1]}, ValueError, "slots"),
    "fractional slots": (lambda _: {"slots": torch.arange(4.0)}, TypeError, "slots"),
    "values of another size": (lambda own: {"v": own["k"]}, ValueError, "v"),
    "keys inside the cache": (lambda own: {"k": own["k_cache"][0]}, ValueError, "k"),
    "values of another kind": (lambda own: {"v": own["v"].numpy()}, TypeError, "v"),
    "a read-only cache": (read_only, ValueError, "v_cache"),
    "a broadcast cache": (
        lambda own: {"v_cache": own["v_cache"][:1].expand(3, -1, -1, -1)},
        ValueError,
        "v_cache",
    ),
    "a scale of NaN": (lambda _: {"v_scale": math.nan}, ValueError, "v_scale"),
    "an unknown layout": (lambda _: {"layout": "sbhd"}, ValueError, "layout"),
    "learned values": (lambda own: {"v": own["v"].requires_grad_()}, rapt.UnsupportedError, "v"),
}


@pytest.mark.parametrize(("change", "error_type", "word"), REFUSALS.values(), ids=REFUSALS)
def test_bad_input_is_refused_by_name_and_writes_nothing(change, error_type, word):
    arguments = arguments_for()
    with pytest.raises(error_type) as raised:
        rapt.write_cache(**arguments | change(arguments))
    assert isinstance(raised.value, rapt.Error)
    assert_names(raised.value, word)
    assert (arguments["k_cache"] == 7).all()
    assert (arguments["v_cache"] == 7).all()
