"""Joins partial results."""

from collections.abc import Sequence
from typing import Any, cast

from rapt._api.entry import run
from rapt._arrays import is_array, is_tensor
from rapt._calls import MERGE
from rapt._errors import ArgumentError, wrong_type
from rapt._typing import ArrayT, Layout


def parts_of(name: str, parts: Any) -> list[Any]:
    if isinstance(parts, (list, tuple)):
        return list(parts)
    if is_tensor(parts) and parts.ndim > 0:
        # Indexing takes twice as long, and gives each part a gradient as large as the whole.
        return list(parts.unbind())
    if not is_array(parts) or parts.ndim == 0:
        raise wrong_type(name, parts, "a list of arrays, or an array of them stacked")
    return [parts[index] for index in range(parts.shape[0])]


def merge(
    outputs: Sequence[ArrayT] | ArrayT, lses: Sequence[ArrayT] | ArrayT, *, layout: Layout = "bshd"
) -> tuple[ArrayT, ArrayT]:
    """Join the results of the same queries over disjoint keys into the result over them all.

    A row whose lse is -inf saw no key, and adds nothing, whatever its output holds. Sinks belong
    in one part alone. Under PyTorch it has every derivative, by each output and lse.

    Args:
        outputs: The parts' results, each (B, Lq, H, Dv) or (tokens, H, Dv): a list, or one array
            with the parts along its first axis.
        lses: Their lses, each (B, H, Lq) or (H, tokens), as `return_lse` gives them.
        layout: "bhsd" puts heads before tokens in the outputs.

    Returns:
        The output, in the type of the first part's, and the lse.
    """
    outs, sums = parts_of("outputs", outputs), parts_of("lses", lses)
    if not outs or len(outs) != len(sums):
        raise ArgumentError(
            f"outputs has {len(outs)} parts and lses has {len(sums)}; "
            "expected the same number, and at least 1"
        )
    merged = run(MERGE, outs[0], {"outputs": outs, "lses": sums, "layout": layout})
    return cast("tuple[ArrayT, ArrayT]", merged)
