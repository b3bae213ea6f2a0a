"""Joins partial results."""

from collections.abc import Sequence
from typing import Any

from rapt import _native, _scalars
from rapt._api import threads as _threads
from rapt._api.backends import scoped_backend
from rapt._arrays import check_kind, is_array, is_tensor, kind_of
from rapt._errors import ArgumentError
from rapt._typing import ArrayT, Layout


def _parts(name: str, parts: Any) -> list[Any]:
    if isinstance(parts, (list, tuple)):
        return list(parts)
    if not is_array(parts) or parts.ndim == 0:
        raise _scalars.wrong_type(name, parts, "a list of arrays, or an array of them stacked")
    return [parts[index] for index in range(parts.shape[0])]


def named_parts(outputs: Sequence[Any], lses: Sequence[Any]) -> dict[str, Any]:
    lists = (("outputs", outputs), ("lses", lses))
    return {f"{name}[{index}]": part for name, parts in lists for index, part in enumerate(parts)}


def lse_shape(output: Any, layout: str) -> tuple[int, ...]:
    *batch, outer, inner, _ = output.shape
    return (*batch, outer, inner) if layout == "bhsd" else (*batch, inner, outer)


def merge_now(outputs: Sequence[Any], lses: Sequence[Any], layout: str) -> tuple[Any, Any]:
    """On arrays of one kind that hold their data."""
    first = outputs[0]
    kind = kind_of("outputs[0]", first)
    views = [kind.view(name, part) for name, part in named_parts(outputs, lses).items()]
    out, out_view = kind.allocate(first, tuple(first.shape), views[0].dtype)
    lse, lse_view = kind.allocate(lses[0], lse_shape(first, layout), views[len(outputs)].dtype)
    _native.merge(
        views[: len(outputs)], views[len(outputs) :], out_view, lse_view, None, layout == "bhsd",
        scoped_backend.get(), _threads.current(), kind.queue(first),
    )  # fmt: skip
    return kind.adopt(first, out, out_view), kind.adopt(first, lse, lse_view)


def merge(
    outputs: Sequence[ArrayT] | ArrayT, lses: Sequence[ArrayT] | ArrayT, *, layout: Layout = "bshd"
) -> tuple[ArrayT, ArrayT]:
    """Join the results of the same queries over disjoint keys into the result over them all.

    A row whose lse is -inf saw no key, and adds nothing, whatever its output holds. Sinks belong
    in one part alone. Under PyTorch every output and lse gets a gradient.

    Args:
        outputs: The parts' results, each (B, Lq, H, Dv) or (tokens, H, Dv): a list, or one array
            with the parts along its first axis.
        lses: Their lses, each (B, H, Lq) or (H, tokens), as `return_lse` gives them.
        layout: "bhsd" puts heads before tokens in the outputs.

    Returns:
        The output, in the type of the first part's, and the lse.
    """
    order = _scalars.layout("layout", layout)
    outs, sums = _parts("outputs", outputs), _parts("lses", lses)
    if not outs or len(outs) != len(sums):
        raise ArgumentError(
            f"outputs has {len(outs)} parts and lses has {len(sums)}; "
            "expected the same number, and at least 1"
        )
    parts = named_parts(outs, sums)
    is_torch = is_tensor(outs[0])
    # Tensors are told apart without kind_of, which torch.compile need not trace.
    if not (is_torch and all(is_tensor(part) for part in parts.values())):
        kind = kind_of("outputs[0]", outs[0])
        for name, part in parts.items():
            check_kind(name, part, kind, "outputs[0]")
    if outs[0].ndim < 3:
        raise ArgumentError(
            f"outputs[0] has shape {tuple(outs[0].shape)}; expected at least 3 axes"
        )
    if is_torch:
        import rapt._torch.merge as torch_merge

        return torch_merge.merge(outs, sums, order)
    return merge_now(outs, sums, order)
