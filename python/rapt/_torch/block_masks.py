"""A block mask's bytes as a tensor.

None is made in inference mode: the mask may serve training later, and autograd must then save it.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import dlpack

from rapt import _native, _scalars
from rapt._arrays import uploads
from rapt._block_mask import BlockMask
from rapt._errors import ArgumentError
from rapt._torch import internals

# Unpickling one checks its bytes and runs nothing from them, so torch.load may do it.
torch.serialization.add_safe_globals([BlockMask])


def _of_any_size(data: torch.Tensor) -> torch.Tensor:
    """Masks differ in size at other times than lengths do, which would cost one more compile."""
    if not torch.compiler.is_compiling():
        internals.mark_dynamic(data)
    return data


def hold(data: NDArray[np.uint8]) -> torch.Tensor:
    with torch.inference_mode(False):
        return _of_any_size(torch.from_numpy(data))


def table(copy: _native.Array) -> torch.Tensor:
    with torch.inference_mode(False):
        return dlpack.from_dlpack(copy.to_dlpack())


def device_of(device: Any) -> torch.device:
    if not isinstance(device, (str, int, torch.device)):
        raise _scalars.wrong_type("device", device, "a torch.device, or its name")
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ArgumentError(f"device is {device!r}; expected a PyTorch device. {error}") from None


def move(data: Any, device: torch.device, non_blocking: bool) -> torch.Tensor:
    tensor = data if isinstance(data, torch.Tensor) else hold(data)
    if tensor.device == device:
        return tensor
    with torch.inference_mode(False):
        return _of_any_size(tensor.to(device, non_blocking=non_blocking))


def copy_to_gpu(data: torch.Tensor, device: torch.device) -> str:
    """Returns the GPU's whole name. A graph leaves the copy to the first call that needs it."""
    if device.index is None:
        device = torch.empty(0, device=device).device
    if not internals.is_intercepted():
        uploads.kept_copy(data, device)
    return str(device)


def pin(data: NDArray[np.uint8]) -> torch.Tensor:
    with torch.inference_mode(False):
        return _of_any_size(hold(data).pin_memory())
