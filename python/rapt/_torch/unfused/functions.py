"""Evaluates a mask or score function on tensors that broadcast. src/expr/op.hpp has the rules."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt._trace.evaluate import ARGUMENTS

# PyTorch has the other operations under their own names.
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "equal": torch.eq, "not_equal": torch.ne, "less": torch.lt, "less_equal": torch.le,
    "bit_not": operator.invert, "bit_and": operator.and_, "bit_or": operator.or_,
    "bit_xor": operator.xor, "shift_left": operator.lshift, "shift_right": operator.rshift,
    "negate": torch.neg, "subtract": torch.sub, "multiply": torch.mul, "divide": torch.div,
    "power": torch.pow,
    "chain": lambda a, b: torch.where((a == 0) & ~b.isfinite(), 0, a * b),
}  # fmt: skip
# Their last bit may decide a bucket, so float32's are rounded from float64 where there is that.
_INEXACT = frozenset(("log", "log2", "log1p", "exp", "exp2", "power"))


class Value(NamedTuple):
    tensor: Tensor
    fault: Tensor | None = None  # Where it comes of a read out of range or a division by zero.
    has_score: bool = False
    unrounded: Tensor | None = None  # What a float64 score meets in place of a float32.


def _either(*faults: Tensor | None) -> Tensor | None:
    given = [fault for fault in faults if fault is not None]
    return functools.reduce(operator.or_, given) if given else None


def _chained(function: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
    """A gradient of 0 stays 0, so the NaN of a hidden pair or an untaken branch goes no further."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
        return function(*operands)
    operands = [x.view_as(x) for x in torch.broadcast_tensors(*operands)]  # type: ignore[no-untyped-call]
    result = function(*operands)
    is_idle: list[Tensor] = []

    def note(gradient: Tensor | None) -> None:
        # The first pass decides, since a second derivative's own gradient may be that NaN.
        if gradient is not None and not is_idle:
            is_idle.append(gradient == 0)

    def clear(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not is_idle:
            return None
        return gradient.masked_fill(is_idle[0] & gradient.isnan(), 0)

    if result.requires_grad:
        for tensor, hook in [(result, note), *((x, clear) for x in operands if x.requires_grad)]:
            tensor.register_hook(hook)
    return result


class Function:
    """`widest` is the type that stands for float64."""

    def __init__(self, text: str, device: torch.device, widest: torch.dtype) -> None:
        self.text, self._device, self._widest = text, device, widest

    def __call__(self, tables: Sequence[Tensor], *arguments: Tensor) -> Value:
        """The arguments are ([score,] b, h, p, j)."""
        given = dict(zip(ARGUMENTS[-len(arguments) :], arguments, strict=True))
        is_wide = "score" in given and given["score"].dtype == torch.float64
        values: list[Value] = []
        for line in self.text.split(";"):
            name, *words = line.split()
            if name in given:
                value = Value(given[name], has_score=name == "score")
            elif name in ("bool", "int", "real"):
                value = Value(self._constant(name, words[0]))
            elif name == "read":
                value = _read(tables[int(words[0])], [values[int(n)] for n in words[1:]])
            elif name == "convert":
                value = self._convert(words[0], values[int(words[1])], is_wide)
            else:
                value = self._apply(name, [values[int(n)] for n in words], is_wide)
            values.append(value)
        return values[-1]._replace(tensor=_widened(values[-1])) if is_wide else values[-1]

    def _constant(self, kind: str, word: str) -> Tensor:
        number = (
            struct.unpack(">d", bytes.fromhex(word.zfill(16)))[0] if kind == "real" else int(word)
        )
        dtype = {"bool": torch.bool, "int": torch.int64, "real": self._widest}[kind]
        # Unlike `full`, this rounds a number that is out of the type's range.
        return torch.tensor(number, dtype=dtype, device=self._device)

    def _convert(self, name: str, value: Value, is_wide: bool) -> Value:
        x, dtype = value.tensor, getattr(torch, name)
        if dtype == torch.bool:
            x = x != 0
        elif dtype == torch.float64 or (dtype == torch.float32 and is_wide and value.has_score):
            x = x.to(self._widest)
        elif dtype == torch.float32:
            return value._replace(tensor=x.float(), unrounded=x)
        elif dtype.is_floating_point:
            x = x.to(dtype).float()
        else:
            if x.is_floating_point():
                x = torch.where(x.abs() < 2.0**63, x.long(), -(2**63))
            span, low = 2 ** (8 * dtype.itemsize), torch.iinfo(dtype).min
            x = x.long() if dtype.itemsize == 8 else (x.long() - low) % span + low
        return value._replace(tensor=x, unrounded=None)

    def _apply(self, name: str, operands: list[Value], is_wide: bool) -> Value:
        has_score = any(x.has_score for x in operands)
        xs = [_widened(x) if is_wide and has_score else x.tensor for x in operands]
        faults = [x.fault for x in operands]
        fault, function = _either(*faults), _RENAMED.get(name) or getattr(torch, name)
        if fault is not None and name == "where":
            taken = (c & f for c, f in ((xs[0], faults[1]), (~xs[0], faults[2])) if f is not None)
            fault = _either(faults[0], *taken)
        elif fault is not None and name in ("bit_and", "bit_or") and xs[0].dtype == torch.bool:
            for x, own in zip(xs, faults, strict=True):
                is_open = x if name == "bit_and" else ~x
                fault = fault & (is_open if own is None else is_open | own)
        elif name in ("floor_divide", "remainder") and not xs[1].is_floating_point():
            # A processor traps on a divisor of 0, and on the lowest integer over -1.
            fault, is_negation = _either(fault, xs[1] == 0), xs[1] == -1
            xs = [
                torch.where(is_negation, -xs[0], xs[0]),
                torch.where(is_negation | (xs[1] == 0), 1, xs[1]),
            ]
        if name in _INEXACT and not has_score and xs[0].dtype == torch.float32:
            return Value(_chained(function, [x.to(self._widest) for x in xs]).float(), fault)
        return Value(_chained(function, xs), fault, has_score)


def _widened(value: Value) -> Tensor:
    if value.tensor.dtype != torch.float32:
        return value.tensor
    return (value.tensor if value.unrounded is None else value.unrounded).double()


def _read(table: Tensor, indices: list[Value]) -> Value:
    """Each index is clamped, since one out of range would be an assertion on the device."""
    fault = _either(*(index.fault for index in indices))
    places: list[Any] = []
    for (index, *_), size in zip(indices, table.shape, strict=True):
        fault = _either(fault, (index < -size) | (index >= size))
        places.append(torch.where(index < 0, index + size, index).clamp(0, size - 1))
    if table.numel() == 0:
        entries = table.new_zeros(())
    else:
        # PyTorch would read an index with no axes on the host.
        aligned = torch.broadcast_tensors(*places)  # type: ignore[no-untyped-call]
        entries = table[tuple(place[None] for place in aligned)][0] if places else table
    if not (entries.is_floating_point() or entries.dtype == torch.bool):
        entries = entries.long()
    return Value(entries, fault, any(index.has_score for index in indices))
