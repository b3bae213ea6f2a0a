"""What goes in and what comes out: kinds of array, result shapes, `out` and plain arguments."""

import ctypes
import inspect
import itertools
import weakref

import numpy as np
import pytest
import torch

import rapt
from support.accuracy import Expectation, assert_same_bits, check
from support.arrays import Foreign, map_arrays, to_numpy, to_torch
from support.calls import dense_call, entry_point, packed_call, run
from support.errors import assert_names

DLPACK_DEVICES = {"cuda": 2, "metal": 8, "rocm": 10}


class ForeignArray(Foreign):
    """One that also offers the array API's namespace."""

    def __array_namespace__(self, api_version=None):
        return type(self)

    @classmethod
    def from_dlpack(cls, source):
        return cls(torch.from_dlpack(source))


class OldForeignArray(ForeignArray):
    """One from before DLPack 1.0, whose export takes no version."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class RemoteArray(ForeignArray):
    """One that says that it lives on another device."""

    def __init__(self, array, device):
        super().__init__(array)
        self.device_type = DLPACK_DEVICES[device]

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        header = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # In a DLTensor the device type follows the data pointer.
        ctypes.c_int32.from_address(
            header + ctypes.sizeof(ctypes.c_void_p)
        ).value = self.device_type
        return capsule


@pytest.fixture(params=["dense", "packed"])
def call(request):
    if request.param == "dense":
        return dense_call((2, 4, 5, 16), (2, 2, 7, 16))
    return packed_call([2, 5], [3, 7])


def test_the_defaults_are_tokens_before_heads_and_no_lse():
    q, k, v = torch.randn(2, 5, 4, 8), torch.randn(2, 7, 2, 8), torch.randn(2, 7, 2, 3)
    Expectation({"q": q, "k": k, "v": v}).check_output(rapt.attention(q, k, v))


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (2, 1, 3, 1)], ids=str)
@pytest.mark.parametrize(
    ("layout", "q_axes", "k_axes"), [("bshd", (5, 4), (7, 2)), ("bhsd", (4, 5), (2, 7))]
)
def test_the_result_is_contiguous_in_the_layout(batch, layout, q_axes, k_axes):
    call = dense_call((*batch, *q_axes, 8), (*batch, *k_axes, 8), value_dim=3, layout=layout)
    call["q"] = call["q"].transpose(-3, -2).contiguous().transpose(-3, -2)
    out, lse = check(call)
    assert (out.shape, lse.shape) == ((*batch, *q_axes, 3), (*batch, 4, 5))
    assert out.is_contiguous()


def test_numpy_arrays_are_answered_in_kind(call, dtype):
    call |= {name: call[name].to(dtype) for name in "qkv"}
    arrays = map_arrays(to_numpy, call)
    out, lse = entry_point(call)(**arrays, return_lse=True)
    assert type(out) is type(lse) is np.ndarray
    assert (out.dtype, lse.dtype) == (arrays["q"].dtype, np.float32)
    assert out.flags.writeable
    assert_same_bits((to_torch(out), to_torch(lse)), check(call))


def test_read_only_inputs_are_accepted(call):
    read_only = map_arrays(lambda x: np.broadcast_to(to_numpy(x), x.shape), call)
    assert not read_only["q"].flags.writeable
    assert_same_bits(run(read_only), run(call))


@pytest.mark.parametrize("kind", [ForeignArray, OldForeignArray])
def test_other_dlpack_arrays_are_answered_in_kind(call, dtype, kind):
    call |= {name: call[name].to(dtype) for name in "qkv"} | {"bias": torch.randn(5, 7)}
    out, lse = entry_point(call)(**map_arrays(kind, call), return_lse=True)
    assert type(out) is type(lse) is kind
    assert_same_bits((out.array, lse.array), check(call))


def test_another_dlpack_array_serves_as_out(call):
    foreign = map_arrays(ForeignArray, call | {"out": torch.zeros_like(call["q"])})
    assert entry_point(call)(**foreign) is foreign["out"]
    assert_same_bits(foreign["out"].array, run(call).out)


@pytest.mark.parametrize(
    ("device", "remote"), [("cuda", "k"), *itertools.product(["metal", "rocm"], ["qkv", "k"])]
)
def test_a_dlpack_array_on_another_device_is_refused(call, device, remote):
    arrays = map_arrays(ForeignArray, call)
    arrays |= {name: RemoteArray(to_numpy(call[name]), device) for name in remote}
    with pytest.raises(rapt.Error) as raised:
        entry_point(call)(**arrays)
    assert_names(raised.value, remote[0])


@pytest.mark.parametrize("convert", [torch.Tensor.detach, to_numpy], ids=["torch", "numpy"])
def test_out_itself_is_returned(call, dtype, convert):
    arrays = map_arrays(convert, call | {"out": torch.zeros_like(call["q"], dtype=dtype)})
    assert entry_point(call)(**arrays) is arrays["out"]
    assert entry_point(call)(**arrays, return_lse=True)[0] is arrays["out"]
    Expectation(call).check_output(to_torch(arrays["out"]))


def test_a_result_is_not_overwritten_by_the_next_call(call):
    first = run(call)
    kept = tuple(x.clone() for x in first)
    run(call | {"scale": 2.0})
    assert_same_bits(first, kept)


@pytest.mark.parametrize("convert", [torch.clone, to_numpy], ids=["torch", "numpy"])
def test_no_array_is_kept_alive(call, convert):
    arrays = map_arrays(convert, call | {"bias": torch.randn(5, 7)})
    results = entry_point(call)(**arrays, return_lse=True)
    with pytest.raises(rapt.ArgumentError):
        entry_point(call)(**arrays, softcap=-1.0)
    watched = [weakref.ref(x) for x in (*results, *(arrays[n] for n in ("q", "k", "v", "bias")))]
    del arrays, results
    assert [reference() is None for reference in watched] == [True] * 6


def test_numpy_scalars_and_integers_serve_as_numbers(call):
    plain = {"causal": True, "window": (3, 0), "q_start": 1, "scale": 2.0, "softcap": 5.0}
    scalars = {
        "causal": np.True_,
        "window": (np.int32(3), np.uint8(0)),
        "q_start": np.int64(1),
        "scale": 2,
        "softcap": np.float32(5),
    }
    assert_same_bits(run(call | scalars), check(call | plain))


def test_lists_of_integers_serve_as_slopes_and_sinks(call):
    check(call | {"alibi": [1, 0, 2, 0], "sinks": [0, 1, -1, 2]})


def test_neutral_options_change_no_bit(call):
    assert_same_bits(run(call | {"bias": [], "dropout": 0.0, "seed": 3}), run(call))


def test_eight_biases_are_all_added(call):
    check(call | {"bias": [torch.randn(5, 7) for _ in range(8)]})


@pytest.mark.parametrize("function", [rapt.attention, rapt.attention_packed, rapt.explain])
def test_options_are_spelled_out_and_keyword_only(function):
    defaults = dict.fromkeys(["window", "q_start", "key_mask", "mask", "bias", "scale", "softcap"])
    defaults |= dict.fromkeys(["alibi", "sinks", "score_mod", "seed", "out", "backend"])
    defaults |= {"layout": "bshd", "causal": False, "dropout": 0.0, "return_lse": False}
    parameters = inspect.signature(function).parameters.values()
    assert {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY} == defaults
