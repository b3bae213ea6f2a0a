"""Arrays of any other library that speaks DLPack.

On a GPU their calls run on the default stream, which DLPack makes wait for each array's producer.
It has no way to make the producer wait in turn, before that reads what was written or reuses what
was read. So the call itself waits, unless the library says that it works on the default stream.
"""

import sys
import weakref
from typing import Any

from rapt import _cuda, _native
from rapt._arrays.kind import Kind, wrong_device
from rapt._arrays.numpy import allocate_bits
from rapt._errors import ArgumentError

# DLPack's device types. The first set is memory that the CPU can read: its own, and pinned.
_HOST_DEVICES = {1, 3, 11}
_CUDA_DEVICES = {2, 13}
_DEVICE_NAMES = {8: "Metal (MPS)", 10: "ROCm", 14: "oneAPI"}
_CPU = (1, 0)
# The legacy default stream, to DLPack and to __cuda_array_interface__.
_DEFAULT_STREAM = 1
# What libraries raise for an array that they cannot export.
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


def _library_of(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules.get(type(array).__module__.partition(".")[0])


def gpu_of(array: Any) -> int | None:
    """The number of the CUDA device that holds the array, if one does."""
    if not hasattr(array, "__dlpack_device__"):
        return None
    device, index = array.__dlpack_device__()
    return int(index) if int(device) in _CUDA_DEVICES else None


def _is_on_default_stream(array: Any) -> bool:
    try:
        return bool(array.__cuda_array_interface__.get("stream") == _DEFAULT_STREAM)
    except (AttributeError, *_REFUSALS):
        return False


def _export_in_order(array: Any) -> Any:
    try:
        return array.__dlpack__(stream=_DEFAULT_STREAM, max_version=(1, 0))
    except TypeError:  # It is from before DLPack 1.0.
        return array.__dlpack__(stream=_DEFAULT_STREAM)


def download(name: str, array: Any) -> _native.Array:
    """A copy on the host of an array on a GPU. It waits for that GPU."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0), dl_device=_CPU, copy=True)
    except _REFUSALS as error:
        raise ArgumentError(
            f"{name} is on a GPU, and its library cannot copy it to the host ({error}); "
            "expected a NumPy array"
        ) from error
    return _native.from_capsule(name, array, capsule)


class DLPackKind(Kind):
    description = "a DLPack array"

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[tuple[int, int], _native.Array] = {}

    def view(self, name: str, array: Any) -> _native.Array:
        if not hasattr(array, "__dlpack_device__"):
            raise ArgumentError(f"{name} lacks __dlpack_device__; expected a whole DLPack array")
        device = int(array.__dlpack_device__()[0])
        if device in _HOST_DEVICES:
            return _native.from_array(name, array)
        if device not in _CUDA_DEVICES:
            raise wrong_device(name, _DEVICE_NAMES.get(device, f"DLPack device type {device}"))
        try:
            capsule = _export_in_order(array)
        except _REFUSALS as error:
            raise ArgumentError(
                f"{name} cannot lend its memory ({error}); expected an array that DLPack can carry"
            ) from error
        return _native.from_capsule(name, array, capsule)

    def writable_view(self, name: str, array: Any) -> _native.Array:
        view = self.view(name, array)
        if not _native.is_writable(array):
            raise ArgumentError(f"{name} is read-only; expected a writable array")
        return view

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, _native.Array]:
        gpu = gpu_of(like)
        if gpu is None:
            return allocate_bits(shape, dtype)
        _cuda.prepare()
        view = _native.allocate_on_gpu(shape, dtype, gpu, not _is_on_default_stream(like))
        return view.to_dlpack(), view

    def adopt(self, like: Any, array: Any, view: _native.Array) -> Any:
        # The library may copy what it imports, so it gets the result only once that is whole.
        from_dlpack = getattr(_library_of(like), "from_dlpack", None)
        if from_dlpack is not None:
            return from_dlpack(view.to_dlpack())
        return view.to_dlpack() if view.dtype == "bfloat16" else array

    def queue(self, like: Any) -> _native.Queue | None:
        if gpu_of(like) is None:
            return None
        _cuda.prepare()
        return _native.Queue(0, None, not _is_on_default_stream(like))

    def kept_copy(self, data: Any, like: Any) -> _native.Array:
        gpu = int(like.__dlpack_device__()[1])
        key = id(data), gpu
        if key not in self._copies:
            _cuda.prepare()
            self._copies[key] = _native.upload("mask", _native.from_array("mask", data), gpu)
            weakref.finalize(data, self._copies.pop, key, None)
        return self._copies[key]
