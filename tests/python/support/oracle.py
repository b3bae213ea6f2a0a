"""The definition of attention in plain PyTorch operations, sharing nothing with the library.

In float64 it is the truth that results are measured against. In a narrower type it is the "plain
formula", whose error sets the tolerance. It is differentiable, with finite gradients in empty rows
and hidden keys. It has no generator: beside `dropout` it takes `kept`, the pairs that survive.
Mask and score functions are called once, on tensors of indices that broadcast to every pair.
"""

import itertools
import math
from typing import NamedTuple

import torch

from support.calls import is_packed, token_axis
from support.functions import ScoreMod


class Evaluation(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    # For each row, the size of what ALiBi, biases, score_mod and the sink add to its scores,
    # averaged with the softmax weights. The error bound needs it.
    added: torch.Tensor


class Weighing(NamedTuple):
    """One dense call up to its last product. The weights have one more column, for the sink."""

    k: torch.Tensor  # Repeated for each query head, and zero where unseen. So is v.
    v: torch.Tensor
    sink: torch.Tensor
    weights: torch.Tensor
    factors: torch.Tensor  # What dropout multiplies each weight by; 0 for the sink.
    lse: torch.Tensor
    added: torch.Tensor
    before_mod: tuple  # The scores that score_mod gets, and its indices.


def evaluate(call, precision=torch.float64):
    """What `call` means, with every operation rounded to `precision`."""
    return for_each_sequence(_attend, call, precision)


def for_each_sequence(attend, call, precision):
    """Applies `attend`, which takes dense arrays of (..., H, L, D), to a call in any storage."""
    axis = token_axis(call)
    arguments = call | {name: call[name].to(precision).transpose(axis, -2) for name in "qkv"}
    arguments.pop("layout", None)
    result = _attend_packed(attend, **arguments) if is_packed(call) else attend(**arguments)
    return result._replace(out=result.out.transpose(axis, -2))


def biases_of(bias):
    if bias is None:
        return []
    return list(bias) if isinstance(bias, list | tuple) else [bias]


def scale_of(q, scale):
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def unseen_keys(call):
    """Marks the keys that no query of their sequence and KV head sees; shaped (..., 1) like k."""
    # With equal scores no visible weight underflows, so a value matters exactly if it is seen.
    v = torch.ones(*call["v"].shape[:-1], 1, dtype=torch.float64, requires_grad=True)
    biases = [torch.where(b == -math.inf, b, 0) for b in biases_of(call.get("bias"))]
    level = {"v": v, "scale": 0.0, "bias": biases, "alibi": None, "sinks": None}
    undropped = {name: call[name] for name in call.keys() - {"dropout", "seed", "kept"}}
    total = evaluate(undropped | level).out.sum() + 0 * v.sum()
    return torch.autograd.grad(total, v)[0] == 0


def spans(offsets):
    return [slice(int(first), int(end)) for first, end in itertools.pairwise(offsets)]


def sequence_options(options, b, q_length, k_length):
    """The options of sequence `b` of a batch with one axis, for a call with no batch axis."""

    def own(array, axes):
        """Drops the batch axis from an array that has one, and so has more than `axes` axes."""
        return array[b if len(array) > 1 else 0] if array.ndim > axes else array

    def grid(array):
        return own(array, 3)[..., :q_length, :k_length]

    narrowers = {
        "q_start": lambda start: int(own(torch.as_tensor(start), 0)),
        "key_mask": lambda key_mask: own(key_mask, 1)[:k_length],
        "mask": lambda mask: (lambda n, *hpj: mask(n + b, *hpj)) if callable(mask) else grid(mask),
        "score_mod": lambda score_mod: ScoreMod.of(score_mod).of_sequence(b),
        "kept": grid,
        "bias": lambda bias: [grid(array) for array in biases_of(bias)],
        "alibi": lambda slopes: own(torch.as_tensor(slopes, dtype=torch.float64), 1),
    }
    return {
        name: narrowers[name](value) if name in narrowers and value is not None else value
        for name, value in options.items()
    }


def _attend_packed(attend, q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    """Attention over arrays of (H, tokens, D)."""
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = q.new_full(q.shape[:-1], -math.inf)
    added = q.new_zeros(q.shape[:-1])
    for b, (rows, keys) in enumerate(zip(spans(cu_seqlens_q), spans(cu_seqlens_k), strict=True)):
        own = sequence_options(options, b, rows.stop - rows.start, keys.stop - keys.start)
        sequence = attend(q[:, rows], k[:, keys], v[:, keys], **own)
        out[:, rows], lse[:, rows], added[:, rows] = sequence
    return Evaluation(out, lse, added)


def _attend(q, k, v, **options):
    weighing = weigh(q, k, v, **options)
    survivors = (weighing.weights * weighing.factors)[..., :-1]
    return Evaluation(survivors @ weighing.v, weighing.lse, weighing.added)


def weigh(
    q,
    k,
    v,
    *,
    causal=False,
    window=None,
    q_start=None,
    key_mask=None,
    mask=None,
    bias=None,
    scale=None,
    softcap=None,
    alibi=None,
    sinks=None,
    score_mod=None,
    dropout=0.0,
    kept=None,
):
    """The weights of attention over arrays of (..., H, L, D)."""
    *batch, heads, q_length, _ = q.shape
    kv_heads, k_length = k.shape[-3:-1]
    grid = (*batch, heads, q_length, k_length)

    first = torch.as_tensor(k_length - q_length if q_start is None else q_start).long()
    position = first[..., None, None, None] + torch.arange(q_length)[:, None]
    distance = position - torch.arange(k_length)
    sequence = torch.arange(math.prod(batch)).view(*batch, 1, 1, 1)
    indices = sequence, torch.arange(heads)[:, None, None], position, torch.arange(k_length)
    mask = mask(*indices) if callable(mask) else mask
    # score_mod may make a number of a bias's -inf.
    hiding_bias = bias if score_mod is None else None
    visible = _visible(distance, causal, window, key_mask, mask, hiding_bias).expand(grid)

    # Multiplying by a zero weight would not stop a NaN, so unseen keys are cleared first.
    seen = visible.any(-2).unflatten(-2, (kv_heads, heads // kv_heads)).any(-2)[..., None]
    k, v = (torch.where(seen, x, 0).repeat_interleave(heads // kv_heads, -3) for x in (k, v))

    scores = scale_of(q, scale) * (q @ k.mT)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    terms = biases_of(bias)
    if alibi is not None:
        slopes = torch.as_tensor(alibi, dtype=torch.float64)
        terms.insert(0, -slopes[..., None, None] * distance.abs())
    sizes = q.new_zeros(grid)
    for term in terms:
        scores = scores + term.to(q.dtype)
        sizes = sizes + term.to(q.dtype).abs()
    before_mod = scores.detach(), *indices
    if score_mod is not None:
        scores = ScoreMod.of(score_mod).to(q.dtype)(scores, *indices).to(q.dtype)
        sizes = sizes + (scores - before_mod[0]).abs()
    scores = torch.where(visible, scores, -math.inf)

    # The sink is one more column, with no value. Without sinks it is hidden.
    sink = torch.as_tensor([-math.inf] if sinks is None else sinks, dtype=torch.float64)
    sink = sink.to(q.dtype)[:, None, None].expand(*grid[:-1], 1)
    weights, lse = _softmax(torch.cat([scores, sink], -1))
    sizes = torch.where(weights > 0, torch.cat([sizes, sink.abs()], -1), 0)

    factors = q.new_ones(grid)
    if dropout:
        factors = factors * kept * (1 / (1 - dropout) if dropout < 1 else 0)
    factors = torch.cat([factors, q.new_zeros(sink.shape)], -1)
    added = (weights * sizes).sum(-1).detach()
    return Weighing(k, v, sink, weights, factors, lse, added, before_mod)


def _visible(distance, causal, window, key_mask, mask, bias):
    """Which pairs no option hides; `distance` is the query's position minus the key's."""
    visible = torch.ones_like(distance, dtype=torch.bool)
    left, right = window or (None, None)
    if causal:
        visible = visible & (distance >= 0)
    if left is not None:
        visible = visible & (distance <= left)
    if right is not None:
        visible = visible & (-distance <= right)
    if key_mask is not None:
        visible = visible & key_mask.bool()[..., None, None, :]
    if mask is not None:
        visible = visible & mask
    for array in biases_of(bias):
        visible = visible & (array != -math.inf)
    return visible


def _softmax(scores):
    """Weights and lse. A row that is all -inf has zero weights and an lse of -inf."""
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = torch.where(empty, 0, scores)
    weights = torch.where(empty, 0, scores.softmax(-1))
    return weights, torch.where(empty[..., 0], -math.inf, scores.logsumexp(-1))
