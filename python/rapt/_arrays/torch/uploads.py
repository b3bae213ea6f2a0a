"""Copies tensors to a GPU without waiting for it, in ways that a CUDA graph can hold.

A copy from pageable memory may wait for the stream, so each goes through a pinned staging tensor. A
graph's replays would read that tensor after it was freed. So a call that is being captured takes
the copy that an earlier call made, which is never freed, since nothing tells when the graph is.
"""

import weakref
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from rapt._arrays.torch import internals
from rapt._errors import UnsupportedError

# Together these hold what is remembered to 16 MiB. Lists are far smaller.
_REMEMBERED_COPIES = 256
_REMEMBERED_BYTES = 1 << 16

# A larger copy waits. PyTorch keeps what it has pinned, and each queued call would add more.
_STAGED_BYTES = 1 << 26


@dataclass(frozen=True)
class _KeptCopy:
    tensor: torch.Tensor
    arrival: Any  # An event on the stream that made the copy.
    streams: set[int]  # Those that are known to come after it.


_recent: OrderedDict[Hashable, torch.Tensor] = OrderedDict()
_kept: weakref.WeakKeyDictionary[object, dict[Hashable, _KeptCopy]] = weakref.WeakKeyDictionary()
_captured: dict[int, torch.Tensor] = {}


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


def _not_capturable(name: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is on the host, from where a CUDA graph cannot copy it; expected {remedy}"
    )


def _for_graph(name: str, copy: torch.Tensor | None, remedy: str) -> torch.Tensor:
    if copy is None:
        raise _not_capturable(name, remedy)
    return _captured.setdefault(id(copy), copy)


def _staged_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """PyTorch's allocator of pinned memory reuses a block only once the copies from it have run.

    A tensor that is already pinned is staged too, since its owner may change it before then.
    """
    if tensor.nbytes > _STAGED_BYTES:
        return tensor.to(device)
    staging = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return staging.to(device, non_blocking=True)


def send(name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A differentiable copy on the current stream, which no CUDA graph can hold."""
    if internals.is_intercepted():
        # The compiler cannot allocate pinned memory in a graph. A clone is pageable, so the driver
        # has read it by the time that the owner of a pinned tensor can change that.
        return tensor.clone().to(device, non_blocking=True)
    if _is_capturing(device):
        raise _not_capturable(name, f"a tensor on {device}")
    return _staged_copy(tensor, device)


def fresh_copy(name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of a constant, for one call on the current stream."""
    key = None
    if tensor.nbytes <= _REMEMBERED_BYTES:
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor)
        key = device, tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()
    if _is_capturing(device):
        remedy = f"a tensor on {device}"
        if key is not None:
            remedy += ", or a call with the same values just before the capture"
        return _for_graph(name, _recent.get(key), remedy)
    copy = _staged_copy(tensor, device)
    if key is not None:
        _recent.pop(key, None)
        _recent[key] = copy
        if len(_recent) > _REMEMBERED_COPIES:
            _recent.popitem(last=False)
    return copy


def kept_copy(data: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The copy of a block mask's bytes, ready for the current stream. It lasts as they do."""
    copies = _kept.setdefault(data.untyped_storage(), {})
    # Saved-tensor hooks may bring one mask after another in the same buffer.
    key = device, data.storage_offset(), data.numel(), internals.changes_to(data)
    copy = copies.get(key)
    if _is_capturing(device):
        remedy = f"mask.to('{device}'), or a call with this mask, before the capture"
        return _for_graph("mask", None if copy is None else copy.tensor, remedy)
    stream = internals.current_stream(device.index)
    if copy is None:
        tensor = _staged_copy(data, device)
        arrival = torch.cuda.current_stream(device).record_event()
        copy = copies[key] = _KeptCopy(tensor, arrival, {stream})
    elif stream not in copy.streams:
        other = torch.cuda.current_stream(device)
        other.wait_event(copy.arrival)
        copy.tensor.record_stream(other)
        copy.streams.add(stream)
    return copy.tensor
