"""An array library for the stand-in driver, whose work runs only once something waits for it."""

import contextlib
import ctypes
import os
import weakref

import torch

from rapt import _native
from rapt._arrays.torch.kind import TORCH
from support.calls import Result

_DRIVER = ctypes.CDLL(os.environ["RAPT_CUDA_DRIVER"])
_DRIVER.rapt_stand_in_count.restype = ctypes.c_int64
_POINTER_IN = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_EVENTS = ("compilations", "module loads", "launches", "synchronisations", "allocations")
_CPU, _CUDA = 1, 2


class _DLTensor(ctypes.Structure):
    """Its first fields."""

    _fields_ = (("data", ctypes.c_void_p), ("device", ctypes.c_int32), ("index", ctypes.c_int32))


def count(event):
    return _DRIVER.rapt_stand_in_count(_EVENTS.index(event))


def _call(name, *arguments):
    assert getattr(_DRIVER, name)(*arguments) == 0, f"{name} failed"


@contextlib.contextmanager
def _context(gpu):
    """What is done inside is not counted."""
    context = ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    _call("cuCtxPushCurrent_v2", context)
    _DRIVER.rapt_stand_in_pause_counts(1)
    try:
        yield
    finally:
        _DRIVER.rapt_stand_in_pause_counts(-1)
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))


def _free(address, gpu):
    with _context(gpu):
        _call("cuMemFree_v2", ctypes.c_void_p(address))


class GpuArray:
    """Like JAX's, it offers DLPack and does not say which stream it works on."""

    def __init__(self, tensor, gpu=0):
        # A tensor on the host describes the array, and receives it when it is fetched.
        self._image = tensor.detach().clone(memory_format=torch.contiguous_format)
        self._gpu, self.streams = gpu, []
        address, size = ctypes.c_void_p(), ctypes.c_size_t(max(self._image.nbytes, 1))
        with _context(gpu):
            _call("cuMemAlloc_v2", ctypes.byref(address), size)
            self._copy("cuMemcpyHtoD_v2", address.value, self._image.data_ptr())
        self._address = address.value
        weakref.finalize(self, _free, address.value, gpu).atexit = False

    @classmethod
    def from_dlpack(cls, source):
        """PyTorch reads the description, once that says CPU. It touches none of the memory."""
        array, capsule = object.__new__(cls), source.__dlpack__()
        header = _DLTensor.from_address(_POINTER_IN(capsule, b"dltensor"))
        assert header.device == _CUDA
        array._address, array._gpu, array.streams = header.data, header.index, []
        header.device, header.index = _CPU, 0
        array._owner = torch.from_dlpack(capsule)
        array._image = torch.empty(array._owner.shape, dtype=array._owner.dtype)
        return array

    @property
    def shape(self):
        return tuple(self._image.shape)

    @property
    def ndim(self):
        return self._image.ndim

    @property
    def dtype(self):
        return self._image.dtype

    def fetch(self):
        with _context(self._gpu):
            self._copy("cuMemcpyDtoH_v2", self._image.data_ptr(), self._address)
        return self._image.clone()

    def __array_namespace__(self, api_version=None):
        return type(self)

    def __dlpack_device__(self):
        return _CUDA, self._gpu

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device == (_CPU, 0):
            return self.fetch().__dlpack__()
        self.streams.append(stream)
        capsule = self._image.__dlpack__()
        header = _DLTensor.from_address(_POINTER_IN(capsule, b"dltensor"))
        header.data, header.device, header.index = self._address, _CUDA, self._gpu
        return capsule

    def _copy(self, function, to, source):
        if self._image.nbytes:
            size = ctypes.c_size_t(self._image.nbytes)
            _call(function, ctypes.c_void_p(to), ctypes.c_void_p(source), size)


class OrderedArray(GpuArray):
    """Like CuPy's, it says that its library works on the default stream."""

    @property
    def __cuda_array_interface__(self):
        return {"version": 3, "stream": 1}


@contextlib.contextmanager
def side_stream(gpu=0):
    """One that does not wait for the default stream. Leaving the block waits for it."""
    stream = ctypes.c_void_p()
    with _context(gpu):
        _call("cuStreamCreate", ctypes.byref(stream), 1)
    yield stream.value
    with _context(gpu):
        _call("cuStreamSynchronize", stream)
        _call("cuStreamDestroy_v2", stream)


def lend_tensors_to_the_gpu(monkeypatch):
    """Has C++ take every PyTorch tensor for one on GPU 0, whose emulated kernels can reach it.

    PyTorch cannot use the stand-in, and only its tensors have a public backward pass. Each call
    waits for its kernels, since PyTorch reads the results on the host.
    """

    def export(tensor):
        capsule = torch.to_dlpack(tensor)
        _DLTensor.from_address(_POINTER_IN(capsule, b"dltensor")).device = _CUDA
        return capsule

    monkeypatch.setattr(TORCH, "lender", _native.TensorLender(TORCH, torch.Tensor, export, torch))
    monkeypatch.setattr(TORCH, "queue", lambda like: _native.Queue(0, None, False))
    monkeypatch.setenv("RAPT_DEBUG", "1")


def fetched(results):
    return Result(*(array.fetch() for array in results))
