"""Tensors of (batch, head, token, channel) whose memory has room for more tokens after each head.

A tensor's strides and storage say how much room it has, so there is no record to keep in step with
the code that slices, replaces or copies a cache's tensors. The room is written only while no other
tensor shares the storage, so what a caller or autograd holds never changes.
"""

import contextlib

import torch

from rapt._arrays.torch import internals

# Each move leaves room for a quarter as many tokens again, so a token is moved 4 times on average.
_TOKENS_FOR_EACH_SPARE = 4
_LEAST_SPARE = 16


def appended(held: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """`torch.cat([held, new], -2)`, which copies `held` only if it must."""
    if _are_plain(held, new) and held.dtype is new.dtype and held.device == new.device:
        (batch, heads, tokens, channels), shape = held.shape, new.shape
        if shape == (batch, heads, shape[2], channels):  # A copy would broadcast any other.
            whole = _grown(held, shape[2])
            start = whole.storage_offset() + tokens * channels
            whole.data.as_strided_(shape, whole.stride(), start).copy_(new)
            return whole
    return torch.cat([held, new], -2)


def extended(held: torch.Tensor, count: int) -> torch.Tensor:
    """`held`, and then `count` tokens for the caller to write."""
    if _are_plain(held):
        return _grown(held, count)
    batch, heads, _, channels = held.shape
    return torch.cat([held, held.new_empty((batch, heads, count, channels))], -2)


def started(new: torch.Tensor) -> torch.Tensor:
    """A copy of a layer's first tokens."""
    return _moved(new) if _are_plain(new) else new.clone(memory_format=torch.contiguous_format)


def trimmed(view: torch.Tensor) -> torch.Tensor:
    """Some tokens of a tensor, made to own their memory, and at most about twice what they need."""
    if not _are_plain(view):
        return view
    batch, heads, tokens, channels = view.shape
    most_bytes = 2 * (tokens + _LEAST_SPARE) * batch * heads * channels * view.itemsize
    if view.untyped_storage().nbytes() > most_bytes:
        with contextlib.suppress(RuntimeError):  # With no memory for a copy, the view still serves.
            return _moved(view)
    return view.data


def with_room(held: torch.Tensor) -> torch.Tensor:
    """A view to read, in which the room counts as tokens."""
    if not _are_plain(held):
        return held
    batch, heads, tokens, channels = held.shape
    return held.as_strided((batch, heads, tokens + _room_of(held), channels), held.stride())


def _are_plain(*tensors: torch.Tensor) -> bool:
    """Whether their memory may be used unknown to autograd, compilers and subclasses."""
    for tensor in tensors:
        if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.ndim != 4:
            return False
    return not internals.is_intercepted()


def _room_of(held: torch.Tensor) -> int:
    batch, heads, tokens, channels = held.shape
    strides = held.stride()
    head = strides[1]
    if strides != (heads * head, head, channels, 1) or not channels:
        return 0
    if held.untyped_storage().nbytes() != batch * strides[0] * held.itemsize:
        return 0
    return max((head - int(held.storage_offset())) // channels - tokens, 0)


def _grown(held: torch.Tensor, count: int) -> torch.Tensor:
    is_writable = held.is_inference() == torch.is_inference_mode_enabled()
    # Unlike a view, `data` keeps no base alive, which would count as another owner. It comes before
    # the count, so that two threads that append to one tensor cannot both take its room.
    whole = held.data
    if not (is_writable and _room_of(held) >= count and internals.owners_of(held) == 2):
        return _moved(held, count)
    batch, heads, tokens, channels = held.shape
    return whole.as_strided_((batch, heads, tokens + count, channels), held.stride())


def _moved(held: torch.Tensor, count: int = 0) -> torch.Tensor:
    """`held` in new memory, and then `count` tokens that are not yet written."""
    batch, heads, tokens, channels = held.shape
    total = tokens + count
    spare = total // _TOKENS_FOR_EACH_SPARE + _LEAST_SPARE
    memory = held.new_empty((batch, heads, total + spare, channels))
    memory[:, :, :tokens] = held
    memory[:, :, total:].zero_()  # A pickle holds the whole storage, so it must hold nothing stale.
    return memory[:, :, :total].data
