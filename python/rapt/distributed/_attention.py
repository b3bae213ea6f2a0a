"""The entry point: what the ranks must agree on, and the ring's place in autograd."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from rapt import _scalars
from rapt._arrays.torch import inputs, internals
from rapt._arrays.torch.kind import TORCH
from rapt._call import Call
from rapt._errors import ArgumentError
from rapt._forward import describe
from rapt._torch import autograd, calls, passes, route, seeds
from rapt._typing import AnyArray, Layout, MaskFunction, ScoreFunction, Window
from rapt.distributed import _ring
from rapt.distributed._agreement import agreement, is_shared, summary
from rapt.distributed._group import Group
from rapt.distributed._pairs import Pairs, Spread, build_masks, check_whole, tensors_of, token_axis
from rapt.distributed._shards import Shards, shape_in_words
from rapt.distributed._sums import Gradients

_SCALARS = ("layout", "causal", "window", "scale", "softcap", "dropout", "backend")
_FUNCTIONS = {"mask_text": "the function of mask", "score_text": "the function of score_mod"}
_call_numbers = itertools.count(1)  # Rank 0's number names a call on every rank.


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, group: Group, spread: Spread, number: int, *_: torch.Tensor
    ) -> Any:
        def make_pairs() -> Pairs:
            check_whole(call, spread)
            if call.q_start is None:
                call.q_start = spread.keys.length - spread.queries.length
            ctx.masks = build_masks(call, spread)
            return Pairs(call, spread, ctx.masks)

        state = _ring.forward(group, call, spread, make_pairs)
        tensors = tensors_of(call)
        ran_on = passes.encode_backend(state.backend or "", call.q)
        ctx.save_for_backward(state.out, state.statistics, ran_on, *tensors.values())
        ctx.call = call.with_arrays(dict.fromkeys(tensors))
        # Saved-tensor hooks may copy `ran_on`, and a copy on a GPU leads nowhere.
        ctx.call.backend = state.backend
        ctx.names, ctx.group, ctx.spread, ctx.number = list(tensors), group, spread, number
        ctx.set_materialize_grads(False)
        return state.out, state.lse

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[torch.Tensor | None, ...]:
        out, statistics, ran_on, *tensors = _saved_tensors(ctx)
        flags = ctx.needs_input_grad[-len(tensors) :]

        def prepare() -> tuple[Call, Pairs, Gradients]:
            call = ctx.call.with_arrays(dict(zip(ctx.names, tensors, strict=True)))
            call.k, call.v = _like_a_buffer(call.k), _like_a_buffer(call.v)
            wanted = [name for name, flag in zip(ctx.names, flags, strict=True) if flag]
            upstream = autograd.upstream(out, grad_out, grad_lse)
            gradients = Gradients(call, passes.Saved(out, statistics, ran_on), *upstream, wanted)
            return call, Pairs(call, ctx.spread, ctx.masks), gradients

        with torch.no_grad():
            by_name = _ring.backward(ctx.group, ctx.spread, ctx.number, prepare)
        found = [by_name.get(name) for name in ctx.names]
        if torch.is_grad_enabled():
            # A graph of this pass is wanted. Left out of it, a second derivative would be zero.
            with internals.allow_kernel_functions():
                found = autograd.AttentionGradients.apply(found.copy, grad_out, grad_lse, *tensors)
        return (None, None, None, None, *found)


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


def _prepare(call: Call, group: Group, out: Any) -> tuple[Call, dict[str, str]]:
    """Checks what one rank can. Gives a call with a tensor for each array, and its terms."""
    if not isinstance(call.q, torch.Tensor):
        raise _scalars.wrong_type("q", call.q, "a PyTorch tensor")
    call.normalise()
    calls.apply_autocast(call)
    own = describe(Call(call.q, call.k, call.v, call.layout), TORCH, will_run=False)
    group.check_carries("q", call.q)
    if out is not None:
        route.check_untracked(out, call)
        _check_out(out, route.type_for(out, call), own.out_shape, call.q.device)
        if out.dtype != call.q.dtype and call.q.itemsize == 2:
            call.q = call.q.float()  # The result is rounded to q's type.
    call.k, call.v = _like_a_buffer(call.k), _like_a_buffer(call.v)
    prepared = _with_tensors(call)
    # Before the host's arrays go to a GPU, since reading them back would wait for it.
    terms = _terms_of(prepared)
    if call.q.is_cuda:
        call.move_arrays(inputs.mover_to(call.q))
        prepared = _with_tensors(call)
    autograd.check_differentiable(prepared)
    return prepared, terms


def _like_a_buffer(x: torch.Tensor) -> torch.Tensor:
    """One back end runs every step, so a rank's own part must lie as those that arrive do. Tensor
    cores need rows that start on 16 bytes."""
    x = x.contiguous()
    return x.clone() if x.is_cuda and x.data_ptr() % 16 else x


def _with_tensors(call: Call) -> Call:
    arrays = call.arrays().items()
    return call.with_arrays({n: x if type(x) is int else inputs.as_tensor(n, x) for n, x in arrays})


def _check_out(out: Any, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
    """It is written after the last agreement, when a rank would fail alone."""
    if not dtype.is_floating_point or out.shape != shape or out.device != device:
        raise ArgumentError(
            f"out is {dtype} {tuple(out.shape)} on {out.device}; "
            f"expected a float type and {shape} on {device}"
        )
    TORCH.writable_view("out", out)
    steps = zip(shape, out.stride(), strict=True)
    if out.numel() > 0 and any(size > 1 and stride == 0 for size, stride in steps):
        raise ArgumentError(f"out has strides {out.stride()}; expected memory for each element")
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ArgumentError("out was made in inference mode; expected that mode, or another tensor")


def _terms_of(call: Call) -> dict[str, str]:
    terms = {name: repr(getattr(call, name)) for name in _SCALARS}
    terms |= {words: repr(getattr(call, name)) for name, words in _FUNCTIONS.items()}
    for name, x in call.arrays().items():
        if name in ("q", "k", "v"):
            terms[name] = shape_in_words(x, token_axis(call))
        else:
            terms[name] = summary(x) if isinstance(x, torch.Tensor) else repr(x)
    # A rank that had no backward pass would leave a gap in the ring.
    tracked = [name for name, x in tensors_of(call).items() if x.requires_grad]
    terms["what requires a gradient"] = str(tracked if torch.is_grad_enabled() else [])
    return terms


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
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
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    backend: str | None = None,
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
        call = Call(
            q, k, v, layout, causal, window, q_start, key_mask, mask, bias, scale, softcap, alibi,
            sinks, score_mod, dropout, seed, backend,
        )  # fmt: skip
        wants_lse = _scalars.flag("return_lse", return_lse)
        call, alike = _prepare(call, ranks, out)
        terms.alike |= alike
        # Every rank draws, so that generators which were in step stay so.
        drawn = int(seeds.draw(inputs.home(q))) if call.needs_seed() else 0
        axis = token_axis(call)
        terms.own = q.shape[axis], k.shape[axis], drawn, next(_call_numbers)

    queries, keys, draws, numbers = zip(*terms.everyones, strict=True)
    spread = Spread(Shards.with_parts("q", queries), Shards.with_parts("k", keys), ranks.rank)
    if call.needs_seed():
        call.seed = draws[0]
    tensors = tensors_of(call).values()
    result, lse = _Attention.apply(call, ranks, spread, numbers[0], *tensors)
    result = route.deliver(result, out)
    return (result, lse) if wants_lse else result
