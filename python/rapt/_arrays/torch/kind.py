"""PyTorch tensors. DLPack describes some of them wrongly, so those are refused here."""

import torch
from torch.autograd import forward_ad

from rapt import _cuda, _native
from rapt._arrays.kind import Kind, no_memory, wrong_device
from rapt._arrays.torch import internals, uploads
from rapt._arrays.torch.deferred import Deferred
from rapt._errors import (
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    Error,
    OutOfMemoryError,
    UnsupportedError,
)

_TO_CAPSULE = torch.to_dlpack  # type: ignore[attr-defined]
_EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_EXPORTER = _EXCHANGE_API if _native.is_exchange_api(_EXCHANGE_API) else _TO_CAPSULE


class GpuOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Programs that retry with a smaller batch look for PyTorch's type, or for its words."""


def failed_allocation(
    like: torch.Tensor, shape: tuple[int, ...], dtype: str, error: Exception
) -> Exception:
    """What to raise for PyTorch's `error`. On a GPU it may be about anything that went before."""
    if not like.is_cuda:
        return no_memory(shape, dtype)
    if isinstance(error, torch.OutOfMemoryError):
        return GpuOutOfMemoryError(*error.args)
    return BackendError(f"PyTorch cannot allocate on {like.device}: {error}")


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether Rapt has any for its kind of device. PyTorch calls AMD's GPUs "cuda" too."""
    return tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)


def device_name(tensor: torch.Tensor) -> str:
    is_amd = tensor.is_cuda and not has_kernels(tensor)
    return f"{tensor.device} (ROCm)" if is_amd else str(tensor.device)


def check_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        form = "nested" if tensor.is_nested else tensor.layout
        raise ArgumentTypeError(f"{name} is a {form} tensor; expected a dense one")


def _check_plain(name: str, tensor: torch.Tensor) -> None:
    if not has_kernels(tensor):
        raise wrong_device(name, device_name(tensor))
    check_dense(name, tensor)
    if internals.is_opaque(tensor):
        raise ArgumentTypeError(
            f"{name} is a {type(tensor).__name__}, whose memory need not hold its values; "
            "expected a plain tensor"
        )
    if tensor.is_neg():
        raise ArgumentError(
            f"{name} is lazily negated, so its memory has the wrong sign; "
            f"expected a plain tensor, such as {name}.resolve_neg()"
        )


class TorchKind(Kind):
    """Views lie outside autograd: `rapt._torch` records the calls that need it."""

    description = "a PyTorch tensor"
    is_differentiable = True
    lender: _native.TensorLender

    def __init__(self) -> None:
        self.lender = _native.TensorLender(self, torch.Tensor, _EXPORTER, torch)

    def view(self, name: str, array: torch.Tensor) -> _native.Array:
        lent = self.lender.view(array)
        if lent is not None:
            return lent
        if isinstance(array, Deferred):
            return self.view(name, array.build())
        _check_plain(name, array)
        if internals.is_pending_collective(array):
            return self.view(name, internals.wait_for(array))
        try:
            return self.lender.checked_view(name, array)
        except Error:
            raise
        except (BufferError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise ArgumentError(
                f"{name} cannot lend its memory ({reason}); expected a plain tensor with storage"
            ) from error

    def writable_view(self, name: str, array: torch.Tensor) -> _native.Array:
        _check_plain(name, array)  # A deferred tensor would lend a copy.
        return self.view(name, array)

    def float8_bits(self, name: str, array: torch.Tensor) -> torch.Tensor | None:
        if array.dtype is not torch.float8_e4m3fn:
            return None
        _check_plain(name, array)
        return array.view(torch.uint8)

    def allocate(
        self, like: torch.Tensor, shape: tuple[int, ...], dtype: str
    ) -> tuple[torch.Tensor, _native.Array]:
        try:
            tensor = like.new_empty(shape, dtype=getattr(torch, dtype))
        except (MemoryError, RuntimeError) as error:
            raise failed_allocation(like, shape, dtype, error) from error
        # A dispatch mode may have answered with a tensor that has no memory.
        return tensor, self.view("out", tensor)

    def queue(self, like: torch.Tensor) -> _native.Queue | None:
        if not like.is_cuda:
            return None
        _cuda.prepare()

        def workspace(size: int) -> _native.Array:
            # While a graph is captured, this takes from the graph's own pool.
            return self.allocate(like, (size,), "uint8")[1]

        return _native.Queue(internals.current_stream(like.get_device()), workspace, False)

    def kept_copy(self, data: torch.Tensor, like: torch.Tensor) -> _native.Array:
        self.view("q", like)
        return self.view("mask", uploads.kept_copy(data, like.device))

    def check_constant(self, name: str, array: torch.Tensor) -> None:
        _, tangent = forward_ad.unpack_dual(array)  # type: ignore[no-untyped-call]
        if tangent is not None or (array.requires_grad and torch.is_grad_enabled()):
            raise UnsupportedError(
                f"{name} requires a gradient, but the result cannot carry one; "
                "expected a detached tensor, or PyTorch tensors for q, k and v"
            )

    def mark_written(self, array: torch.Tensor) -> None:
        # Autograd then notices if a backward pass needs the values that were there.
        torch.autograd.graph.increment_version(array)


TORCH = TorchKind()
