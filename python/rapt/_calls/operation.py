"""What describes an operation, and what C++ asks of one while it reads a call."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rapt import _native
from rapt._arrays import Kind, check_kind, is_array, is_on_gpu, is_tensor, kind_of, mover_to
from rapt._arrays import torch as tensors
from rapt._calls import functions
from rapt._calls.parameters import (
    OF_ONE_KIND,
    PARAMETERS,
    READ_ON_HOST,
    Call,
    is_table,
    map_arrays,
    name_of,
)
from rapt._errors import ArgumentError, ArgumentTypeError


class Result(NamedTuple):
    shape: tuple[int, ...]
    like: Any  # The array whose type it has.
    is_sum: bool = False  # It then has the type in which that one is summed.


@dataclass(eq=False)
class Operation:
    """Its public signature, its operator in PyTorch, and that one's rules all follow from this."""

    name: str  # Of its operator, under which it also shows in the profiler.
    inputs: tuple[str, ...]  # The first has the library and the device of the results.
    options: tuple[str, ...]
    run: Callable[[_native.Arguments], Any]
    results: Callable[[Call], Sequence[Result]]  # For tensors that hold no values.
    # A deferred derivative is refused only by a backward pass that reaches the result. An
    # operation on a KV cache refuses at once any input that needs one.
    derivative: Literal["given", "deferred", "cache"]
    casts: tuple[str, ...] = ()  # The inputs that follow autocast.
    writes: tuple[str, ...] = ()  # The inputs that it changes.
    returns: str = "Tensor[]"  # The compiler takes no list from an operator that writes.
    finds: tuple[str, ...] = ()  # The options that it changes if they are token scales.
    keys: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        self.keys = frozenset((*self.inputs, *self.options))

    def first_of(self, call: Call) -> Any:
        first = call[self.inputs[0]]
        return first[0] if isinstance(first, list) else first

    def writes_scales(self, key: str, value: Any) -> bool:
        return key in self.finds and is_array(value) and getattr(value, "ndim", 0) == 3

    def normalise(self, call: Call) -> None:
        """Makes scalars plain, lists of numbers arrays, and functions text. None goes."""
        for key, value in list(call.items()):
            if key not in self.keys:
                public = ", ".join(name for name in self.options if not name.startswith("_"))
                raise ArgumentTypeError(
                    f"{key!r} is an unexpected keyword argument; expected any of {public}"
                )
            coerce, _, default = PARAMETERS[key]
            if value is None and default is None and key not in self.inputs:
                del call[key]
            elif key == "score_mod":
                functions.add_score(call, call.pop(key))
            elif key == "mask" and (callable(value) or not is_array(value)):
                functions.add_mask(call, call.pop(key))
            elif key == "seed" and is_on_gpu(value) and is_on_gpu(call["q"]):
                call["_seed_array"] = call.pop(key)
            elif self.writes_scales(key, value):
                # Another library's array might be copied, and the scales written to the copy.
                first = name_of(call, self.inputs[0])
                check_kind(key, value, kind_of(first, self.first_of(call)), first)
            elif coerce is not None:
                call[key] = coerce(key, value)

    def prepare(self, _kind: Kind, first: Any, call: Call) -> None:
        self.normalise(call)
        if needs_seed(call):
            if "_grad_out" in call:
                raise ArgumentError("dropout is given without seed; expected the forward pass's")
            if is_tensor(first):
                call["_seed_array"] = tensors.seeds.draw(tensors.inputs.home(first))
            else:
                call["seed"] = int.from_bytes(os.urandom(8), "little", signed=True)
        if is_on_gpu(first):
            bring_to_gpu(first, call)

    def lend(self, kind: Kind, call: Call, key: str, n: int, array: Any) -> _native.Array:
        """Views an array that the call's lender is in doubt of, or refuses it."""
        name = name_of(call, key, n)
        own = kind_of(name, array)
        # Not every DLPack array tells its axes before it is viewed.
        is_found = key in self.finds and own.view(name, array).ndim == 3
        if key in OF_ONE_KIND or is_found:
            check_kind(name, array, kind, name_of(call, self.inputs[0]))
        if not kind.is_differentiable:
            own.check_constant(name, array)
        view = own.writable_view if key == "out" or key in self.writes or is_found else own.view
        may_be_float8 = key.endswith("_cache") or (self.writes and key in ("k", "v"))
        bits = own.float8_bits(name, array) if may_be_float8 else None
        return view(name, array) if bits is None else _native.as_float8(view(name, bits))

    blocks_for = staticmethod(functions.blocks_for)


def needs_seed(call: Call) -> bool:
    return call.get("dropout", 0.0) > 0.0 and "seed" not in call and "_seed_array" not in call


def bring_to_gpu(first: Any, call: Call) -> None:
    move = tensors.inputs.mover_to(first) if is_tensor(first) else mover_to(first)

    def moved(key: str, name: str, array: Any) -> Any:
        stays = key in OF_ONE_KIND or key in READ_ON_HOST
        return array if stays else move(name, array, is_table(key))

    call.update(map_arrays(call, moved))
