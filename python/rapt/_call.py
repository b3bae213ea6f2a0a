"""One call's arguments, in the form that every route to C++ shares."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from rapt import _functions, _native, _scalars
from rapt._arrays import Mover, Viewer, from_list, is_array, is_on_gpu, mover_to
from rapt._errors import ArgumentError

_ARRAYS = ("q", "k", "v")
_OPTIONAL_ARRAYS = ("q_start", "key_mask", "mask", "alibi", "sinks", "seed")
_ARRAY_LISTS = ("offsets", "bias", "mask_tables", "score_tables")
_READERS = {"mask_tables": "mask", "score_tables": "score_mod"}


@dataclass(slots=True)
class Call:
    """Made from what the caller passed, and then normalised.

    torch.compile traces all of this but `complete` and `native_options`, so it keeps to plain
    Python.

    The fields begin with the parameters of `attention`, in their order. It passes them by
    position, as that many keywords would add a microsecond to each call.
    """

    q: Any
    k: Any
    v: Any
    layout: str = "bshd"
    causal: bool = False
    window: Any = None
    q_start: Any = None
    key_mask: Any = None
    mask: Any = None
    bias: Any = None
    scale: float | None = None
    softcap: float | None = None
    alibi: Any = None
    sinks: Any = None
    score_mod: Any = None
    dropout: float = 0.0
    seed: Any = None
    backend: str | None = None
    offsets: Sequence[Any] = ()  # Of the queries and of the keys, if they are packed.
    # What a callable `mask` and `score_mod` become: see `_functions`.
    mask_is_blocks: bool = False
    mask_text: str | None = None
    mask_sizes: Sequence[int] | None = None
    mask_tables: Sequence[Any] = ()
    score_text: str | None = None
    score_tables: Sequence[Any] = ()

    def normalise(self) -> None:
        """From here on scalars are plain, lists of numbers are arrays, and bias is a sequence."""
        _scalars.layout("layout", self.layout)
        if self.causal is not False:
            self.causal = _scalars.flag("causal", self.causal)
        if self.offsets:
            self.offsets = [from_list(name, value, int) for name, value in self.named("offsets")]
        if self.window is not None:
            self.window = _scalars.sides("window", self.window)
        if self.q_start is not None:
            start = from_list("q_start", self.q_start, int)
            self.q_start = start if is_array(start) else _scalars.integer("q_start", start)
        if self.bias is None:
            self.bias = ()
        else:
            self.bias = tuple(self.bias) if isinstance(self.bias, (list, tuple)) else (self.bias,)
        if self.scale is not None:
            self.scale = _scalars.real("scale", self.scale)
        if self.softcap is not None:
            self.softcap = _scalars.real("softcap", self.softcap)
        if self.alibi is not None:
            self.alibi = from_list("alibi", self.alibi, float)
        if self.sinks is not None:
            self.sinks = from_list("sinks", self.sinks, float)
        if self.backend is not None:
            self.backend = _scalars.backend_name("backend", self.backend)
        if type(self.dropout) is not float:
            self.dropout = _scalars.real("dropout", self.dropout)
        if not 0.0 <= self.dropout <= 1.0:
            raise ArgumentError(f"dropout is {self.dropout}; expected a probability from 0 to 1")
        if self.seed is not None and not (is_on_gpu(self.seed) and is_on_gpu(self.q)):
            self.seed = _scalars.seed("seed", self.seed)
        if self.score_mod is not None:
            _functions.normalise_score(self)
        if self.mask is not None and (callable(self.mask) or not is_array(self.mask)):
            _functions.normalise_mask(self)

    def needs_seed(self) -> bool:
        return self.dropout > 0.0 and self.seed is None

    def complete(self) -> None:
        """Draws a seed if one is needed, and brings the arrays to q's GPU, if it lies on one.

        A call on tensors does both in PyTorch's way, with `rapt._arrays.torch.inputs.complete`.
        """
        if self.needs_seed():
            self.seed = int.from_bytes(os.urandom(8), "little", signed=True)
        if type(self.q) is not np.ndarray and is_on_gpu(self.q):
            self.move_arrays(mover_to(self.q))

    def needs_gradient(self) -> bool:
        # Spelled out, since a loop over all would add a twentieth to the time of a small call.
        if (
            getattr(self.q, "requires_grad", False)
            or getattr(self.k, "requires_grad", False)
            or getattr(self.v, "requires_grad", False)
        ):
            return True
        if self.alibi is None and self.sinks is None and not self.bias and not self.score_tables:
            return False
        others = (self.alibi, self.sinks, *self.bias, *self.score_tables)
        return any(getattr(array, "requires_grad", False) for array in others)

    def named(self, field: str) -> list[tuple[str, Any]]:
        """The arrays of a field that holds several, under the names that errors give them."""
        arrays = getattr(self, field)
        if field in _READERS:
            return [(f"table {n} of {_READERS[field]}", array) for n, array in enumerate(arrays)]
        if len(arrays) == 1:
            return [(field, arrays[0])]
        if field == "offsets" and arrays:
            return [("cu_seqlens_q", arrays[0]), ("cu_seqlens_k", arrays[1])]
        return [(f"{field}[{index}]", array) for index, array in enumerate(arrays)]

    def arrays(self) -> dict[str, Any]:
        """Every array by name. q_start and seed are among them, even as integers."""
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        for name in _OPTIONAL_ARRAYS:
            if getattr(self, name) is not None:
                arrays[name] = getattr(self, name)
        for field in _ARRAY_LISTS:
            if getattr(self, field):
                arrays.update(self.named(field))
        return arrays

    def with_arrays(self, arrays: dict[str, Any]) -> Call:
        """A copy that holds other values for all that `arrays()` names."""
        values = {name: arrays.get(name, getattr(self, name)) for name in _FIELDS}
        for field in _ARRAY_LISTS:
            if getattr(self, field):
                values[field] = [arrays[name] for name, _ in self.named(field)]
        return Call(**values)

    def move_arrays(self, move: Mover) -> None:
        """For a call on a GPU. A block mask's bytes stay, since the host reads them too."""
        for name in _OPTIONAL_ARRAYS:
            if is_array(getattr(self, name)) and not (name == "mask" and self.mask_is_blocks):
                setattr(self, name, move(name, getattr(self, name), False))
        for field in _ARRAY_LISTS:
            if getattr(self, field):
                is_table = field in _READERS
                setattr(self, field, [move(name, x, is_table) for name, x in self.named(field)])

    def without_mask(self) -> Call:
        return replace(self, mask=None, mask_is_blocks=False, mask_text=None, mask_tables=())

    def native_options(self, view: Viewer) -> _native.Options:
        options = _native.Options(self.layout == "bhsd", self.causal)
        if self.offsets:
            options.set_offsets(*(view(name, array) for name, array in self.named("offsets")))
        if self.window is not None:
            options.set_window(self.window)
        if self.q_start is not None:
            if isinstance(self.q_start, int):
                options.set_q_start(self.q_start)
            else:
                options.set_q_starts(view("q_start", self.q_start))
        if self.key_mask is not None:
            options.set_key_mask(view("key_mask", self.key_mask))
        if self.mask_is_blocks or self.mask_text is not None:
            _functions.set_mask(options, self, view)
        elif self.mask is not None:
            options.set_mask(view("mask", self.mask))
        if self.bias:
            for name, bias in self.named("bias"):
                options.add_bias(view(name, bias))
        if self.scale is not None:
            options.set_scale(self.scale)
        if self.softcap is not None:
            options.set_softcap(self.softcap)
        if self.alibi is not None:
            options.set_alibi(view("alibi", self.alibi))
        if self.sinks is not None:
            options.set_sinks(view("sinks", self.sinks))
        if self.score_text is not None:
            tables = [view(name, table) for name, table in self.named("score_tables")]
            options.set_score_function(_native.Function(self.score_text, tables))
        if self.dropout > 0.0:
            if is_on_gpu(self.seed):
                options.set_unread_dropout(self.dropout, view("seed", self.seed))
            else:
                # A call that is only explained or checked draws no seed.
                options.set_dropout(self.dropout, 0 if self.seed is None else int(self.seed))
        return options


_FIELDS = tuple(field.name for field in fields(Call))
