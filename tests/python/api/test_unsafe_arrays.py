"""Arrays whose pointer and strides do not lead to their values are refused, never read."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import rapt
from support.accuracy import assert_same_bits
from support.arrays import map_arrays, to_numpy
from support.calls import dense_call, run
from support.errors import UNTOUCHED, assert_names, assert_refused

FLOAT_INPUTS = ["q", "k", "v", "bias", "alibi", "sinks"]
INPUTS = [*FLOAT_INPUTS, "mask", "key_mask", "q_start"]


@pytest.fixture
def call():
    options = {
        "bias": torch.randn(5, 7),
        "alibi": torch.rand(4),
        "sinks": torch.randn(4),
        "mask": torch.rand(5, 7) < 0.8,
        "key_mask": torch.rand(2, 7) < 0.8,
        "q_start": torch.tensor([1, 2]),
        "out": torch.full((2, 4, 5, 8), UNTOUCHED),
    }
    return dense_call((2, 4, 5, 8), (2, 2, 7, 8), **options)


def resized(tensor, elements_left):
    """A view, some way into its storage, after that storage has shrunk."""
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(elements_left * tensor.element_size())
    return view


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def fake(tensor, device="cpu"):
    with FakeTensorMode():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


HOLLOW_TENSORS = {
    "meta": lambda x: x.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "fake": fake,
    "efficient zeros": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
    "freed storage": freed,
    "view of freed storage": lambda x: resized(x, 0),
    "view of shrunken storage": lambda x: resized(x, 2 * x.numel() - 1),
}


def outcome_of(call):
    """The error that `call` raises. A failure report must not print, and so read, its tensors."""
    try:
        rapt.attention(**call)
    except Exception as error:
        return error.with_traceback(None)
    return None


@pytest.mark.parametrize("name", [*INPUTS, "out"])
@pytest.mark.parametrize("kind", HOLLOW_TENSORS)
def test_a_tensor_without_its_data_is_refused(call, kind, name):
    error = outcome_of(call | {name: HOLLOW_TENSORS[kind](call[name])})
    assert isinstance(error, rapt.Error)
    assert_names(error, name)
    assert (call["out"] == UNTOUCHED).all()


@pytest.mark.parametrize("name", ["q", "k", "bias"])
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_tensor_on_another_device_is_refused(call, device, name):
    assert_refused(call | {name: fake(call[name], device)}, rapt.Error, name)


@pytest.mark.parametrize("name", [*FLOAT_INPUTS, "out"])
def test_a_lazily_negated_tensor_is_refused(call, name):
    negated = torch.complex(call[name], -call[name]).conj().imag
    assert negated.is_neg()
    assert_refused(call | {name: negated}, rapt.Error, name)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_a_nested_tensor_is_refused(call, layout):
    nested = torch.nested.nested_tensor(list(call["q"]), layout=layout)
    assert_refused(call | {"q": nested}, rapt.Error, "q")


@pytest.mark.parametrize("name", [*FLOAT_INPUTS, "q_start", "out"])
def test_misaligned_data_is_refused(call, name):
    call = map_arrays(to_numpy, call)
    array = call[name]
    shifted = np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1)
    assert not shifted.flags.aligned
    assert_refused(call | {name: shifted.reshape(array.shape)}, rapt.ArgumentError, name)


def test_a_masked_numpy_array_is_refused(call):
    call = map_arrays(to_numpy, call)
    assert_refused(call | {"k": np.ma.masked_less(call["k"], 0)}, rapt.ArgumentTypeError, "k")


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def field_of_records(array):
    """The same values, at a stride that is no multiple of their size."""
    records = np.zeros(array.shape, dtype=[("value", array.dtype), ("tag", np.uint8)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize("name", [*FLOAT_INPUTS, "q_start"])
@pytest.mark.parametrize("store", [byte_swapped, field_of_records])
def test_an_input_that_dlpack_cannot_describe_is_still_read_rightly(call, store, name):
    call = map_arrays(to_numpy, call) | {"out": None}
    assert_same_bits(run(call | {name: store(call[name])}), run(call))


@pytest.mark.parametrize("store", [byte_swapped, field_of_records])
def test_an_out_that_dlpack_cannot_describe_is_refused(call, store):
    call = map_arrays(to_numpy, call)
    out = store(call["out"])
    with pytest.raises(rapt.Error) as raised:
        rapt.attention(**call | {"out": out})
    assert_names(raised.value, "out")
    assert (out == UNTOUCHED).all()
