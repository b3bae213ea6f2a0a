"""Arrays of any library: telling their kind, and lending their memory to C++."""

import sys
from typing import Any

import numpy as np

from rapt import _native
from rapt._arrays.dlpack import DLPackKind
from rapt._arrays.kind import Kind
from rapt._arrays.lists import from_list
from rapt._arrays.numpy import NumPyKind
from rapt._errors import ArgumentTypeError
from rapt._scalars import wrong_type

__all__ = [
    "Kind",
    "check_kind",
    "constant_view",
    "from_list",
    "has_torch",
    "has_values",
    "is_array",
    "is_intercepted",
    "is_tensor",
    "kind_of",
    "view",
]

_NUMPY = NumPyKind()
_DLPACK = DLPackKind()
_kinds: dict[type, Kind] = {np.ndarray: _NUMPY}


def is_tensor(array: object) -> bool:
    # Whoever holds a tensor has imported PyTorch already.
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: object) -> bool:
    """The types come first, since torch.compile cannot always ask for an attribute."""
    if isinstance(value, int):
        return False
    return isinstance(value, np.ndarray) or is_tensor(value) or hasattr(value, "__dlpack__")


def has_torch() -> bool:
    # PyTorch lacks the name while it is still being imported.
    return hasattr(sys.modules.get("torch"), "library")


def is_intercepted() -> bool:
    """Whether PyTorch is tracing or transforming, so that tensors need not hold their values."""
    if not has_torch():
        return False
    import rapt._torch.internals as internals

    return internals.is_intercepted()


def has_values(array: Any) -> bool:
    """Meta and fake tensors have only shapes."""
    if not is_tensor(array):
        return True
    import rapt._torch.internals as internals

    return not (array.is_meta or internals.is_fake(array))


def kind_of(name: str, array: object) -> Kind:
    kind = _kinds.get(type(array))
    if kind is not None:
        return kind
    if isinstance(array, np.ndarray):
        return _NUMPY
    if is_tensor(array):
        from rapt._arrays.torch import TORCH

        return _kinds.setdefault(sys.modules["torch"].Tensor, TORCH)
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
