"""PyTorch tensors. DLPack describes some of them wrongly, so those are refused here."""

import torch
from torch.autograd import forward_ad

from rapt import _native
from rapt._arrays.kind import Kind, no_memory, wrong_device
from rapt._errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError

_EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
_EXPORTER = _EXCHANGE_API if _native.is_exchange_api(_EXCHANGE_API) else torch.to_dlpack


def _check_plain(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        is_rocm = tensor.is_cuda and torch.version.hip is not None
        raise wrong_device(name, f"{tensor.device} (ROCm)" if is_rocm else tensor.device)
    if tensor.layout is not torch.strided or tensor.is_nested:
        form = "nested" if tensor.is_nested else tensor.layout
        raise ArgumentTypeError(f"{name} is a {form} tensor; expected a dense one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(
            f"{name} is a {type(tensor).__name__}, whose memory need not hold its values; "
            "expected a plain tensor"
        )
    if tensor.is_neg():
        raise ArgumentError(
            f"{name} is lazily negated, so its memory has the wrong sign; "
            f"expected a plain tensor, such as {name}.resolve_neg()"
        )


def _check_untracked(name: str, tensor: torch.Tensor) -> None:
    is_dual = forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
    if is_dual or (tensor.requires_grad and torch.is_grad_enabled()):
        raise UnsupportedError(
            f"{name} requires a gradient, but Rapt has no backward pass; "
            "expected a detached tensor, or a call under torch.no_grad()"
        )
    if torch._C._is_tracing():
        raise UnsupportedError(f"{name} is being traced by torch.jit, which cannot record Rapt")


class TorchKind(Kind):
    description = "a PyTorch tensor"

    def view(self, name: str, array: torch.Tensor) -> _native.Array:
        _check_plain(name, array)
        _check_untracked(name, array)
        try:
            storage_bytes = array.untyped_storage().nbytes()
            return _native.from_tensor(
                name, array, _EXPORTER, storage_bytes, array.storage_offset()
            )
        except Error:
            raise
        except (BufferError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise ArgumentError(
                f"{name} cannot lend its memory ({reason}); expected a plain tensor with storage"
            ) from error

    def writable_view(self, name: str, array: torch.Tensor) -> _native.Array:
        return self.view(name, array)

    def allocate(
        self, like: torch.Tensor, shape: tuple[int, ...], dtype: str
    ) -> tuple[torch.Tensor, _native.Array]:
        try:
            tensor = like.new_empty(shape, dtype=getattr(torch, dtype))
        except (MemoryError, RuntimeError) as error:
            raise no_memory(shape, dtype) from error
        # A dispatch mode may have answered with a tensor that has no memory.
        return tensor, self.view("out", tensor)

    def mark_written(self, array: torch.Tensor) -> None:
        # Autograd then notices if a backward pass needs the values that were there.
        torch.autograd.graph.increment_version(array)


TORCH = TorchKind()
