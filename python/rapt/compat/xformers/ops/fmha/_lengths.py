"""Where the sequences of a block-diagonal bias lie, on the host and in tensors.

Attention reads only the tensors, so a program may change them between the replays of a CUDA graph.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from rapt import _scalars
from rapt._arrays.torch import uploads
from rapt._errors import ArgumentError

Device = torch.device | str | None

Info = TypeVar("Info", bound="_SeqLenInfo")


def moved(tensor: Tensor, device: Device) -> Tensor:
    """No device means xFormers' default, which is the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if tensor.is_cpu and device.type == "cuda":
        return uploads.send("attn_bias", tensor, device)
    return tensor.to(device)


def _tensor(numbers: Sequence[int], device: Device) -> Tensor:
    return moved(torch.tensor(numbers, dtype=torch.int32, device="cpu"), device)


def _counts(name: str, numbers: Iterable[int]) -> list[int]:
    return [_scalars.at_least(0, name, number) for number in numbers]


def _fields(starts: list[int], lengths: list[int], device: Device) -> tuple[Tensor, int, int, Any]:
    """Those that every kind of info begins with."""
    return _tensor(starts, device), max(lengths or [0]), min(lengths or [0]), starts


@dataclass(eq=False)
class _SeqLenInfo:
    """Sequences that lie end to end."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device = None) -> "_SeqLenInfo":
        lengths, starts = _counts("a sequence's length", seqlens), [0]
        for length in lengths:
            starts.append(starts[-1] + length)
        return _SeqLenInfo(*_fields(starts, lengths, device))

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        self._become(_SeqLenInfo.from_seqlens(seqlens, device=self.seqstart.device))

    def _become(self, other: Any) -> None:
        """Takes the other's numbers, and keeps its own tensors."""
        if len(other.seqstart_py) != len(self.seqstart_py):
            raise ArgumentError(
                f"seqlens has {len(other.seqstart_py) - 1} lengths; "
                f"expected {len(self.seqstart_py) - 1}, as before"
            )
        for name, value in vars(other).items():
            if isinstance(value, Tensor):
                getattr(self, name).copy_(value)
            else:
                setattr(self, name, value)

    def to(self: Info, device: Device) -> Info:
        return replace(self, seqstart=moved(self.seqstart, device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return zip(self.seqstart_py[:-1], self.seqstart_py[1:], strict=True)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cuts (1, tokens, ...) into batches of so many sequences, by default one each."""
        starts = self.seqstart_py
        if x.shape[:2] != (1, starts[-1]):
            raise ArgumentError(f"x has shape {tuple(x.shape)}; expected (1, {starts[-1]}, ...)")
        sizes = [1] * (len(starts) - 1) if batch_sizes is None else batch_sizes
        tokens, first = [], 0
        for size in sizes:
            tokens.append(starts[first + size] - starts[first])
            first += size
        return [
            part.reshape(size, part.shape[1] // max(size, 1), *x.shape[2:])
            for size, part in zip(sizes, x.split_with_sizes(tokens, 1), strict=True)
        ]


@dataclass(eq=False)
class _SpacedSeqInfo(_SeqLenInfo):
    """Sequences that need not reach the next one's start."""

    seqlen: Tensor
    seqlen_py: list[int]

    def to(self: Any, device: Device) -> Any:
        return replace(
            self, seqstart=moved(self.seqstart, device), seqlen=moved(self.seqlen, device)
        )

    def intervals(self) -> Iterator[tuple[int, int]]:
        pairs = zip(self.seqstart_py[:-1], self.seqlen_py, strict=True)
        return ((start, start + length) for start, length in pairs)


@dataclass(eq=False)
class _PaddedSeqLenInfo(_SpacedSeqInfo):
    """Each sequence has `padding` slots, and uses the first of them."""

    padding: int

    @classmethod
    def from_seqlens_padded(
        cls, seqlens: Iterable[int], padding: int, *, device: Device = None
    ) -> "_PaddedSeqLenInfo":
        lengths, padding = _counts("kv_seqlen", seqlens), _scalars.at_least(0, "padding", padding)
        if max(lengths or [0]) > padding:
            raise ArgumentError(
                f"kv_seqlen holds {max(lengths)}; expected at most the padding, {padding}"
            )
        starts = [n * padding for n in range(len(lengths) + 1)]
        return cls(*_fields(starts, lengths, device), _tensor(lengths, device), lengths, padding)

    def from_seqlens_padded_inplace(self, seqlens: Iterable[int]) -> None:
        self._become(self.from_seqlens_padded(seqlens, self.padding, device=self.seqlen.device))


@dataclass(eq=False)
class _GappySeqInfo(_SpacedSeqInfo):
    """Sequences that start anywhere, and may overlap. The last start is the number of keys.

    Over pages, each start counts from its sequence's own first slot, and `seqlen` holds the ends.
    """

    @classmethod
    def from_seqlens_gappy(
        cls, seqstarts: Iterable[int], seqlens: Iterable[int], paged: bool, *, device: Device
    ) -> "_GappySeqInfo":
        starts, lengths = _counts("kv_seqstarts", seqstarts), _counts("kv_seqlen", seqlens)
        expected = len(lengths) if paged else len(lengths) + 1
        if len(starts) != expected:
            raise ArgumentError(f"kv_seqstarts has {len(starts)} entries; expected {expected}")
        ends = [
            start + length for start, length in zip(starts[: len(lengths)], lengths, strict=True)
        ]
        starts, seqlen = ([*starts, -1], ends) if paged else (starts, lengths)
        return cls(*_fields(starts, lengths, device), _tensor(seqlen, device), seqlen)
