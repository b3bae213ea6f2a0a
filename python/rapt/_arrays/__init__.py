"""Arrays of any library: telling their kind, and lending their memory to C++."""

import sys

import numpy as np

from rapt import _native
from rapt._arrays.dlpack import DLPackKind
from rapt._arrays.kind import Kind
from rapt._arrays.numpy import NumPyKind
from rapt._scalars import wrong_type

__all__ = ["Kind", "kind_of", "view"]

_NUMPY = NumPyKind()
_DLPACK = DLPackKind()
_kinds: dict[type, Kind] = {np.ndarray: _NUMPY}


def kind_of(name: str, array: object) -> Kind:
    kind = _kinds.get(type(array))
    if kind is not None:
        return kind
    if isinstance(array, np.ndarray):
        return _NUMPY
    # Whoever holds a tensor has imported PyTorch already.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        from rapt._arrays.torch import TORCH

        return _kinds.setdefault(torch.Tensor, TORCH)
    if hasattr(array, "__dlpack__"):
        return _DLPACK
    raise wrong_type(name, array, "a NumPy array, a PyTorch tensor or another DLPack array")


def view(name: str, array: object) -> _native.Array:
    return kind_of(name, array).view(name, array)
