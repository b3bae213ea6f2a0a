"""einops' `rearrange` for tensors. Programs import it from `bert_padding`; einops may be absent."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rapt._errors import ArgumentError

# The names that make up each axis of one side of a pattern. An axis of size 1 may have none.
_Side = list[list[str]]


def rearrange(tensor: Tensor | Sequence[Tensor], pattern: str, **axes_lengths: int) -> Tensor:
    """Splits, permutes and joins axes as `pattern` says, such as "b s (h d) -> (b s) h d".

    "..." stands for any number of axes, and "1" or "()" for an axis of size 1. `axes_lengths` gives
    all but one of the sizes into which an axis is split. A list of tensors is stacked first.
    """
    if not isinstance(tensor, Tensor):
        tensor = torch.stack(list(tensor))
    try:
        source, target = _parse(pattern, tensor.ndim)
        sizes = _sizes(source, tensor.shape, axes_lengths)
    except ArgumentError as error:
        raise ArgumentError(
            f"pattern {pattern!r} does not fit a tensor of shape {tuple(tensor.shape)}: {error}"
        ) from None
    names = _names(source)
    split = tensor.reshape([sizes[name] for name in names])
    moved = split.permute([names.index(name) for name in _names(target)])
    return moved.reshape([math.prod([sizes[name] for name in axis]) for axis in target])


def _names(side: _Side) -> list[str]:
    return [name for axis in side for name in axis]


def _parse(pattern: str, rank: int) -> tuple[_Side, _Side]:
    if pattern.count("->") != 1:
        raise ArgumentError("expected one '->'")
    left, right = pattern.split("->")
    named_axes = len(_parse_side(left, []))
    unnamed = [f"...{index}" for index in range(rank - named_axes)]
    source, target = _parse_side(left, unnamed), _parse_side(right, unnamed)
    if len(source) != rank:
        raise ArgumentError(f"it describes {len(source)} axes")
    names = _names(source)
    if len(set(names)) != len(names) or sorted(names) != sorted(_names(target)):
        raise ArgumentError("expected each name once on each side")
    return source, target


def _parse_side(text: str, unnamed: list[str]) -> _Side:
    side: _Side = []
    is_grouping = False
    for word in text.replace("(", " ( ").replace(")", " ) ").split():
        if word in ("(", ")"):
            if is_grouping == (word == "("):
                raise ArgumentError("its parentheses are nested or unmatched")
            is_grouping = not is_grouping
            if is_grouping:
                side.append([])
        elif word == "1":
            if not is_grouping:
                side.append([])
        elif word == "..." or word.isidentifier():
            names = unnamed if word == "..." else [word]
            if is_grouping:
                side[-1].extend(names)
            else:
                side.extend([[name] for name in names])
        else:
            raise ArgumentError(f"{word!r} is not the name of an axis")
    if is_grouping:
        raise ArgumentError("a parenthesis is not closed")
    return side


def _sizes(source: _Side, shape: Sequence[int], given: dict[str, int]) -> dict[str, int]:
    for name in given:
        if name not in _names(source):
            raise ArgumentError(f"it has no axis {name}")
    sizes = dict(given)
    for axis, size in zip(source, shape, strict=True):
        unknown = [name for name in axis if name not in given]
        if len(unknown) > 1:
            raise ArgumentError(f"expected the sizes of all but one of {', '.join(unknown)}")
        if unknown:
            known = math.prod([given[name] for name in axis if name in given])
            sizes[unknown[0]] = size // max(known, 1)
        if math.prod([sizes[name] for name in axis]) != size:
            raise ArgumentError(f"an axis of size {size} cannot be read as ({' '.join(axis)})")
    return sizes
