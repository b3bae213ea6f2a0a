"""Arrays of any other library that speaks DLPack."""

import sys
from typing import Any

from rapt import _native
from rapt._arrays.kind import Kind, wrong_device
from rapt._arrays.numpy import allocate_bits
from rapt._errors import ArgumentError

# DLPack's device types. The first set is memory that the CPU can read: its own, and pinned.
_HOST_DEVICES = {1, 3, 11}
_DEVICE_NAMES = {2: "CUDA", 8: "Metal (MPS)", 10: "ROCm", 13: "CUDA", 14: "oneAPI"}


def _library_of(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules.get(type(array).__module__.partition(".")[0])


class DLPackKind(Kind):
    description = "a DLPack array"

    def view(self, name: str, array: Any) -> _native.Array:
        if not hasattr(array, "__dlpack_device__"):
            raise ArgumentError(f"{name} lacks __dlpack_device__; expected a whole DLPack array")
        device = int(array.__dlpack_device__()[0])
        if device not in _HOST_DEVICES:
            raise wrong_device(name, _DEVICE_NAMES.get(device, f"DLPack device type {device}"))
        return _native.from_array(name, array)

    def writable_view(self, name: str, array: Any) -> _native.Array:
        view = self.view(name, array)
        if not _native.is_writable(array):
            raise ArgumentError(f"{name} is read-only; expected a writable array")
        return view

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, _native.Array]:
        return allocate_bits(shape, dtype)

    def adopt(self, like: Any, array: Any, view: _native.Array) -> Any:
        # The library may copy what it imports, so it gets the result only once that is whole.
        from_dlpack = getattr(_library_of(like), "from_dlpack", None)
        if from_dlpack is not None:
            return from_dlpack(view.to_dlpack())
        return view.to_dlpack() if view.dtype == "bfloat16" else array
