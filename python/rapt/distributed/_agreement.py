"""Makes all the ranks go on together, or all raise the same error.

A rank that raised alone would leave the others waiting for its messages.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from rapt import _errors
from rapt.distributed._group import CommunicationError, Group

# Every agreement begins with a message of one size, so ranks in different calls still meet.
_NUMBERS = 4
# Of a larger array, an even sample is compared.
_MOST_COMPARED = 1 << 22
_SHARED = "_raised_on_every_rank"


@dataclass
class Terms:
    """What a rank tells the others."""

    alike: dict[str, str]  # What must be the same on all, in the words that an error would use.
    own: tuple[int, ...] = ()
    everyones: list[list[int]] = field(default_factory=list)  # Each rank's `own`, once agreed.


def _digest(data: Any) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


def summary(array: torch.Tensor) -> str:
    """Words that differ if an array's type, shape or values do."""
    kind = f"{array.dtype} {tuple(array.shape)}"
    if array.numel() <= 8:
        return f"{kind} {array.tolist()}"
    sample = array.detach()
    while sample.numel() > _MOST_COMPARED:
        longest = max(range(sample.ndim), key=sample.size)
        sample = sample[(*[slice(None)] * longest, slice(None, None, 2))]
    flat = torch.empty(sample.numel(), dtype=sample.dtype, device="cpu")
    flat.view(sample.shape).copy_(sample)
    return f"{kind} with checksum {_digest(flat.view(torch.uint8).numpy()) & 0xFFFFFFFFFFFF:012x}"


@contextlib.contextmanager
def agreement(group: Group, step: str) -> Iterator[Terms]:
    """The body fills in the terms, and must not talk to the group itself."""
    terms, error = Terms({"the call": step}), None
    try:
        yield terms
    except Exception as caught:
        error = caught
    stated = {"alike": terms.alike} if error is None else {"error": _words_of(error)}
    statement = json.dumps(stated).encode()
    header = [_digest(statement), len(statement), *terms.own, *[0] * (_NUMBERS - len(terms.own))]
    gathered = group.all_gather(torch.tensor(header, device=group.message_device))
    digests, sizes, *_ = zip(*(headers := torch.stack(gathered).tolist()), strict=True)
    if len(set(digests)) > 1:
        raise _shared(_common_error(_exchange(group, statement, max(sizes)))) from error
    if error is not None:
        raise _shared(error)
    terms.everyones = [numbers[2 : 2 + len(terms.own)] for numbers in headers]


def _shared(error: Exception) -> Exception:
    setattr(error, _SHARED, True)
    return error


def is_shared(error: Exception) -> bool:
    """Whether the other ranks have an error already, so that none of them waits to hear of it."""
    return isinstance(error, CommunicationError) or hasattr(error, _SHARED)


def _words_of(error: Exception) -> tuple[str, str]:
    """The name of the nearest of Rapt's own types, and the message."""
    for kind in type(error).__mro__:
        if vars(_errors).get(kind.__name__) is kind:
            return kind.__name__, str(error)
    return "Error", f"{type(error).__name__}: {error}"


def _exchange(group: Group, statement: bytes, size: int) -> list[Any]:
    own = torch.tensor(list(statement.ljust(size)), dtype=torch.uint8, device=group.message_device)
    return [json.loads(bytes(each.tolist())) for each in group.all_gather(own)]


def _common_error(statements: list[Any]) -> Exception:
    for rank, statement in enumerate(statements):
        if "error" in statement:
            kind, message = statement["error"]
            error: Exception = vars(_errors)[kind](f"on rank {rank}, {message}")
            return error
    first, *others = (statement["alike"] for statement in statements)
    rank, name, theirs = next(
        (rank, name, other.get(name, "absent"))
        for rank, other in enumerate(others, 1)
        for name in first | other
        if first.get(name) != other.get(name)
    )
    return _errors.ArgumentError(
        f"{name} is {first.get(name, 'absent')} on rank 0, but {theirs} on rank {rank}; "
        "expected the same on every rank"
    )
