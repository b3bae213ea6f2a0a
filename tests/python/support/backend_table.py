"""The manual's table of options against back ends, with a small call for each of its entries."""

import functools

import torch

import rapt
from support.manual import DOCS, spans_in

_HEADINGS, *_ROWS = DOCS["backends.md"].table("What each one runs")

# By back end and then by entry: "yes" or "no".
CLAIMS = {
    backend: {entry.strip("`"): row[column] for row in _ROWS for entry in row[0].split(", ")}
    for column, heading in enumerate(_HEADINGS)
    for backend in spans_in(heading)
}


def calls_on(device):
    """Each entry's call, which gives an array or several. All but a few are in bfloat16."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def integers(*values):
        return torch.tensor(values, device=device)

    q, k, v = normal(2, 5, 4, 16), normal(2, 9, 2, 16), normal(2, 9, 2, 16)
    numbers, flags = normal(5, 9, dtype=torch.float32), normal(5, 9) > 0
    odd, wide, widest = normal(1, 5, 2, 20), normal(1, 5, 2, 256), normal(1, 5, 2, 1024)
    lengths = integers(9, 7)

    def dense(*arrays, **options):
        return functools.partial(rapt.attention, *(arrays or (q, k, v)), **options)

    def cached(q=q, k=k, v=v, **options):
        return lambda: rapt.attention_cached(q, k, v, lengths, **options)

    def as_type(dtype):
        return q.to(dtype), k.to(dtype), v.to(dtype)

    def rule(b, h, p, j):
        return (p + j) % 3 > 0

    def gradients():
        inputs = [x.clone().requires_grad_() for x in (q, k, v, numbers, numbers[0, :4])]
        out = rapt.attention(*inputs[:3], bias=inputs[3], sinks=inputs[4])
        return torch.autograd.grad(out, inputs, q)

    def tangents():
        def gradient(x):
            return torch.func.vjp(lambda y: rapt.attention(y, k, v), x)[1](q)[0]

        return torch.func.jvp(gradient, (q,), (q,))

    def merged():
        parts = [rapt.attention(q, *keys, return_lse=True) for keys in ((k, v), (v, k))]
        return rapt.merge(*zip(*parts, strict=True))

    def in_8_bits(dtype):
        return cached(q, (20 * k).to(dtype), (20 * v).to(dtype), k_scale=0.05, v_scale=0.05)

    def packed():
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        return rapt.attention_packed(*tokens, integers(0, 3, 10), integers(0, 8, 18))

    return {
        "causal": dense(causal=True),
        "window": dense(window=(2, 1)),
        "q_start": dense(causal=True, q_start=0),
        "key_mask": dense(key_mask=flags[:2]),
        "mask": lambda: [dense(mask=mask)() for mask in (flags, rule, rapt.block_mask(rule, 9, 9))],
        "scale": dense(scale=0.1),
        "softcap": dense(softcap=0.5),
        "alibi": dense(alibi=numbers[0, :4]),
        "bias": dense(bias=numbers),
        "sinks": dense(sinks=numbers[0, :4]),
        "score_mod": dense(score_mod=lambda score, b, h, p, j: score + numbers[h, j]),
        "dropout": dense(dropout=0.5, seed=1),
        "seed": dense(dropout=0.5, seed=2),
        "layout": dense(*(x.transpose(1, 2) for x in (q, k, v)), layout="bhsd"),
        "return_lse": dense(return_lse=True),
        "out": dense(out=torch.empty_like(q, dtype=torch.float32)),
        "Gradients": gradients,
        "Tangents and second derivatives": tangents,
        "attention_packed": packed,
        "attention_cached": cached(),
        "page_table": cached(page_table=integers([1], [0])),
        "cu_seqlens_q": cached(q.flatten(0, 1), cu_seqlens_q=integers(0, 6, 10)),
        "new_token_mask": cached(new_token_mask=flags[:, :5]),
        "k_scale": cached(k_scale=0.5),
        "v_scale": cached(v_scale=0.5),
        "int8 and float8 caches": lambda: [
            in_8_bits(dtype)() for dtype in (torch.int8, torch.float8_e4m3fn)
        ],
        "weights": lambda: rapt.weights(q, k, rows=[0, -1]),
        "key_weights": lambda: rapt.key_weights(q, k),
        "merge": merged,
        "bfloat16": dense(),
        "float16": dense(*as_type(torch.float16)),
        "float32": dense(*as_type(torch.float32)),
        "A float32 q over 16-bit k and v": dense(q.float(), k, v),
        # Other devices may lack the type.
        "float64": dense(*as_type(torch.float64)) if q.is_cpu or q.is_cuda else None,
        "Head sizes that are multiples of 8 up to 256": dense(wide, wide, wide),
        "Head sizes that are not multiples of 8": dense(odd, odd, odd),
        "Head sizes up to 1,024": dense(widest, widest, widest),
        "Any strides and alignment": dense(q[..., 1::2], k[..., 1::2], v),
    }
