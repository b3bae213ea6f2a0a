"""`flash_attn_gpu`: the passes of flash-attn 2's compiled module, with the arguments of 2.7 on."""

import torch
from torch import Tensor

from rapt._calls import Call
from rapt._errors import ArgumentError
from rapt.compat._tensors import check_axes, check_tensor
from rapt.compat.flash_attn._attend import attend, differentiate
from rapt.compat.flash_attn._signed_weights import signed_weights
from rapt.compat.flash_attn._storage import PARTS, Storage
from rapt.compat.flash_attn._translate import (
    add_options,
    add_seed,
    mark_empty_rows,
    refuse,
    write_into,
)

Four = tuple[Tensor, Tensor, Tensor, Tensor]


def forward(call: Call, storage: Storage, return_softmax: bool) -> Four:
    """out, softmax_lse, S_dmask and rng_state, which begins with the seed of the dropout."""
    q, drops = call["q"], "dropout" in call
    check_tensor("q", q)
    if drops:
        add_seed(call)
    rng_state = call["_seed_array"].repeat(2) if drops else q.new_zeros(2, dtype=torch.int64)
    call["return_lse"] = True
    out, lse = attend(call, storage)
    signed = signed_weights(call) if drops and return_softmax else q.new_empty(0)
    if "_offsets" in call and not (storage.seqused_k is None and storage.leftpad_k is None):
        signed = signed[::PARTS]
    return out, mark_empty_rows(lse), signed, rng_state


def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None,
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, seqused_k: Tensor | None,
    leftpad_k: Tensor | None, block_table: Tensor | None, alibi_slopes: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float | None,
    zero_tensors: bool, causal: bool, window_size_left: int, window_size_right: int,
    softcap: float, return_softmax: bool, generator: object, num_splits: int = 0,
) -> Four:  # fmt: skip
    refuse("dropout draws from the device's default generator; expected None", generator=generator)
    call, window = {"q": q, "k": k, "v": v}, (window_size_left, window_size_right)
    add_options(call, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    storage = Storage(cu_seqlens_q, cu_seqlens_k, None, seqused_k, leftpad_k, block_table)
    result, lse, signed, rng_state = forward(call, storage, return_softmax)
    return write_into("out", out, result), lse, signed, rng_state


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None,
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, alibi_slopes: Tensor | None,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float, softmax_scale: float | None,
    zero_tensors: bool, causal: bool, window_size_left: int, window_size_right: int,
    softcap: float, deterministic: bool, generator: object, rng_state: Tensor | None,
) -> Four:  # fmt: skip
    call, window = {"q": q, "k": k, "v": v}, (window_size_left, window_size_right)
    add_options(call, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    if "dropout" in call:
        if rng_state is None:
            raise ArgumentError(
                f"rng_state is None, but dropout_p is {dropout_p}; expected the forward pass's, "
                "without which the gradients would be those of another dropout mask"
            )
        check_axes("rng_state", rng_state, 2)
        call["_seed_array"] = rng_state[0]
    storage = Storage(cu_seqlens_q, cu_seqlens_k)
    return differentiate(call, storage, dout, out, softmax_lse, (dq, dk, dv))


def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, alibi_slopes: Tensor | None,
    dropout_p: float, softmax_scale: float | None, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, return_softmax: bool, generator: object,
) -> Four:  # fmt: skip
    return varlen_fwd(
        q, k, v, out, None, None, None, None, None, alibi_slopes, 0, 0, dropout_p, softmax_scale,
        False, causal, window_size_left, window_size_right, softcap, return_softmax, generator,
    )  # fmt: skip


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, alibi_slopes: Tensor | None,
    dropout_p: float, softmax_scale: float | None, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, deterministic: bool, generator: object,
    rng_state: Tensor | None,
) -> Four:  # fmt: skip
    return varlen_bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, None, None, alibi_slopes, 0, 0, dropout_p,
        softmax_scale, False, causal, window_size_left, window_size_right, softcap, deterministic,
        generator, rng_state,
    )  # fmt: skip
