"""Attention weights, for inspection and for evicting keys from a cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from rapt import _weighing
from rapt._arrays import is_tensor
from rapt._call import Call
from rapt._typing import AnyArray, ArrayT, Choice, Layout, MaskFunction, ScoreFunction, Window


def _weigh(call: Call, per_key: bool, rows: Any, heads: Any, out: AnyArray | None) -> Any:
    call.normalise()
    rows, heads = _weighing.normal_choice("rows", rows), _weighing.normal_choice("heads", heads)
    if is_tensor(call.q):
        import rapt._torch.weights as under_torch

        return under_torch.weigh(call, per_key, rows, heads, out)
    call.complete()
    return _weighing.weigh(call, per_key, rows, heads, out)


def weights(
    q: ArrayT,
    k: ArrayT,
    *,
    rows: Choice | None = None,
    heads: Choice | None = None,
    layout: Layout = "bshd",
    causal: bool = False,
    window: Window | None = None,
    q_start: int | Sequence[int] | AnyArray | None = None,
    key_mask: AnyArray | None = None,
    mask: AnyArray | MaskFunction | None = None,
    bias: AnyArray | Sequence[AnyArray] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: AnyArray | Sequence[float] | None = None,
    sinks: AnyArray | Sequence[float] | None = None,
    score_mod: ScoreFunction | None = None,
    dropout: float = 0.0,
    seed: int | AnyArray | None = None,
    out: AnyArray | None = None,
    backend: str | None = None,
) -> ArrayT:
    """The probabilities that `attention` multiplies v by, for the chosen rows and heads alone.

    q, k and the options are those of `attention`, and a chosen row keeps its own p and h for all
    of them. Hidden pairs and rows that see no key get 0. With sinks a row sums to less than 1.
    Given the same seed, dropout drops the weights that it drops in `attention`.

    There is no derivative. Inputs may require a gradient, and the result then does too, but a
    backward pass that reaches it raises: detach it to use it as a constant. The call follows
    autocast, and works under torch.compile.

    Args:
        rows: Which queries. An int, whose axis is kept; a slice or a range; or a list or an integer
            array, in any order and with repeats. A negative number counts from the end. By default,
            all. The host reads an array, so one on a GPU makes it wait.
        heads: Which query heads, in the same way.
        out: Where to write the result, in any float type. It must not overlap an input.

    Returns:
        (B, chosen heads, chosen rows, Lk) in either layout, and of q's kind; or `out`. It is
        float32, or float64 for float64 inputs.

    Raises:
        rapt.Error: As for `attention`, or a row or a head is out of range.
    """
    call = Call(
        q, k, k, layout, causal, window, q_start, key_mask, mask, bias, scale, softcap, alibi,
        sinks, score_mod, dropout, seed, backend,
    )  # fmt: skip
    return cast(ArrayT, _weigh(call, False, rows, heads, out))


def key_weights(
    q: ArrayT,
    k: ArrayT,
    *,
    layout: Layout = "bshd",
    causal: bool = False,
    window: Window | None = None,
    q_start: int | Sequence[int] | AnyArray | None = None,
    key_mask: AnyArray | None = None,
    mask: AnyArray | MaskFunction | None = None,
    bias: AnyArray | Sequence[AnyArray] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: AnyArray | Sequence[float] | None = None,
    sinks: AnyArray | Sequence[float] | None = None,
    score_mod: ScoreFunction | None = None,
    dropout: float = 0.0,
    seed: int | AnyArray | None = None,
    out: AnyArray | None = None,
    backend: str | None = None,
) -> ArrayT:
    """The total weight that each key receives, in memory linear in the lengths.

    It is the sum of `weights` over all the queries, and over the query heads that share the key.
    Its bits do not depend on the number of threads. The arguments are those of `weights`, and it
    has no derivative either.

    Returns:
        (B, Hk, Lk) in either layout, and of q's kind; or `out`. It is float32, or float64 for
        float64 inputs.
    """
    call = Call(
        q, k, k, layout, causal, window, q_start, key_mask, mask, bias, scale, softcap, alibi,
        sinks, score_mod, dropout, seed, backend,
    )  # fmt: skip
    return cast(ArrayT, _weigh(call, True, None, None, out))
