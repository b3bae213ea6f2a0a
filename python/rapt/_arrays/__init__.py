"""Arrays of any library: telling their kind, and lending their memory to C++."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rapt import _cuda, _native
from rapt._arrays import torch as tensors
from rapt._arrays.dlpack import DLPackKind, download, gpu_of
from rapt._arrays.kind import Kind
from rapt._arrays.lists import from_list
from rapt._arrays.numpy import NumPyKind
from rapt._arrays.torch import is_tensor
from rapt._errors import ArgumentTypeError, wrong_type

__all__ = [
    "Kind",
    "Mover",
    "Viewer",
    "check_kind",
    "from_list",
    "gpu_device",
    "has_torch",
    "has_values",
    "host_view",
    "is_array",
    "is_intercepted",
    "is_on_gpu",
    "is_tensor",
    "is_tracer",
    "kind_of",
    "mover_to",
    "register_kind",
    "view",
    "viewer_for",
]

# Brings an argument to the GPU of its call: (name, argument, whether it is a function's table). A
# table is moved whatever its kind, and any other array if it is NumPy's, as a list has become.
Mover = Callable[[str, Any, bool], Any]
# Lends an argument's memory to C++, as `view` does: (name, argument).
Viewer = Callable[[str, Any], _native.Array]

_NUMPY = NumPyKind()
_DLPACK = DLPackKind()
_kinds: dict[type, Kind] = {np.ndarray: _NUMPY}


def is_array(value: object) -> bool:
    """The types come first, since torch.compile cannot always ask for an attribute."""
    if isinstance(value, (int, float, str, list, tuple, range, slice)):
        return False
    return isinstance(value, np.ndarray) or is_tensor(value) or hasattr(value, "__dlpack__")


def is_tracer(array: object) -> bool:
    """Whether it is what JAX's transformations pass in place of an array."""
    return isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def is_on_gpu(array: Any) -> bool:
    if is_tensor(array):
        return not (array.is_cpu or array.is_meta)
    return not isinstance(array, np.ndarray) and is_array(array) and gpu_of(array) is not None


def gpu_device(array: Any) -> Any:
    """The torch.device of a tensor on a GPU, or None for anything else."""
    return array.device if is_tensor(array) and not (array.is_cpu or array.is_meta) else None


def has_torch() -> bool:
    # PyTorch lacks the name while it is still being imported.
    return hasattr(sys.modules.get("torch"), "library")


def is_intercepted() -> bool:
    """Whether PyTorch is tracing or transforming, so that tensors need not hold their values."""
    return has_torch() and tensors.internals.is_intercepted()


def has_values(array: Any) -> bool:
    """Meta and fake tensors have only shapes."""
    return not (is_tensor(array) and (array.is_meta or tensors.internals.is_fake(array)))


def register_kind(array_type: type, kind: Kind) -> None:
    _kinds[array_type] = kind


def kind_of(name: str, array: object) -> Kind:
    kind = _kinds.get(type(array))
    if kind is not None:
        return kind
    if isinstance(array, np.ndarray):
        return _NUMPY
    if is_tensor(array):
        return _kinds.setdefault(sys.modules["torch"].Tensor, tensors.kind.TORCH)
    if is_tracer(array):
        raise ArgumentTypeError(
            f"{name} is being traced by JAX, and so has no memory; expected an array. "
            "Under jit, grad or vmap, call rapt.jax.attention"
        )
    if hasattr(array, "__dlpack__"):
        return _DLPACK
    raise wrong_type(name, array, "a NumPy array, a PyTorch tensor or another DLPack array")


def check_kind(name: str, array: object, kind: Kind, first: str = "q") -> None:
    """`kind` is that of the call's `first` array."""
    other = kind_of(name, array)
    if other is not kind:
        raise ArgumentTypeError(
            f"{name} is {other.description}; expected {kind.description}, as {first} is"
        )


def view(name: str, array: object) -> _native.Array:
    return kind_of(name, array).view(name, array)


def constant_view(name: str, array: object) -> _native.Array:
    kind = kind_of(name, array)
    kind.check_constant(name, array)
    return kind.view(name, array)


def viewer_for(kind: Kind) -> Viewer:
    """For the options of a call whose q is of this kind."""
    return view if kind.is_differentiable else constant_view


def host_view(name: str, array: Any) -> _native.Array:
    """For the host to read. An array on a GPU is copied, which waits for that GPU."""
    if is_tensor(array):
        return view(name, array.cpu())
    return download(name, array) if is_on_gpu(array) else view(name, array)


def mover_to(like: Any) -> Mover:
    """For a call on a DLPack array that lies on a GPU."""
    gpu = int(like.__dlpack_device__()[1])
    _cuda.prepare()

    def move(name: str, value: Any, is_table: bool) -> Any:
        if is_on_gpu(value):
            if not is_tensor(value):
                return value
            # PyTorch's own view would not wait for the stream that fills the tensor.
            constant_view(name, value)
            return _DLPACK.view(name, value.detach()).to_dlpack()
        if not (is_table or isinstance(value, np.ndarray)) or getattr(value, "ndim", None) == 0:
            return value
        return _native.upload(name, constant_view(name, value), gpu).to_dlpack()

    return move
