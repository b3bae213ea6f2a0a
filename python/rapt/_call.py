"""One call's arguments, in the form that every route to C++ shares."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rapt import _native, _scalars
from rapt._arrays import view
from rapt._errors import ArgumentError, UnsupportedError


def _array(name: str, value: Any, empty_type: type) -> Any:
    """Lets a short array be written as a list."""
    if not isinstance(value, (list, tuple, range)):
        return value
    if any(getattr(item, "requires_grad", False) for item in value):
        raise UnsupportedError(f"{name} is a list of tensors with gradients; expected one tensor")
    try:
        array = np.asarray(value)
    except (OverflowError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not a regular list of numbers: {error}") from None
    is_widened = array.size == 0 or (empty_type is float and array.dtype.kind in "iu")
    return array.astype(empty_type) if is_widened else array


@dataclass(slots=True, kw_only=True)
class Call:
    """Made from what the caller passed. From then on scalars are plain, and lists are arrays."""

    q: Any
    k: Any
    v: Any
    offsets: tuple[Any, Any] | None = None
    layout: str
    causal: bool
    window: Any
    q_start: Any
    key_mask: Any
    mask: Any
    bias: Any
    scale: float | None
    softcap: float | None
    alibi: Any
    sinks: Any
    score_mod: Any
    dropout: float
    seed: int | None
    backend: str | None

    def __post_init__(self) -> None:
        if not isinstance(self.layout, str) or self.layout not in ("bshd", "bhsd"):
            raise ArgumentError(f"layout is {self.layout!r}; expected 'bshd' or 'bhsd'")
        self.causal = _scalars.flag("causal", self.causal)
        if self.offsets is not None:
            queries, keys = self.offsets
            self.offsets = _array("cu_seqlens_q", queries, int), _array("cu_seqlens_k", keys, int)
        if self.window is not None:
            self.window = _scalars.sides("window", self.window)
        if self.q_start is not None:
            start = _array("q_start", self.q_start, int)
            is_array = hasattr(start, "__dlpack__")
            self.q_start = start if is_array else _scalars.integer("q_start", start)
        if self.bias is None:
            self.bias = ()
        else:
            self.bias = tuple(self.bias) if isinstance(self.bias, (list, tuple)) else (self.bias,)
        if self.scale is not None:
            self.scale = _scalars.real("scale", self.scale)
        if self.softcap is not None:
            self.softcap = _scalars.real("softcap", self.softcap)
        if self.alibi is not None:
            self.alibi = _array("alibi", self.alibi, float)
        if self.sinks is not None:
            self.sinks = _array("sinks", self.sinks, float)
        if self.backend is not None:
            self.backend = _scalars.backend_name("backend", self.backend)
        self.dropout = _scalars.real("dropout", self.dropout)
        if self.seed is not None:
            self.seed = _scalars.integer("seed", self.seed)
        self._refuse_unsupported()

    def _refuse_unsupported(self) -> None:
        if not 0 <= self.dropout <= 1:
            raise ArgumentError(f"dropout is {self.dropout}; expected a probability from 0 to 1")
        if self.dropout > 0:
            raise UnsupportedError(f"dropout is {self.dropout}; Rapt supports only 0")
        if self.score_mod is not None:
            raise UnsupportedError("score_mod is not supported; use softcap, alibi or bias")
        if callable(self.mask):
            raise UnsupportedError("mask is a function, which is not supported; pass a bool array")

    def native_options(self) -> _native.Options:
        options = _native.Options(self.layout == "bhsd", self.causal)
        if self.offsets is not None:
            queries, keys = self.offsets
            options.set_offsets(view("cu_seqlens_q", queries), view("cu_seqlens_k", keys))
        if self.window is not None:
            options.set_window(self.window)
        if isinstance(self.q_start, int):
            options.set_q_start(self.q_start)
        elif self.q_start is not None:
            options.set_q_starts(view("q_start", self.q_start))
        if self.key_mask is not None:
            options.set_key_mask(view("key_mask", self.key_mask))
        if self.mask is not None:
            options.set_mask(view("mask", self.mask))
        for index, bias in enumerate(self.bias):
            options.add_bias(view("bias" if len(self.bias) == 1 else f"bias[{index}]", bias))
        if self.scale is not None:
            options.set_scale(self.scale)
        if self.softcap is not None:
            options.set_softcap(self.softcap)
        if self.alibi is not None:
            options.set_alibi(view("alibi", self.alibi))
        if self.sinks is not None:
            options.set_sinks(view("sinks", self.sinks))
        return options
