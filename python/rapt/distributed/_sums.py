"""What a rank adds up over its pairs of chunks, in float32 (float64 for float64 inputs)."""

from collections.abc import Sequence
from typing import Any

import torch

from rapt import _native
from rapt._calls import ATTEND, MERGE, Call
from rapt._calls.operations import lse_shape
from rapt._calls.parameters import name_of, named_arrays, setting
from rapt._torch import passes
from rapt.distributed._pairs import Pair, Tensors, cut, token_axis


def sum_type(call: Call) -> torch.dtype:
    return torch.promote_types(call["q"].dtype, torch.float32)


class State:
    """The result of this rank's queries over the keys that they have met so far."""

    def __init__(self, call: Call) -> None:
        self._call = call
        q, dtype = call["q"], sum_type(call)
        self.out: torch.Tensor = q.new_empty((*q.shape[:-1], call["v"].shape[-1]), dtype=dtype)
        self.lse: torch.Tensor = q.new_empty(lse_shape(call, "q", q), dtype=dtype)
        self.statistics: torch.Tensor = q.new_empty((*self.lse.shape, 2), dtype=dtype)
        # The first pair's choice holds for all, and for the backward pass.
        self.backend: str | None = call.get("backend")

    def start(self, pair: Pair) -> None:
        self.backend = self._attend(pair, {**self._rows_of(pair), "return_lse": True})[3]

    def add(self, pair: Pair) -> None:
        rows = self._rows_of(pair)
        more, _, statistics, *_ = self._attend(pair, {"out": torch.empty_like(rows["out"])})
        parts = {"outputs": [rows["out"], more], "lses": [rows["_statistics"], statistics]}
        options = {"layout": setting(self._call, "layout"), "backend": self.backend}
        MERGE.run(passes.arguments_of(MERGE, parts | rows | options))

    def _attend(self, pair: Pair, results: Call) -> Any:
        call = pair.call | results | {"backend": self.backend}
        return _native.attend(passes.arguments_of(ATTEND, call), saves=True)

    def finish(self) -> None:
        self.out = self.out.to(self._call["q"].dtype)

    def _rows_of(self, pair: Pair) -> Call:
        own = pair.rows.of_part
        return {
            "out": own(self.out, token_axis(self._call)),
            "_lse": own(self.lse, -1),
            "_statistics": own(self.statistics, -2),
        }


class Gradients:
    """The gradients that stay on this rank, which are all but those of k and v."""

    def __init__(
        self,
        call: Call,
        saved: passes.Saved,
        grad_out: torch.Tensor,
        grad_lse: torch.Tensor | None,
        wanted: Sequence[str],
    ) -> None:
        self.wanted = wanted
        self._call, self._saved = call, saved
        self._grad_out, self._grad_lse = grad_out, grad_lse
        self._inputs = named_arrays(call)
        self._sums = {
            name: torch.zeros_like(x, dtype=torch.promote_types(x.dtype, sum_type(call)))
            for name, x in self._inputs.items()
            if name in wanted and name not in ("k", "v")
        }

    def add(self, pair: Pair, of_keys: Tensors) -> None:
        """`of_keys` holds the sums for the part of k and v that the pair's keys come from."""
        sums = cut(self._call, {**self._sums, **of_keys}, pair.rows, pair.keys)
        sums = {name: x for name, x in sums.items() if (name == "sinks") == (pair.keys.length == 0)}
        if not sums:
            return
        terms = {name: torch.empty_like(x) for name, x in sums.items()}
        own, axis = pair.rows.of_part, token_axis(self._call)
        out, statistics, ran_on = self._saved
        passes.differentiate(
            pair.call,
            passes.Saved(own(out, axis), own(statistics, -2), ran_on),
            own(self._grad_out, axis),
            None if self._grad_lse is None else own(self._grad_lse, -1),
            lambda key, n, _type: terms.get(name_of(pair.call, key, n)),
        )
        for name, term in terms.items():
            sums[name] += term

    def finish(self, of_keys: Tensors) -> dict[str, torch.Tensor]:
        sums = {**self._sums, **of_keys}
        return {name: x.to(self._inputs[name].dtype) for name, x in sums.items()}
