"""Attention weights, for inspection and for evicting keys from a cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from rapt._api.entry import run, with_options_of
from rapt._calls import WEIGH, WEIGH_KEYS
from rapt._typing import ArrayT, Options, WeightsOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


@with_options_of(WEIGH)
def weights(q: ArrayT, k: ArrayT, **options: Unpack[WeightsOptions]) -> ArrayT:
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
    return cast(ArrayT, run(WEIGH, q, {"q": q, "k": k, **options}))


@with_options_of(WEIGH_KEYS)
def key_weights(q: ArrayT, k: ArrayT, **options: Unpack[Options]) -> ArrayT:
    """The total weight that each key receives, in memory linear in the lengths.

    It is the sum of `weights` over all the queries, and over the query heads that share the key.
    Its bits do not depend on the number of threads. The arguments are those of `weights`, and it
    has no derivative either.

    Returns:
        (B, Hk, Lk) in either layout, and of q's kind; or `out`. It is float32, or float64 for
        float64 inputs.
    """
    return cast(ArrayT, run(WEIGH_KEYS, q, {"q": q, "k": k, **options}))
