"""The same values in other kinds of array and other arrangements in memory."""

import ctypes
import importlib
import math
import mmap
from typing import NamedTuple

import numpy as np
import pytest
import torch

PROT_NONE = 0


class Foreign:
    """An array of some other library, which offers DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def _ml_dtypes():
    """Imported late, since the tests for a GPU run on machines that may lack it."""
    return importlib.import_module("ml_dtypes")


def to_numpy(tensor):
    """A NumPy view of a tensor."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_ml_dtypes().bfloat16)
    if tensor.dtype == torch.float8_e4m3fn:
        return tensor.view(torch.uint8).numpy().view(_ml_dtypes().float8_e4m3fn)
    return tensor.numpy()


def to_torch(array):
    """A tensor as it is, or a copy of a NumPy array."""
    if isinstance(array, torch.Tensor):
        return array
    if array.dtype.name == "bfloat16":
        return to_torch(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def map_arrays(convert, call):
    """`call` with `convert` applied to each of its tensors, those in a list of biases too."""

    def visit(value):
        if isinstance(value, list | tuple):
            return type(value)(visit(item) for item in value)
        return convert(value) if isinstance(value, torch.Tensor) else value

    return {name: visit(value) for name, value in call.items()}


def poison(dtype):
    """A value that changes the result, or is refused, if it is read by mistake."""
    return math.nan if dtype.is_floating_point else True if dtype == torch.bool else 113


class Scattered(NamedTuple):
    array: torch.Tensor | np.ndarray
    buffer: torch.Tensor


def scatter(tensor, rng, as_numpy):
    """Stores `tensor` with its axes in a random order, poisoned gaps and, in NumPy, some reversed.

    Broadcast axes keep their stride of 0.
    """
    axes = range(tensor.ndim)
    stored = tensor[tuple(slice(1 if tensor.stride(a) == 0 else None) for a in axes)]
    reversed_axes = [a for a in axes if as_numpy and rng.random() < 0.25]
    order = rng.sample(axes, len(axes)) if rng.random() < 0.5 else list(axes)
    spread_axes = rng.sample(axes, min(len(axes), rng.randrange(3)))

    sizes, selection = list(stored.shape), [slice(None)] * tensor.ndim
    for axis in spread_axes:
        first, step = rng.randrange(2), rng.choice([1, 2])
        end = first + step * sizes[axis]
        sizes[axis], selection[axis] = end + rng.randrange(2), slice(first, end, step)
    buffer = torch.full([sizes[a] for a in order], poison(tensor.dtype), dtype=tensor.dtype)
    view = buffer.permute([order.index(a) for a in axes])[tuple(selection)]
    view.copy_(stored.flip(reversed_axes))

    view = view.expand(tensor.shape)
    return Scattered(np.flip(to_numpy(view), reversed_axes) if as_numpy else view, buffer)


def fenced(tensor, side):
    """A copy of `tensor` that touches an unreadable page at its "start" or its "end"."""
    size = tensor.numel() * tensor.element_size()
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for page in (0, mmap.PAGESIZE + inner):
        address = ctypes.c_void_p(memory.data_ptr() + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), PROT_NONE) == 0
    first = mmap.PAGESIZE + (inner - size if side == "end" else 0)
    return memory[first : first + size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def far_apart(tensor, axis, stride):
    """A copy of `tensor` with a huge `stride` along `axis`, in a mapping that is barely touched."""
    moved = tensor.movedim(axis, 0).contiguous()
    elements = (len(moved) - 1) * stride + moved[0].numel()
    try:
        mapping = mmap.mmap(-1, elements * tensor.element_size(), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        pytest.skip(f"the system refuses a large mapping: {error}")
    memory = torch.frombuffer(mapping, dtype=tensor.dtype)
    view = memory.as_strided(moved.shape, (stride, *moved.stride()[1:]))
    return view.copy_(moved).movedim(0, axis)
