"""Has C++ check a call, through a twin of it on the host.

The twin has copies of the indices and scales. Each other array is zeros that take no memory.
"""

import contextlib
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
_WIDEST = 16  # The bytes of an element, at most.


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    shape = [internals.hint_of(size) for size in tensor.shape]
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(shape)


def _rooms(written: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """C++ demands memory for all that a call may write. The system provides none until then.

    The twins lie as their tensors do, so C++ finds any overlap.
    """
    rooms = {key: _zeros(x) for key, x in written.items() if x.numel() == 0}
    for key, tensor in written.items():
        if key in rooms:
            continue
        memory = tensor.untyped_storage()
        peers = {n: x for n, x in written.items() if x.numel() and x.untyped_storage() is memory}
        starts = {n: int(x.storage_offset()) * x.itemsize for n, x in peers.items()}
        low = min(starts.values()) // _WIDEST * _WIDEST
        high = max(starts[n] + _extent(x) for n, x in peers.items())
        room = torch.from_numpy(np.zeros(-(-(high - low) // _WIDEST) * _WIDEST, np.uint8))
        for n, x in peers.items():
            offset = (starts[n] - low) // x.itemsize
            rooms[n] = room.view(x.dtype).as_strided(x.shape, x.stride(), offset)
    return rooms


def _extent(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def on_host(operation: Operation, call: Call) -> Call:
    device, written = operation.first_of(call).device, {}

    def twin(key: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
        check_dense(name, tensor)
        if tensor.device != device and (key in OF_ONE_KIND or not tensor.is_cpu):
            raise misplaced(name, tensor)
        if key in operation.writes or operation.writes_scales(key, tensor):
            if tensor.device != device:
                raise misplaced(name, tensor)
            written[key] = tensor
            return tensor
        is_scale = key in ("k_scale", "v_scale") and tensor.ndim < 3
        is_read = key in _READ or is_scale or (key == "key_mask" and tensor.dtype != torch.bool)
        return tensor.detach().cpu() if is_read else _zeros(tensor)

    def misplaced(name: str, tensor: torch.Tensor) -> ArgumentError:
        first = name_of(call, operation.inputs[0])
        return ArgumentError(
            f"{name} is on {tensor.device}, but {first} is on {device}; expected one device"
        )

    host = map_arrays({key: call[key] for key in call if key != "_saves"}, twin)
    return host | _rooms(written)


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
