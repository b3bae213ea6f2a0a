"""flash-attn's own definition, written out for float64."""

import math

import torch


def one_sequence(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    qv=None, attention_chunk=0, learnable_sink=None,
):  # fmt: skip
    """The output, lse and weights of (L, H, D) inputs."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, channels = torch.einsum("ihd,jhd->hij", q, k), q.shape[-1]
    if qv is not None:
        scores, channels = scores + torch.einsum("ihd,jhd->hij", qv, v), channels + v.shape[-1]
    scores = scores * (channels**-0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    if attention_chunk:
        keys = torch.arange(len(k))
        visible &= keys // attention_chunk == (keys - ahead) // attention_chunk
    terms = scores.exp() * visible
    is_dead = ~visible.any(-1) & (learnable_sink is None)
    total = terms.sum(-1) + (is_dead if learnable_sink is None else learnable_sink.exp()[:, None])
    weights = terms / total[..., None]
    lse = total.log().masked_fill(is_dead, math.inf)
    return torch.einsum("hij,jhd->ihd", weights, v), lse, weights


def each_sequence(qs, ks, vs, alibi_slopes=None, **options):
    """The lists of all outputs, lses and weights."""
    is_shared = alibi_slopes is None or alibi_slopes.ndim == 1
    results = [
        one_sequence(*qkv, alibi_slopes=alibi_slopes if is_shared else alibi_slopes[b], **options)
        for b, qkv in enumerate(zip(qs, ks, vs, strict=True))
    ]
    return [list(column) for column in zip(*results, strict=True)]
