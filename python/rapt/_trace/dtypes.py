"""Element types, by NumPy's names, and PyTorch's rules for mixing them."""

import sys
from typing import Any

import numpy as np

from rapt._trace.refusals import UntraceableError

BOOL, INTEGER, FLOAT = range(3)

HALVES = ("float16", "bfloat16")
_SIGNED = {"int8": 8, "int16": 16, "int32": 32, "int64": 64}
_UNSIGNED = {"uint8": 8, "uint16": 16, "uint32": 32}
_BITS = {"bool": 1, **_SIGNED, **_UNSIGNED, "float16": 16, "bfloat16": 16}
_BITS |= {"float32": 32, "float64": 64}

CATEGORY = {name: FLOAT if "float" in name else INTEGER for name in _BITS} | {"bool": BOOL}
# The type in which an expression computes each of them.
COMPUTED_IN = {name: ("bool", "int64", "float32")[CATEGORY[name]] for name in _BITS}
COMPUTED_IN["float64"] = "float64"

_names: dict[Any, str] = {}


def _promote(a: str, b: str) -> str:
    if a == b or CATEGORY[a] != CATEGORY[b]:
        return max(a, b, key=CATEGORY.__getitem__)
    if a in HALVES and b in HALVES:
        return "float32"
    if (a in _UNSIGNED) != (b in _UNSIGNED):
        return f"int{max(_BITS[name] * (2 if name in _UNSIGNED else 1) for name in (a, b))}"
    return max(a, b, key=_BITS.__getitem__)


PROMOTED = {(a, b): _promote(a, b) for a in _BITS for b in _BITS}


def name_of(dtype: Any) -> str:
    """The name of a type of NumPy's, PyTorch's or Python's."""
    name = _names.get(dtype)
    if name is None:
        is_torch = type(dtype).__module__ == "torch"
        name = str(dtype).removeprefix("torch.") if is_torch else np.dtype(dtype).name
        if name not in CATEGORY:
            raise UntraceableError(
                f"a value has type {name}; expected a bool, a float of 16 to 64 bits, "
                "or an integer other than uint64"
            )
        _names[dtype] = name
    return name


def public(name: str) -> Any:
    """The type as a function sees it: PyTorch's, in a program that uses PyTorch."""
    torch = sys.modules.get("torch")
    return np.dtype(name) if torch is None else getattr(torch, name)


def default_float() -> str:
    torch = sys.modules.get("torch")
    return "float32" if torch is None else name_of(torch.get_default_dtype())


def wrap(number: int, name: str) -> int:
    """What an integer type keeps of a number."""
    span = 1 << _BITS[name]
    lowest = 0 if name in _UNSIGNED else -span // 2
    return (number - lowest) % span + lowest
