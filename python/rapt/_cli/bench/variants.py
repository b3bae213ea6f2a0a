"""The mask and score functions that are timed, each written once for every library."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from rapt._cli.bench.dtypes import Array

Function = Callable[..., Any]

WINDOW = 256  # The keys that a query sees before its own.
DOCUMENTS = 8
SOFTCAP = 30.0


class Dialect(NamedTuple):
    """How a library's functions capture an array, and where they find `tanh` and the like."""

    table: Callable[[Array], Any]
    math: ModuleType


# Functions that NumPy itself runs, on whole arrays of indices.
PLAIN_NUMPY = Dialect(np.asarray, np)


class Functions(NamedTuple):
    mask: Function
    score: Function | None = None


def is_causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return i >= j


def _causal(dialect: Dialect, heads: int, length: int) -> Functions:
    return Functions(is_causal)


def _window(dialect: Dialect, heads: int, length: int) -> Functions:
    return Functions(lambda b, h, i, j: (i >= j) & (i - j <= WINDOW))


def _documents(dialect: Dialect, heads: int, length: int) -> Functions:
    document = dialect.table((np.arange(length) * DOCUMENTS // length).astype(np.int32))
    return Functions(lambda b, h, i, j: (i >= j) & (document[i] == document[j]))


def _alibi(dialect: Dialect, heads: int, length: int) -> Functions:
    slopes = dialect.table(np.exp2(-8 * np.arange(1, heads + 1) / heads).astype(np.float32))
    return Functions(is_causal, lambda score, b, h, i, j: score + slopes[h] * (j - i))


def _softcap(dialect: Dialect, heads: int, length: int) -> Functions:
    tanh = dialect.math.tanh
    return Functions(is_causal, lambda score, b, h, i, j: SOFTCAP * tanh(score / SOFTCAP))


# No mask among them uses b or h.
VARIANTS: dict[str, Callable[[Dialect, int, int], Functions]] = {
    "causal": _causal,
    "window": _window,
    "documents": _documents,
    "alibi": _alibi,
    "softcap": _softcap,
}
