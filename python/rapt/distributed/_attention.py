"""The entry point: what the ranks must agree on, and the ring's place in autograd."""

from __future__ import annotations

import itertools
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from rapt import _scalars
from rapt._api.entry import with_options_of
from rapt._arrays import check_kind
from rapt._arrays.torch import inputs, seeds
from rapt._arrays.torch.kind import TORCH
from rapt._calls import ATTEND, Call
from rapt._calls.operation import bring_to_gpu, needs_seed
from rapt._calls.parameters import PARAMETERS, map_arrays, named_arrays, setting
from rapt._errors import ArgumentError, UnsupportedError, wrong_type
from rapt._torch import autograd, derivatives, passes, route
from rapt._torch.point import plain_upstream
from rapt.distributed import _ring
from rapt.distributed._agreement import agreement, is_shared, summary
from rapt.distributed._group import Group
from rapt.distributed._pairs import (
    Pairs,
    Spread,
    build_masks,
    check,
    check_whole,
    token_axis,
    with_arrays,
)
from rapt.distributed._shards import Shards, shape_in_words
from rapt.distributed._sums import Gradients

_SCALARS = {key: key for key in ATTEND.options if PARAMETERS[key].scalar and key[0] != "_"}
_SCALARS |= {"_mask_text": "the function of mask", "_score_text": "the function of score_mod"}
_ABSENT = np.empty(0)
_call_numbers = itertools.count(1)  # Rank 0's number names a call on every rank.


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, group: Group, spread: Spread, number: int, *_: torch.Tensor
    ) -> Any:
        def make_pairs() -> Pairs:
            check_whole(call, spread)
            call.setdefault("q_start", spread.keys.length - spread.queries.length)
            ctx.masks = build_masks(call, spread)
            return Pairs(call, spread, ctx.masks)

        state = _ring.forward(group, call, spread, make_pairs)
        tensors = named_arrays(call)
        ran_on = passes.encode_backend(state.backend or "", call["q"])
        ctx.save_for_backward(state.out, state.statistics, ran_on, *tensors.values())
        # Only the names of the arrays are kept, as autograd has their values.
        ctx.call = with_arrays(call, dict.fromkeys(tensors, _ABSENT))
        # Saved-tensor hooks may copy `ran_on`, and a copy on a GPU leads nowhere.
        ctx.call["backend"] = state.backend
        ctx.names, ctx.group, ctx.spread, ctx.number = list(tensors), group, spread, number
        ctx.set_materialize_grads(False)
        return state.out, state.lse

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[torch.Tensor | None, ...]:
        out, statistics, ran_on, *tensors = _saved_tensors(ctx)
        flags = ctx.needs_input_grad[-len(tensors) :]

        def prepare() -> tuple[Call, Pairs, Gradients]:
            call = with_arrays(ctx.call, dict(zip(ctx.names, tensors, strict=True)))
            call |= {key: _like_a_buffer(call[key]) for key in "kv"}
            wanted = [name for name, flag in zip(ctx.names, flags, strict=True) if flag]
            upstream = plain_upstream(out, grad_out, grad_lse)
            gradients = Gradients(call, passes.Saved(out, statistics, ran_on), *upstream, wanted)
            return call, Pairs(call, ctx.spread, ctx.masks), gradients

        with torch.no_grad():
            by_name = _ring.backward(ctx.group, ctx.spread, ctx.number, prepare)
        found = [by_name.get(name) for name in ctx.names]
        if torch.is_grad_enabled():
            # A graph of this pass is wanted. Left out of it, a second derivative would be zero.
            record: Any = _Gradients.apply
            found = record(found, grad_out, grad_lse, *tensors)
        return (None, None, None, None, *found)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        _refuse("forward-mode derivative")


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Any], *_: torch.Tensor | None) -> Any:
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        _refuse("second derivative")

    jvp = _Attention.jvp


def _refuse(derivative: str) -> NoReturn:
    raise UnsupportedError(
        f"attention over a ring has no {derivative}; expected gradients alone, or rapt.attention"
    )


def _saved_tensors(ctx: Any) -> tuple[torch.Tensor, ...]:
    """Under a checkpoint this runs the forward pass again, so it cannot be inside an agreement."""
    try:
        tensors: tuple[torch.Tensor, ...] = ctx.saved_tensors
    except Exception as error:
        if is_shared(error):
            raise
        with agreement(ctx.group, "the backward pass of attention"):
            raise
    return tensors


def _prepare(call: Call, group: Group) -> dict[str, str]:
    """Checks what one rank can, and gives the call a tensor for each array. Returns its terms."""
    if not isinstance(call["q"], torch.Tensor):
        raise wrong_type("q", call["q"], "a PyTorch tensor")
    ATTEND.normalise(call)
    q = route.apply_autocast(ATTEND, call)
    shape = check({key: setting(call, key) for key in ("q", "k", "v", "layout")})[0]
    group.check_carries("q", q)
    derivatives.check_tracked(ATTEND, call)
    if "out" in call:
        _check_out(call["out"], shape, q.device)
        if call.pop("out").dtype != q.dtype and q.itemsize == 2:
            call["q"] = q.float()  # The result is rounded to q's type.
    call |= {key: _like_a_buffer(call[key]) for key in "kv"}
    # The terms come before the host's arrays go to a GPU, since reading them back would wait.
    terms = _terms_of(_with_tensors(call))
    if q.is_cuda:
        bring_to_gpu(q, call)
    call |= _with_tensors(call)
    autograd.check_differentiable(call)
    return terms


def _like_a_buffer(x: torch.Tensor) -> torch.Tensor:
    """One back end runs every step, so a rank's own part must lie as those that arrive do. Tensor
    cores need rows that start on 16 bytes."""
    x = x.contiguous()
    return x.clone() if x.is_cuda and x.data_ptr() % 16 else x


def _with_tensors(call: Call) -> Call:
    return map_arrays(call, lambda _key, name, array: inputs.as_tensor(name, array))


def _check_out(out: Any, shape: tuple[int, ...], device: torch.device) -> None:
    """It is written after the last agreement, when a rank would fail alone."""
    check_kind("out", out, TORCH)
    if not out.dtype.is_floating_point or out.shape != shape or out.device != device:
        raise ArgumentError(
            f"out is {out.dtype} {tuple(out.shape)} on {out.device}; "
            f"expected a float type and {shape} on {device}"
        )
    TORCH.writable_view("out", out)
    steps = zip(shape, out.stride(), strict=True)
    if out.numel() > 0 and any(size > 1 and stride == 0 for size, stride in steps):
        raise ArgumentError(f"out has strides {out.stride()}; expected memory for each element")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ArgumentError("out was made in inference mode; expected that mode, or another tensor")


def _terms_of(call: Call) -> dict[str, str]:
    arrays = named_arrays(call)
    scalars = {words: setting(call, key) for key, words in _SCALARS.items()}
    terms = {words: repr(value) for words, value in scalars.items() if value is not None}
    for name, x in arrays.items():
        terms[name] = shape_in_words(x, token_axis(call)) if name in ATTEND.inputs else summary(x)
    # A rank that had no backward pass would leave a gap in the ring.
    tracked = sorted(name for name, x in arrays.items() if x.requires_grad)
    terms["what requires a gradient"] = str(tracked if torch.is_grad_enabled() else [])
    return terms


@torch.compiler.disable  # type: ignore[untyped-decorator]
@with_options_of(ATTEND)
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """This rank's part of `rapt.attention` over the whole sequence. Every rank must call it, and
    its backward pass.

    q, k and v are the parts that `shard` makes. The options are those of `rapt.attention`, describe
    the whole sequence, and are the same on every rank. Dropout without a seed uses rank 0's draw.

    The gradients of q, k and v are complete. Those of biases, sinks and tables come from this
    rank's queries alone, and are to be summed over the ranks, as those of a model's weights are.

    Args:
        group: By default, all the processes.

    Raises:
        rapt.Error: An argument is wrong on some rank, or the ranks disagree. Every rank gets the
            same error, and the group can still be used.
        rapt.distributed.CommunicationError: A rank has died, or did not make this call in time.
    """
    ranks = Group(group)
    with agreement(ranks, "attention") as terms:
        # Ranks that spell their options in different orders must still agree on one.
        call = {"q": q, "k": k, "v": v, **dict(sorted(options.items()))}
        wants_lse = _scalars.flag("return_lse", call.pop("return_lse", False))
        terms.alike |= _prepare(call, ranks)
        # Every rank draws, so that generators which were in step stay so.
        drawn = int(seeds.draw(inputs.home(q))) if needs_seed(call) else 0
        axis = token_axis(call)
        terms.own = q.shape[axis], k.shape[axis], drawn, next(_call_numbers)

    queries, keys, draws, numbers = zip(*terms.everyones, strict=True)
    spread = Spread(Shards.with_parts("q", queries), Shards.with_parts("k", keys), ranks.rank)
    if needs_seed(call):
        call["seed"] = draws[0]
    result, lse = _Attention.apply(call, ranks, spread, numbers[0], *named_arrays(call).values())
    if options.get("out") is not None:
        result = route.deliver(result, options["out"])
    return (result, lse) if wants_lse else result
