"""Documents that are given by their lengths, which may change between uses."""

import sys
from typing import Any

import numpy as np

from rapt._arrays import has_values, host_view, is_intercepted, is_tensor, is_tracer
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt._scalars import is_compiling
from rapt.masks import _arguments, _rules
from rapt.masks._mask import MaskValue


class DocumentsOfLengths(MaskValue):
    """Documents that are laid end to end. Their tokens are numbered afresh at each use."""

    def __init__(self, lengths: Any) -> None:
        self._lengths = _as_array(lengths)
        # A use that cannot read the lengths needs their sum, since that is a size.
        self._total = _total(self._lengths)

    def __call__(self, b: Any, h: Any, p: Any, j: Any) -> Any:
        lengths = self._lengths
        if is_compiling() or (is_tensor(lengths) and not _is_readable(lengths)):
            ids, ends = _numbered_unread(sys.modules["torch"].as_tensor(lengths), self._total)
            return _rules.documents_that_end(ids, ends, p, j)
        return _rules.documents(_numbered(lengths), b, h, p, j)

    def __repr__(self) -> str:
        return f"documents(lengths=<array {tuple(self._lengths.shape)}>)"


def from_sequence(lengths: Any) -> Any:
    """The number of each token's document, for lengths that are a list and no array."""
    counts = _as_array(lengths)
    if not is_tensor(counts):
        return _numbered(counts)
    # In compiled code, a list still gives a shape that does not depend on data.
    return sys.modules["torch"].repeat_interleave(counts.long(), output_size=sum(lengths))


def _as_array(lengths: Any) -> Any:
    return _arguments.array("lengths", lengths, _arguments.INTEGERS, {1: "(documents,)"})


def _is_readable(tensor: Any) -> bool:
    """Whether its values can be read without waiting, and without a graph keeping them."""
    import rapt._arrays.torch.internals as internals

    return bool(tensor.is_cpu) and has_values(tensor) and not internals.is_recording()


def _total(lengths: Any) -> Any:
    if is_tensor(lengths) and (is_intercepted() or not has_values(lengths)):
        return sys.modules["torch"].repeat_interleave(lengths.long()).shape[0]
    return int(_on_host(lengths).sum())


def _on_host(lengths: Any) -> Any:
    """Checked, and as int64. Lengths that lie on a GPU are waited for."""
    if is_tensor(lengths):
        counts = lengths.cpu().long()
    elif is_tracer(lengths):
        raise ArgumentTypeError(
            "lengths is being traced by JAX, but their sum is a size; expected ids in their place"
        )
    else:
        counts = host_view("lengths", lengths).to_numpy().astype(np.int64)
    if (counts < 0).any():
        raise ArgumentError(f"lengths holds {int(counts.min())}; expected 0 or more")
    return counts


def _numbered(lengths: Any) -> Any:
    counts = _on_host(lengths)
    if is_tensor(counts):
        return sys.modules["torch"].repeat_interleave(counts)
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def _numbered_unread(lengths: Any, total: int) -> tuple[Any, Any]:
    """The number of each of `total` tokens' documents, and where each document ends.

    A token past the last end gets a number that is out of range. So do all, if a length is below 0.
    """
    torch = sys.modules["torch"]
    ends = lengths.long().cumsum(0)
    ids = torch.searchsorted(ends, torch.arange(total, device=ends.device), right=True)
    return torch.where((lengths.long() < 0).any(), ends.shape[0], ids), ends
