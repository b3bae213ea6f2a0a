"""The backward pass, for programs that keep their own graph or have no autograd."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rapt._api.entry import run, with_options_of
from rapt._calls import DIFFERENTIATE, Call
from rapt._errors import ArgumentError
from rapt._typing import ArrayT, Offsets, ScoreOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


@with_options_of(DIFFERENTIATE)
def attention_backward(
    grad_out: ArrayT,
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    out: ArrayT,
    lse: ArrayT,
    *,
    grad_lse: ArrayT | None = None,
    cu_seqlens_q: Offsets | None = None,
    cu_seqlens_k: Offsets | None = None,
    **options: Unpack[ScoreOptions],
) -> tuple[ArrayT, ArrayT, ArrayT]:
    """The gradients of q, k and v, from what `attention` returned with the same options.

    `out` and `lse` may be those of a larger set of keys, as `merge` gives them. dk and dv are then
    the whole gradients of these keys, and dq is their share, to be added to the others'.

    Args:
        grad_out: The gradient of `out`, in its shape and any float type.
        q: As `attention` was given it, and so are k and v.
        k: The keys, or some of them.
        v: Their values.
        out: The result, in any float type.
        lse: (B, H, Lq), in float32 (float64 for float64 inputs). A row whose lse is infinite is
            empty, and takes no gradient.
        grad_lse: The gradient of `lse`, if it has one.
        cu_seqlens_q: With cu_seqlens_k, the offsets that `attention_packed` was given.
        cu_seqlens_k: Those of the keys.
        **options: Those of `attention`. Dropout needs the forward pass's seed.

    Returns:
        (dq, dk, dv), contiguous, with the shapes and types of q, k and v.
    """
    call: Call = {"q": q, "k": k, "v": v, "_grad_out": grad_out, "_result": out, "_lse": lse}
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise ArgumentError("only one of cu_seqlens_q and cu_seqlens_k is given; expected both")
    if cu_seqlens_q is not None:
        call["_offsets"] = cu_seqlens_q, cu_seqlens_k
    dq, dk, dv = run(DIFFERENTIATE, q, {**call, "_grad_lse": grad_lse, **options})
    return dq, dk, dv
