"""Bad input gets a typed error that names the argument, before anything is written."""

import math

import numpy as np
import pytest
import torch

import rapt
from support.arrays import map_arrays, to_numpy
from support.calls import dense_call, packed_call
from support.errors import UNTOUCHED, assert_names, assert_refused

zeros = torch.zeros


def flags(*shape):
    return torch.ones(shape, dtype=torch.bool)


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, UNTOUCHED).to(dtype)


def both(tensor):
    return {"k": tensor, "v": tensor}


def cases(table):
    """Each entry holds the arguments to change, then the words that the message must contain."""
    params = [pytest.param(entry[0], entry[1:], id=name) for name, entry in table.items()]
    return pytest.mark.parametrize(("changes", "words"), params)


def assert_refused_in_both_kinds(call, error_type, *words):
    assert_refused(call, error_type, *words)
    assert_refused(map_arrays(to_numpy, call), error_type, *words)


@pytest.fixture
def dense():
    """2 sequences, 6 heads over 3, 5 queries, 11 keys, head size 8."""
    return dense_call((2, 6, 5, 8), (2, 3, 11, 8), out=blank(2, 6, 5, 8))


@pytest.fixture
def packed():
    """2 sequences, 4 heads over 2, 8 queries and 12 keys in all, head size 16."""
    return packed_call([3, 5], [5, 7], out=blank(8, 4, 16))


@pytest.mark.parametrize(
    ("error_type", "built_in"),
    [
        (rapt.ArgumentError, ValueError),
        (rapt.ArgumentTypeError, TypeError),
        (rapt.BackendError, RuntimeError),
        (rapt.UnsupportedError, NotImplementedError),
        (rapt.OutOfMemoryError, MemoryError),
        (rapt.OutOfMemoryError, RuntimeError),
    ],
)
def test_each_error_is_also_a_built_in_one(error_type, built_in):
    assert issubclass(error_type, rapt.Error)
    assert issubclass(error_type, built_in)


@cases(
    {
        "q with two axes": ({"q": zeros(5, 8)}, "q", "(5, 8)", "heads"),
        "q with no axes": ({"q": zeros(())}, "q"),
        "k with fewer axes": ({"k": zeros(3, 11, 8)}, "k"),
        "v with more axes": ({"v": zeros(1, 2, 3, 11, 8)}, "v"),
        "another batch": (both(zeros(9, 3, 11, 8)), "k", 9, 2),
        "a batch of one": (both(zeros(1, 3, 11, 8)), "k", 1, 2),
        "v of another batch": ({"v": zeros(9, 3, 11, 8)}, "v", 9, 2),
        "another head size": ({"k": zeros(2, 3, 11, 9)}, "k", 9, 8),
        "v of another length": ({"v": zeros(2, 3, 10, 8)}, "v", 10, 11),
        "v with other heads": ({"v": zeros(2, 6, 11, 8)}, "v", 6, 3),
        "heads that do not divide": (both(zeros(2, 4, 11, 8)), "q", "k", 6, 4),
        "more KV heads than heads": (both(zeros(2, 12, 11, 8)), "q", "k", 6, 12),
        "no KV heads": (both(zeros(2, 0, 11, 8)), "k", 0),
        "a head size of 0": ({"q": zeros(2, 6, 5, 0), "k": zeros(2, 3, 11, 0)}, "q", 0),
        "out too short": ({"out": blank(2, 6, 4, 8)}, "out", 4, 5),
        "out of another head size": ({"out": blank(2, 6, 5, 9)}, "out", 9, 8),
        "out in the other layout": ({"out": blank(2, 5, 6, 8)}, "out"),
        "out with no batch axis": ({"out": blank(6, 5, 8)}, "out"),
        "mask transposed": ({"mask": flags(11, 5)}, "mask", 11, 5),
        "mask too long": ({"mask": flags(5, 12)}, "mask", 12, 11),
        "mask with one axis": ({"mask": flags(11)}, "mask"),
        "mask with three axes": ({"mask": flags(6, 5, 11)}, "mask"),
        "mask over KV heads": ({"mask": flags(2, 3, 5, 11)}, "mask", 3, 6),
        "bias too short": ({"bias": zeros(5, 10)}, "bias", 10, 11),
        "bias with three axes": ({"bias": zeros(2, 5, 11)}, "bias"),
        "second bias": ({"bias": [zeros(5, 11), zeros(9, 6, 5, 11)]}, "bias", 9),
        "nine biases": ({"bias": [zeros(5, 11)] * 9}, "bias", 9, 8),
        "key_mask too short": ({"key_mask": flags(2, 10)}, "key_mask", 10, 11),
        "key_mask of another batch": ({"key_mask": flags(9, 11)}, "key_mask", 9, 2),
        "key_mask with four axes": ({"key_mask": flags(2, 6, 5, 11)}, "key_mask"),
        "alibi over KV heads": ({"alibi": zeros(3)}, "alibi", 3, 6),
        "alibi of another batch": ({"alibi": zeros(9, 6)}, "alibi", 9, 2),
        "sinks over KV heads": ({"sinks": [0.0] * 3}, "sinks", 3, 6),
        "sinks for each sequence": ({"sinks": zeros(2, 6)}, "sinks"),
        "q_start of another batch": ({"q_start": [0, 0, 0]}, "q_start", 3, 2),
    }
)
def test_a_wrong_shape_is_refused(dense, changes, words):
    assert_refused_in_both_kinds(dense | changes, rapt.ArgumentError, *words)


@cases(
    {
        "NaN scale": ({"scale": math.nan}, "scale", "nan"),
        "infinite scale": ({"scale": math.inf}, "scale", "inf"),
        "scale infinite in fp32": ({"scale": 1e300}, "scale", "float32"),
        "softcap infinite in fp32": ({"softcap": 1e300}, "softcap"),
        "softcap zero in fp32": ({"softcap": 1e-300}, "softcap"),
        "zero softcap": ({"softcap": 0.0}, "softcap", "positive"),
        "negative softcap": ({"softcap": -30.0}, "softcap", "-30"),
        "NaN softcap": ({"softcap": math.nan}, "softcap"),
        "infinite softcap": ({"softcap": math.inf}, "softcap"),
        "negative left side": ({"window": (-1, 0)}, "window", "-1", "None"),
        "negative right side": ({"window": (4, -1)}, "window", "-1", "None"),
        "unknown layout": ({"layout": "sbhd"}, "layout", "sbhd", "bshd", "bhsd"),
        "key_mask of 2": ({"key_mask": torch.full((2, 11), 2)}, "key_mask", 2),
        "key_mask of -1": ({"key_mask": torch.full((2, 11), -1)}, "key_mask", "-1"),
        "key_mask of 256": ({"key_mask": torch.full((2, 11), 256)}, "key_mask", 256),
        "negative dropout": ({"dropout": -0.1}, "dropout"),
        "dropout above 1": ({"dropout": 1.5}, "dropout"),
        "NaN dropout": ({"dropout": math.nan}, "dropout"),
        "q_start past 64 bits": ({"q_start": 2**64}, "q_start"),
    }
)
def test_a_wrong_value_is_refused(dense, changes, words):
    assert_refused_in_both_kinds(dense | changes, rapt.ArgumentError, *words)


@cases(
    {
        "integer q": ({"q": zeros(2, 6, 5, 8).int()}, "q", "int32"),
        "complex q": ({"q": zeros(2, 6, 5, 8).cfloat()}, "q"),
        "bool v": ({"v": flags(2, 3, 11, 8)}, "v", "bool"),
        "k unlike v": ({"k": zeros(2, 3, 11, 8).half()}, "k", "v", "float16", "float32"),
        "q narrower than k": ({"q": zeros(2, 6, 5, 8).half()}, "q", "k", "float16", "float32"),
        "fp64 q over fp32 k": ({"q": zeros(2, 6, 5, 8).double()}, "q", "k", "float64"),
        "fp32 q over fp64 k": (both(zeros(2, 3, 11, 8).double()), "q", "k", "float64"),
        "two 16-bit types": (
            {"q": zeros(2, 6, 5, 8).half(), **both(zeros(2, 3, 11, 8).bfloat16())},
            "float16",
            "bfloat16",
        ),
        "integer out": ({"out": blank(2, 6, 5, 8, dtype=torch.int32)}, "out", "int32"),
        "q as a list": ({"q": zeros(2, 6, 5, 8).tolist()}, "q", "list"),
        "k as None": ({"k": None}, "k"),
        "float mask": ({"mask": zeros(5, 11)}, "mask", "float32", "bias"),
        "integer mask": ({"mask": zeros(5, 11).long()}, "mask", "int64", "bool"),
        "mask as a string": ({"mask": "causal"}, "mask", "str"),
        "bool bias": ({"bias": flags(5, 11)}, "bias", "bool"),
        "integer bias": ({"bias": zeros(5, 11).long()}, "bias", "int64"),
        "bias as a number": ({"bias": 1.0}, "bias"),
        "float key_mask": ({"key_mask": zeros(2, 11)}, "key_mask", "float32"),
        "float q_start": ({"q_start": 1.5}, "q_start"),
        "floats in q_start": ({"q_start": [0.5, 1.5]}, "q_start"),
        "float array as q_start": ({"q_start": zeros(2)}, "q_start", "float32"),
        "alibi as a flag": ({"alibi": True}, "alibi"),
        "bool sinks": ({"sinks": flags(6)}, "sinks", "bool"),
        "words in sinks": ({"sinks": ["one"] * 6}, "sinks"),
        "window as a number": ({"window": 4}, "window"),
        "float window": ({"window": (1.5, 0)}, "window"),
        "scale as a string": ({"scale": "0.5"}, "scale"),
        "softcap as a string": ({"softcap": "30"}, "softcap"),
        "causal as a string": ({"causal": "false"}, "causal"),
        "causal as a mask": ({"causal": flags(5, 11)}, "causal"),
        "backend as a number": ({"backend": 0}, "backend"),
    }
)
def test_a_wrong_type_is_refused(dense, changes, words):
    assert_refused_in_both_kinds(dense | changes, rapt.ArgumentTypeError, *words)


@pytest.mark.parametrize("window", [(), (4,), (4, 0, 0)], ids=str)
def test_a_window_has_two_sides(dense, window):
    assert_refused(dense | {"window": window}, rapt.Error, "window")


@cases(
    {
        "offsets that overrun q": ({"cu_seqlens_q": [0, 3, 9]}, "cu_seqlens_q", 9, 8),
        "offsets that overrun k": ({"cu_seqlens_k": [0, 5, 13]}, "cu_seqlens_k", 13, 12),
        "offsets three times too long": (
            {"cu_seqlens_q": [0, 8, 16, 24], "cu_seqlens_k": [0, 4, 8, 12]},
            "cu_seqlens_q",
            8,
        ),
        "offsets that decrease": ({"cu_seqlens_q": [0, 6, 5]}, "cu_seqlens_q", 6, 5),
        "a negative offset": ({"cu_seqlens_k": [-1, 5, 12]}, "cu_seqlens_k", "-1"),
        "an offset that wraps at 32 bits": ({"cu_seqlens_q": [0, 3, 2**32 + 8]}, "cu_seqlens_q"),
        "an offset past 63 bits": (
            {"cu_seqlens_q": np.array([0, 3, 2**63 + 8], dtype=np.uint64)},
            "cu_seqlens_q",
        ),
        "unequal counts": ({"cu_seqlens_k": [0, 12]}, "cu_seqlens_q", "cu_seqlens_k"),
        "no offsets": (
            {"cu_seqlens_q": zeros(0).int(), "cu_seqlens_k": zeros(0).int()},
            "cu_seqlens_q",
        ),
        "offsets with two axes": ({"cu_seqlens_q": torch.tensor([[0, 3, 8]])}, "cu_seqlens_q"),
        "q with a batch axis": ({"q": zeros(1, 8, 4, 16)}, "q"),
        "v of another length": ({"v": zeros(11, 2, 16)}, "v", 11, 12),
        "mask shorter than a sequence": ({"mask": flags(4, 7)}, "mask", 4, 5),
        "bias shorter than a sequence": ({"bias": zeros(5, 6)}, "bias", 6, 7),
        "key_mask shorter than a sequence": ({"key_mask": flags(2, 6)}, "key_mask", 6, 7),
        "mask of another batch": ({"mask": flags(3, 1, 5, 7)}, "mask", 3, 2),
        "q_start of another batch": ({"q_start": [0, 0, 0]}, "q_start", 3, 2),
    }
)
def test_wrong_packing_is_refused(packed, changes, words):
    assert_refused_in_both_kinds(packed | changes, rapt.ArgumentError, *words)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("offsets", [torch.tensor([0.0, 3, 8]), [0, 3.5, 8], None], ids=str)
def test_offsets_must_be_integers(packed, name, offsets):
    assert_refused(packed | {name: offsets}, rapt.ArgumentTypeError, name)


def test_every_back_end_validates_before_it_writes(dense, packed, backend):
    key_mask = torch.ones(2, 11, dtype=torch.int32)
    key_mask[-1, -1] = 2
    assert_refused(dense | {"key_mask": key_mask, "backend": backend}, ValueError, "key_mask")
    overrun = {"cu_seqlens_k": [0, 5, 13], "backend": backend}
    assert_refused(packed | overrun, ValueError, "cu_seqlens_k")


@pytest.mark.parametrize("kv_heads", [7, 0])
def test_head_counts_are_checked_in_empty_arrays_too(backend, kv_heads):
    call = dense_call((7, 9, 0, 7), (7, kv_heads, 0, 7), dtype=torch.float16, causal=True)
    with pytest.raises(rapt.ArgumentError) as raised:
        rapt.attention(**call, backend=backend)
    assert_names(raised.value, "k", kv_heads)


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_numpy_and_pytorch_do_not_mix(dense, name):
    assert_refused(dense | {name: to_numpy(dense[name])}, rapt.ArgumentTypeError, name)
    assert_refused(map_arrays(to_numpy, dense) | {name: dense[name]}, rapt.ArgumentTypeError, name)


def test_a_read_only_out_is_refused(dense):
    call = map_arrays(to_numpy, dense)
    call["out"].flags.writeable = False
    assert_refused(call, rapt.ArgumentError, "out", "read-only")


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "alibi", "sinks"])
@pytest.mark.parametrize("shared", ["all", "one element"])
def test_an_out_that_overlaps_an_input_is_refused(dense, name, shared):
    call = dense | {"bias": zeros(5, 11), "alibi": zeros(6), "sinks": zeros(6)}
    memory, size = blank(2000), call["out"].numel()
    first = 0 if shared == "all" else size - 1
    call["out"] = memory[:size].view_as(call["out"])
    call[name] = memory[first : first + call[name].numel()].view_as(call[name])
    assert_refused_in_both_kinds(call, rapt.ArgumentError, "out", name)


def test_an_overlap_through_negative_strides_is_refused():
    memory = np.full((15, 2, 4), UNTOUCHED, dtype=np.float32)
    kv = np.zeros((8, 2, 4), dtype=np.float32)
    call = {"q": memory[:8], "k": kv, "v": kv, "out": memory[:6:-1]}
    assert_refused(call, rapt.ArgumentError, "out", "q")


def test_an_out_right_beside_an_input_is_accepted():
    q, out, kv = torch.randn(3, 8, 2, 4)
    assert torch.equal(rapt.attention(q, kv, kv, out=out), rapt.attention(q, kv, kv))


@pytest.mark.parametrize("strides", [(0, 40, 8, 1), (240, 40, 8, 0), (240, 40, 4, 1)], ids=str)
def test_an_out_that_overlaps_itself_is_refused(dense, strides):
    out = dense["out"].as_strided(dense["out"].shape, strides)
    assert_refused_in_both_kinds(dense | {"out": out}, rapt.ArgumentError, "out")


@pytest.mark.parametrize("convert", [torch.Tensor.detach, to_numpy], ids=["torch", "numpy"])
def test_a_failed_allocation_is_an_error(convert):
    row = zeros(1, 1, 16)
    q = convert(row.expand(2**52, 1, 16))  # Its output would exceed any address space.
    with pytest.raises(rapt.OutOfMemoryError):
        rapt.attention(q, convert(row), convert(row))


@cases(
    {
        "score_mod of no function": ({"score_mod": 2.0}, "score_mod", "float"),
        "mask of a name": ({"mask": "causal"}, "mask", "str", "BlockMask"),
        "mask of numbers": ({"mask": lambda b, h, p, j: p - j}, "mask", "bool"),
        "mask of a score function": ({"mask": lambda s, b, h, p, j: s}, "mask"),
    }
)
def test_a_function_of_the_wrong_kind_is_refused(dense, packed, changes, words):
    assert_refused_in_both_kinds(dense | changes, rapt.ArgumentTypeError, *words)
    assert_refused_in_both_kinds(packed | changes, rapt.ArgumentTypeError, *words)
