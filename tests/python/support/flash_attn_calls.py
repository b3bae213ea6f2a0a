"""Seeded calls of every generation of flash-attn, in every storage, with what each must give."""

import math
import random

import torch
from torch.testing import assert_close

from rapt.compat import _varlen, flash_attn_3
from rapt.compat.flash_attn import cute, flash_attn_interface
from support.flash_attn import one_sequence

HEADS, KV_HEADS, CHANNELS, PAGE = 4, 2, 8, 3


def integers(values):
    return torch.tensor(list(values), dtype=torch.int32)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Side:
    """The queries or the keys of a call: a batch or packed, and perhaps partly in use."""

    def __init__(self, pick, sequences, is_packed, may_be_spare=True, may_be_padded=False):
        common = pick.randint(1, 7)
        self.rooms = [pick.randint(0, 7) if is_packed else common for _ in range(sequences)]
        has_spare, has_padding = (x and pick.random() < 0.5 for x in (may_be_spare, may_be_padded))
        self.ends = [pick.randint(0, room) if has_spare else room for room in self.rooms]
        self.starts = [pick.randint(0, end) if has_padding else 0 for end in self.ends]
        self.offsets = integers([0, *self.rooms]).cumsum(0).int() if is_packed else None
        self.used = integers(self.ends) if has_spare else None
        self.padding = integers(self.starts) if has_padding else None
        self.shape = (sum(self.rooms),) if is_packed else (sequences, common)

    def normal(self, heads, channels):
        return normal(*self.shape, heads, channels)

    def in_use(self, tensor):
        whole = tensor.flatten(0, len(self.shape) - 1).split(self.rooms)
        return [x[start:end] for x, start, end in zip(whole, self.starts, self.ends, strict=True)]

    def filled(self, parts):
        """`in_use` undone, with zeros."""
        rooms = zip(parts, self.rooms, strict=True)
        padded = [torch.cat((x, x.new_zeros(room - len(x), *x.shape[1:]))) for x, room in rooms]
        return torch.cat(padded).unflatten(0, self.shape)


def scoring(pick):
    return {
        "softmax_scale": pick.choice([None, 0.3]),
        "causal": pick.random() < 0.5,
        "window_size": pick.choice([(-1, -1), (-1, -1), (2, 1), (1, -1), (-1, 0)]),
        "softcap": pick.choice([0.0, 1.5]),
    }


def expected(queries, q, keys, values, qv=None, alibi_slopes=None, **options):
    """The output, and each sequence's lse as (tokens, heads), with +inf in empty rows."""
    extras = [None] * len(keys) if qv is None else queries.in_use(qv)
    slopes = [None] * len(keys) if alibi_slopes is None else alibi_slopes
    results = [
        one_sequence(*qkv, qv=extra, alibi_slopes=slope, **options)
        for *qkv, extra, slope in zip(queries.in_use(q), keys, values, extras, slopes, strict=True)
    ]
    return queries.filled([out for out, _, _ in results]), [lse.T for _, lse, _ in results]


def check_results(queries, out, lse, wanted, empty):
    assert_close(out, wanted[0])
    assert_close(queries.in_use(lse.mT), [x.masked_fill(x.isinf(), empty) for x in wanted[1]])


def check_attention(generation, seed, wrap=lambda function: function):
    """Both passes, by autograd and by the generation's private functions."""
    pick, sequences = random.Random(seed), seed % 3 + 1
    torch.manual_seed(seed)
    is_late = generation in (3, 4)
    is_packed = [not is_late or pick.random() < 0.6 for _ in "qk"]
    queries = Side(pick, sequences, is_packed[0], is_late)
    keys = Side(pick, sequences, is_packed[1], may_be_padded=generation in (2, 3))
    width = pick.choice([CHANNELS, 5])
    q, k = queries.normal(HEADS, CHANNELS), keys.normal(KV_HEADS, CHANNELS)
    v, options, extras = keys.normal(KV_HEADS, width), scoring(pick), {}
    if is_late and pick.random() < 0.3:
        extras["qv"] = queries.normal(HEADS, width)
    if generation == 4 and pick.random() < 0.5:
        extras["learnable_sink"] = normal(HEADS)
    leaves = [x.requires_grad_() for x in (q, k, v, *extras.values())]
    if generation == 3 and pick.random() < 0.3:
        extras["attention_chunk"] = pick.randint(1, 4)
    if generation == 2 and pick.random() < 0.5:
        extras["alibi_slopes"] = normal(sequences, HEADS).abs()
    if generation == "torch":
        options |= {"causal": False, "softcap": 0.0}
    wanted = expected(queries, q, keys.in_use(k), keys.in_use(v), **options, **extras)

    scale, causal, window, softcap = options.values()
    offsets, used = (queries.offsets, keys.offsets), (queries.used, keys.used)
    if generation == 2:
        out, lse, _, _ = wrap(flash_attn_interface._flash_attn_varlen_forward)(
            q, k, v, *offsets, 7, 7, 0.0, scale, causal, *window, softcap,
            extras.get("alibi_slopes"), False, None, keys.padding, keys.used,
        )  # fmt: skip
    elif generation == 3 and keys.padding is not None:
        out, lse, _, _ = wrap(flash_attn_3.flash_attn_interface._flash_attn_forward)(
            q, k, v, None, None, extras.get("qv"), None, *offsets, None, *used, 7, 7, None, None,
            keys.padding, *[None] * 6, scale, causal, *window, extras.get("attention_chunk", 0),
            softcap,
        )  # fmt: skip
    elif generation == 3:
        out, lse = wrap(flash_attn_3.flash_attn_varlen_func)(
            q, k, v, *offsets, 7, 7, *used, **options, **extras, return_attn_probs=True
        )
    elif generation == 4:
        out, lse = wrap(cute.flash_attn_varlen_func)(
            q, k, v, extras.get("qv"), *offsets, 7, 7, None, *used, None, None, scale, causal,
            window, extras.get("learnable_sink"), softcap,
        )  # fmt: skip
        lse = lse.mT if "qv" in extras else lse
    else:
        out, lse = wrap(_varlen.varlen_attn)(
            q, k, v, *offsets, 7, 7, return_aux=WithLse, scale=scale, window_size=window,
            enable_gqa=True, seqused_k=keys.used,
        )  # fmt: skip
    check_results(queries, out, lse, wanted, -math.inf if is_late else math.inf)

    dout, dlse = normal(*out.shape), normal(*queries.shape, HEADS) * (generation == 4)
    dlse = queries.filled(queries.in_use(dlse))

    def gradients_of(out, lses):
        total = (out * dout).sum() + (queries.filled(lses).nan_to_num(0, 0, 0) * dlse).sum()
        return torch.autograd.grad(total, leaves)

    gradients = gradients_of(*wanted)
    assert_close(gradients_of(out, queries.in_use(lse.mT)), gradients)

    if "qv" in extras or "attention_chunk" in extras or keys.padding is not None:
        return  # No private backward pass takes these.
    q, k, v, out, lse = (x.detach() for x in (q, k, v, out, lse))
    found = [torch.full_like(x, math.nan) for x in (q, k, v)]
    if generation == 2 and keys.used is None:
        products = wrap(flash_attn_interface._flash_attn_varlen_backward)(
            dout, q, k, v, out, lse, *found, *offsets, 7, 7, 0.0, scale, causal, *window, softcap,
            extras.get("alibi_slopes"), False,
        )  # fmt: skip
        assert_close(products, (dout * out).sum(-1).T)
    elif generation == 3:
        wrap(flash_attn_3.flash_attn_interface._flash_attn_backward)(
            dout, q, k, v, out, lse, *offsets, *used, 7, 7, *found, scale, causal, *window, softcap
        )
    elif generation == 4:
        found = wrap(cute.interface._flash_attn_bwd)(
            q, k, v, out, dout, lse, scale, causal, softcap, *window, cu_seqlens_q=offsets[0],
            cu_seqlens_k=offsets[1], seqused_q=used[0], seqused_k=used[1], dlse=dlse.mT, **extras,
        )  # fmt: skip
    else:
        return
    assert_close(tuple(found), gradients)


class WithLse:
    lse = True


def rotated(x, positions, angles):
    """Pairs the first channels (2m, 2m + 1), as complex numbers."""
    width = 2 * angles.shape[1]
    pairs = torch.complex(x[..., 0:width:2], x[..., 1:width:2])
    turned = pairs * torch.exp(1j * angles[positions])[:, None]
    return torch.cat((torch.view_as_real(turned).flatten(-2), x[..., width:]), -1)


def check_cache(seed, wrap=lambda function: function):
    """A step of FlashAttention 3, and the same attention by the private function and by 4."""
    pick, sequences = random.Random(seed), seed % 3 + 1
    torch.manual_seed(seed)

    def sometimes(value):
        return value if pick.random() < 0.4 else None

    queries, new = (Side(pick, sequences, pick.random() < 0.4, False) for _ in "qk")
    rows = sometimes(torch.randperm(sequences + 1)[:sequences].int())
    count = sequences + (rows is not None)
    table = sometimes(torch.randperm(count * 5).view(count, 5).int())
    latent = normal(*((count, 5 * PAGE) if table is None else (count * 5, PAGE)), KV_HEADS, 13)
    v_cache, k_cache = (x if seed % 2 else x.clone() for x in latent.split((5, CHANNELS), -1))
    filled = [pick.randint(0, 8) for _ in range(sequences)]
    padding = sometimes(integers(pick.randint(0, n) for n in filled))
    q, k, v = (
        queries.normal(HEADS, CHANNELS),
        new.normal(KV_HEADS, CHANNELS),
        new.normal(KV_HEADS, 5),
    )
    angles = sometimes(normal(20, 3))
    starts = None if angles is None else sometimes(integers(pick.randint(0, 9) for _ in filled))
    options = scoring(pick) | {"qv": sometimes(queries.normal(HEADS, 5))}
    chunk = sometimes(3) or 0

    def of_sequences(cache):
        whole = cache if table is None else cache[table].flatten(1, 2)
        return whole.clone() if rows is None else whole[rows]

    turned_q, turned_k = queries.in_use(q), new.in_use(k)
    is_ordered = options["causal"] or options["window_size"] != (-1, -1) or chunk > 0
    for b, start in enumerate(() if angles is None else filled if starts is None else starts):
        turned_q[b] = rotated(
            turned_q[b], start + is_ordered * torch.arange(queries.rooms[b]), angles
        )
        turned_k[b] = rotated(turned_k[b], start + torch.arange(new.rooms[b]), angles)
    stored, seen = [of_sequences(k_cache), of_sequences(v_cache)], ([], [])
    lengths = integers(filled) + integers(new.rooms)
    for cache, tokens, visible in zip(stored, (turned_k, new.in_use(v)), seen, strict=True):
        for b, own in enumerate(tokens):
            cache[b, filled[b] : lengths[b]] = own
            visible.append(cache[b, 0 if padding is None else padding[b] : lengths[b]])
    turned_q = queries.filled(turned_q)

    tables = (None, None) if angles is None else (angles.cos(), angles.sin())
    out, lse, _, _ = wrap(flash_attn_3.flash_attn_with_kvcache)(
        q, k_cache, v_cache, k, v, options["qv"], *tables, integers(filled), rows, padding, table,
        queries.offsets, new.offsets, 7, starts, None, None, None, options["softmax_scale"],
        options["causal"], options["window_size"], chunk, options["softcap"],
        return_softmax_lse=True,
    )  # fmt: skip
    wanted = expected(queries, turned_q, *seen, **options, attention_chunk=chunk)
    check_results(queries, out, lse, wanted, -math.inf)
    assert_close([of_sequences(k_cache), of_sequences(v_cache)], stored)

    queries.ends = [pick.randint(0, room) for room in queries.rooms]
    common = {"cu_seqlens_q": queries.offsets, "seqused_q": integers(queries.ends)}
    common |= {"seqused_k": lengths, "page_table": table, **options}
    out, lse, _, _ = wrap(flash_attn_3.flash_attn_interface._flash_attn_forward)(
        turned_q, k_cache, v_cache, kv_batch_idx=rows, leftpad_k=padding, attention_chunk=chunk,
        **common,
    )  # fmt: skip
    wanted = expected(queries, turned_q, *seen, **options, attention_chunk=chunk)
    check_results(queries, out, lse, wanted, -math.inf)
    if rows is None and padding is None and not chunk:
        out, lse = wrap(cute.flash_attn_varlen_func)(turned_q, k_cache, v_cache, **common)
        assert_close(out, wanted[0])
        assert lse is None
