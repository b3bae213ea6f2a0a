"""A block mask's bytes as a tensor.

None is made in inference mode: the mask may serve training later, and autograd must then save it.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import dlpack

from rapt import _native
from rapt._arrays.torch import internals, uploads
from rapt._errors import ArgumentError, UnsupportedError, wrong_type
from rapt._trace import Traced
from rapt.masks import _pytrees as pytrees

_registered: dict[type, object] = {}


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
        raise wrong_type("device", device, "a torch.device, or its name")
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


class _Unknown:
    """Stands for the sizes and the function of a mask that is only bytes to a graph."""

    def __init__(self, text: str | None = None) -> None:
        self.text = text

    def refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "a BlockMask that is an input of an exported program is combined, called or asked for "
            "its sizes; expected it to be passed as mask=, and the rest to be done beforehand"
        )

    __call__ = __getitem__ = refuse
    tables = property(refuse)


def _take_apart(mask: Any) -> tuple[pytrees.Tensors, pytrees.Layout]:
    if mask._bytes is None:
        tables = {f"table_{n}": table for n, table in enumerate(mask._function.tables)}
        return tables, (mask._function.text, mask._sizes)
    mask._hold_as_tensor()
    if pytrees.is_real(mask._bytes) and not torch.compiler.is_dynamo_compiling():
        internals.mark_dynamic(mask._bytes)  # Each export takes the mark off.
    if internals.EXPORTS_FROM_LEAVES:
        return {"_bytes": mask._bytes}, ()
    # The graph may then have kept the example's function and sizes, so others must be refused.
    return {"_bytes": mask._bytes}, (mask._function.text, mask._sizes)


def register(kind: type, from_bytes: Callable[[bytes], Any]) -> None:
    """Makes `kind`, which is BlockMask, known to torch.load and torch.export."""
    # PyTorch refuses a second registration, so only the thread whose token is stored goes on.
    if _registered.setdefault(kind, token := object()) is not token:
        return

    def put_together(tensors: pytrees.Tensors, layout: pytrees.Layout) -> Any:
        if "_bytes" not in tensors:
            return kind(_sizes=layout[1], _function=Traced(layout[0], tuple(tensors.values())))
        data = tensors["_bytes"]
        if pytrees.is_real(data) and not internals.is_intercepted():
            return from_bytes(data.cpu().numpy().tobytes())
        text, sizes = layout or (None, _Unknown())
        return kind(_sizes=sizes, _function=_Unknown(text), _bytes=data)

    # Unpickling a mask checks its bytes and runs nothing from them, so torch.load may do it.
    torch.serialization.add_safe_globals([kind])
    pytrees.register(kind, _take_apart, put_together)
