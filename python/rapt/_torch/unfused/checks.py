"""Has C++ check a call, through a twin of it on the host.

The twin has copies of the indices and scales. Each other array is zeros that take no memory.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rapt import _native
from rapt._arrays.torch import internals
from rapt._arrays.torch.kind import check_dense
from rapt._calls import Call, Operation
from rapt._calls.functions import without_mask
from rapt._calls.parameters import OF_ONE_KIND, map_arrays, name_of
from rapt._errors import ArgumentError, BackendError
from rapt._torch import UNFUSED, passes

# The arrays whose values C++ checks, or by which the host cuts a call into chunks.
_READ = frozenset((
    "_offsets", "cu_seqlens_q", "kv_lengths", "page_table", "slots", "q_start", "rows", "heads",
    "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table", "_seed_array",
    "_scale_array", "_mask_tables", "_mask_bytes",
))  # fmt: skip


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    shape = [internals.hint_of(size) for size in tensor.shape]
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(shape)


def _room(tensor: torch.Tensor) -> torch.Tensor:
    """C++ demands memory for all that a call may write. The system provides none until then."""
    if tensor.numel() == 0 or 0 in tensor.stride():
        return _zeros(tensor)
    memory = np.zeros(math.prod(tensor.shape) * tensor.itemsize, np.uint8)
    return torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape)


def on_host(operation: Operation, call: Call) -> Call:
    device = operation.first_of(call).device

    def twin(key: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
        check_dense(name, tensor)
        if tensor.device != device and (key in OF_ONE_KIND or not tensor.is_cpu):
            raise misplaced(name, tensor)
        if key in operation.writes or operation.writes_scales(key, tensor):
            if tensor.device != device:
                raise misplaced(name, tensor)
            return _room(tensor)
        is_scale = key in ("k_scale", "v_scale") and tensor.ndim < 3
        is_read = key in _READ or is_scale or (key == "key_mask" and tensor.dtype != torch.bool)
        return tensor.detach().cpu() if is_read else _zeros(tensor)

    def misplaced(name: str, tensor: torch.Tensor) -> ArgumentError:
        first = name_of(call, operation.inputs[0])
        return ArgumentError(
            f"{name} is on {tensor.device}, but {first} is on {device}; expected one device"
        )

    return map_arrays({key: call[key] for key in call if key != "_saves"}, twin)


@contextlib.contextmanager
def _scope(backend: str) -> Iterator[None]:
    token = _native.scoped_backend.set(backend)
    try:
        yield
    finally:
        _native.scoped_backend.reset(token)


def _check(operation: Operation, host: Call) -> None:
    """C++ turns to the choice of back end, and so refuses this one, once all else has passed."""
    host = {key: value for key, value in host.items() if key != "backend"}
    with _scope(UNFUSED), contextlib.suppress(BackendError):
        operation.run(passes.arguments_of(operation, host))


def checked(operation: Operation, call: Call) -> Call:
    """The twin, once C++ has found no fault in it."""
    host = on_host(operation, call)
    _check(operation, host)
    return host


def raise_fault_of_write(operation: Operation, call: Call) -> None:
    """Has C++ try the tokens themselves, for the words of its error."""
    host = on_host(operation, call) | {key: call[key].cpu() for key in "kv"}
    with _scope("reference"):
        operation.run(passes.arguments_of(operation, host))


def check_example(operation: Operation, call: Call) -> None:
    """Checks the shapes and types of a call that is being exported."""
    kept = without_mask(call) if "_mask_text" in call else call
    plain: dict[str, Any] = internals.tree_map(internals.hint_of, kept)
    with internals.plain_dispatch():
        _check(operation, map_arrays(plain, lambda _key, _name, tensor: _zeros(tensor)))
