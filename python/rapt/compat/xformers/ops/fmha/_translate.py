"""Turns an xFormers call into one of Rapt's: its ranks into heads, and its blocks into offsets."""

import torch
from torch import Tensor

from rapt import _scalars
from rapt._arrays.torch import library
from rapt._calls import ATTEND, ATTEND_CACHED, DIFFERENTIATE, Call, Operation
from rapt._errors import ArgumentError, UnsupportedError, wrong_type
from rapt._torch import passes
from rapt._torch.route import run
from rapt.compat._count import served
from rapt.compat._tensors import check_axes, check_tensor, is_autocast
from rapt.compat.xformers.ops.fmha._lengths import moved
from rapt.compat.xformers.ops.fmha.attn_bias import AttentionBias, _Blocks, _CachedBlocks

Bias = Tensor | AttentionBias | None
Results = tuple[Tensor, ...]

_HEADS = {3: (), 4: ("heads",), 5: ("groups", "heads")}

# Where the heads, or the groups, lie in each array of a call and in each of its results.
_AXES = {"q": 2, "k": 2, "v": 2, "bias": 1, "_grad_out": 2, "_result": 2, "_lse": 1}
_FORWARD_AXES, _BACKWARD_AXES = (2, 1), (2, 2, 2)


def describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias,
    p: float,
    scale: float | None,
    output_dtype: torch.dtype | None,
) -> Call:
    """Rapt's keywords. The arrays still have xFormers' axes."""
    check_tensor("query", query)
    rank = query.ndim
    if rank not in _HEADS:
        raise ArgumentError(f"query has shape {tuple(query.shape)}; expected 3, 4 or 5 axes")
    for name, tensor in (("key", key), ("value", value)):
        if rank == 5:
            check_axes(name, tensor, "batch", "tokens", query.shape[2], "heads", "channels")
        elif not isinstance(tensor, Tensor) or tensor.ndim != rank:
            check_axes(name, tensor, "batch", "tokens", *_HEADS[rank], "channels")
    call: Call = {"q": query, "k": key, "v": value}
    if p != 0.0:
        call["dropout"] = _scalars.real("p", p)
    if scale is not None:
        call["scale"] = scale
    if output_dtype is not None:
        if not isinstance(output_dtype, torch.dtype):
            raise wrong_type("output_dtype", output_dtype, "a PyTorch type")
        call["_out_type"] = passes.type_name(output_dtype)
    if attn_bias is not None:
        call.update(_options_of(attn_bias))
        if "bias" in call:
            call["bias"] = _with_heads_of(query, call["bias"])
    return call


def _options_of(attn_bias: Tensor | AttentionBias) -> Call:
    if isinstance(attn_bias, Tensor):
        return {"bias": attn_bias}
    # A subclass could say what it means only through `materialize`, which no kernel reads.
    if type(attn_bias).__module__ != AttentionBias.__module__:
        raise wrong_type("attn_bias", attn_bias, "a tensor, or one of xFormers' own biases")
    return attn_bias._options()


def _with_heads_of(query: Tensor, bias: Tensor) -> Tensor:
    check_tensor("attn_bias", bias)
    heads = query.shape[2:-1]
    if query.ndim == 5 and bias.ndim == 4 and bias.shape[1] in (1, heads[0] * heads[1]):
        bias = bias.unsqueeze(1) if bias.shape[1] == 1 else torch.unflatten(bias, 1, heads)
    check_axes("attn_bias", bias, "batch", *_HEADS[query.ndim], "queries", "keys")
    if query.ndim < 5:
        return bias
    if bias.shape[1] not in (1, heads[0]) or bias.shape[2] not in (1, heads[1]):
        check_axes("attn_bias", bias, "batch", *heads, "queries", "keys")
    return bias.expand(-1, *heads, -1, -1)


def attend(call: Call, attn_bias: Bias) -> Results:
    """The result, and the lse if the call asks for it."""
    q, k, v = call["q"], call["k"], call["v"]
    # xFormers takes no part in autocast. It refuses mixed types, which autocast may then settle.
    if is_autocast(q) and q.dtype == k.dtype == v.dtype:
        with torch.autocast(q.device.type, enabled=False):
            return attend(call, attn_bias)
    # Heads that were expanded from one share each read of it, unless each needs its own gradient.
    if q.ndim > 3 and k.stride(-2) == 0 and v.stride(-2) == 0 and not _may_train(call, k, v):
        call["k"], call["v"] = k[..., :1, :], v[..., :1, :]
    results = _run_any_rank(ATTEND, call, attn_bias, _FORWARD_AXES)
    served("xformers")
    return results


def differentiate(
    call: Call, attn_bias: Bias, grad: Tensor, output: Tensor, lse: Tensor
) -> Results:
    if isinstance(attn_bias, _CachedBlocks):
        raise UnsupportedError(
            f"attn_bias is a {type(attn_bias).__name__}, which has a backward pass only under "
            "autograd; expected a call of memory_efficient_attention"
        )
    batch, tokens, *heads, _ = call["q"].shape
    check_axes("grad", grad, batch, tokens, *heads, "channels")
    check_axes("output", output, batch, tokens, *heads, "channels")
    check_axes("lse", lse, batch, *(heads or [1]), tokens)
    call.update(_grad_out=grad, _result=output, _lse=lse if heads else lse.squeeze(1))
    return _run_any_rank(DIFFERENTIATE, call, attn_bias, _BACKWARD_AXES)


def _may_train(call: Call, *tensors: Tensor) -> bool:
    """Dropout counts: a checkpoint repeats it in another grad mode, and needs the same pattern."""
    return "dropout" in call or library.may_be_differentiated(*tensors)


def _run_any_rank(
    operation: Operation, call: Call, attn_bias: Bias, result_axes: tuple[int, ...]
) -> Results:
    q = call["q"]
    if q.ndim == 4:
        return _run(operation, call, attn_bias)
    axes = {key: axis for key, axis in _AXES.items() if key in call}
    if q.ndim == 3:
        arrays = {key: call[key].unsqueeze(axis) for key, axis in axes.items()}
        results = _run(operation, {**call, **arrays}, attn_bias)
        # The lse keeps its one head.
        return tuple(x.squeeze(2) if x.ndim == 4 else x for x in results)
    groups = q.shape[2]
    if groups == 0 or all(_is_flattened_in_place(call[key], axis) for key, axis in axes.items()):
        arrays = {key: call[key].flatten(axis, axis + 1) for key, axis in axes.items()}
        results = _run(operation, {**call, **arrays}, attn_bias)
        return tuple(
            torch.unflatten(x, axis, (groups, x.shape[axis] // groups if groups else q.shape[3]))
            for x, axis in zip(results, result_axes[: len(results)], strict=True)
        )
    # One axis for all the heads would take a copy of what is broadcast, so each group has a call.
    parts = {key: call[key].unbind(axis) for key, axis in axes.items()}
    of_groups = [
        _run(operation, {**call, **{key: parts[key][group] for key in parts}}, attn_bias)
        for group in range(groups)
    ]
    return tuple(
        torch.stack([results[n] for results in of_groups], result_axes[n])
        for n in range(len(of_groups[0]))
    )


def _is_flattened_in_place(tensor: Tensor, axis: int) -> bool:
    groups, heads = tensor.shape[axis : axis + 2]
    return groups == 1 or heads == 1 or tensor.stride(axis) == heads * tensor.stride(axis + 1)


def _run(operation: Operation, call: Call, attn_bias: Bias) -> Results:
    """Runs a call over (B, L, H, D)."""
    if not isinstance(attn_bias, _Blocks):
        return _as_tuple(run(operation, call["q"], call))
    for key, name in (("q", "query"), ("k", "key"), ("v", "value")):
        if call[key].shape[0] != 1:
            raise ArgumentError(
                f"{name} has a batch of {call[key].shape[0]}; "
                f"expected 1, since attn_bias is a {type(attn_bias).__name__}"
            )
    call.update({key: call[key].squeeze(0) for key in _AXES if key in call})
    q = call["q"]
    queries = moved(attn_bias.q_seqinfo.seqstart, q.device)
    if isinstance(attn_bias, _CachedBlocks):
        operation = _add_cache(call, queries, attn_bias)
    else:
        call["_offsets"] = queries, moved(attn_bias.k_seqinfo.seqstart, q.device)
    return tuple(x.unsqueeze(0) for x in _as_tuple(run(operation, q, call)))


def _as_tuple(results: Tensor | Results) -> Results:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _add_cache(call: Call, queries: Tensor, attn_bias: _CachedBlocks) -> Operation:
    """Gives a call the keys of a padded, gappy or paged bias, and says which operation it is."""
    q, k, v = call["q"], call.pop("k"), call.pop("v")
    size, table, lengths = attn_bias._pages(q.device)
    pages = lengths.shape[0] if table is None else k.shape[0] // size
    for name, tensor in (("key", k), ("value", v)):
        if tensor.shape[0] < pages * size:
            raise ArgumentError(
                f"{name} has {tensor.shape[0]} tokens; expected the {pages * size} of attn_bias"
            )
    k, v = (torch.unflatten(x[: pages * size], 0, (pages, size)) for x in (k, v))
    if not _may_train(call, q, k, v):
        call.update(k_cache=k, v_cache=v, kv_lengths=lengths, cu_seqlens_q=queries)
        if table is not None:
            call["page_table"] = table
        return ATTEND_CACHED

    # No gradient passes through a cache. So each sequence's pages are laid end to end, and the
    # slots that it does not use become a sequence with no queries.
    if table is not None:
        is_used = torch.arange(table.shape[1], device=q.device) * size < lengths[:, None]
        k, v = (x.index_select(0, table.where(is_used, 0).flatten()) for x in (k, v))
        size *= table.shape[1]
    starts = torch.arange(lengths.shape[0], device=q.device) * size
    keys = torch.stack((starts, starts + lengths), 1).flatten()
    call.update(k=k.flatten(0, 1), v=v.flatten(0, 1))
    call["_offsets"] = queries.repeat_interleave(2)[1:-1], keys
    return ATTEND
