"""One call through each entry point, for the tests that repeat, starve or crowd them."""

import contextlib
import pickle

import numpy as np
import torch

import rapt


def workloads(length, dim):
    """Functions by name. Each gives the same array at every call."""
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, length, 2, dim), np.float32)
    tensors = [torch.from_numpy(x) for x in (q, k, v)]
    documents, offsets = np.arange(length) // 7, [0, 3, length]
    slopes = rapt.table(np.float32([0.5, 0.25]))
    blocks = rapt.block_mask(rapt.masks.documents(documents), length, length)
    band = {"window": (9, 0)}

    def functions():
        mask = rapt.masks.documents(documents)
        return rapt.attention(q, k, v, mask=mask, score_mod=lambda s, b, h, p, j: s * slopes[h])

    def training():
        inputs = [x.detach().requires_grad_() for x in tensors]
        out = rapt.attention(*inputs, **band, dropout=0.1, seed=1)
        return torch.autograd.grad(out, inputs, tensors[0])[1]

    def merged():
        out, lse = rapt.attention(q, k, v, **band, return_lse=True)
        return rapt.merge([out, out], [lse, lse])[0]

    def paged():
        cache = rapt.PagedCache(
            layers=1, kv_heads=2, head_size=dim, pages=length // 16 + 1, dtype=np.float32
        )
        step = cache.reserve({cache.add(): length})
        step.write(0, k[0], v[0])
        return step.attend(0, q[0], **band)

    def saved_mask():
        mask = rapt.block_mask(rapt.masks.documents(documents), length, length)
        return rapt.attention(q, k, v, mask=pickle.loads(pickle.dumps(mask)))

    def refused():
        with contextlib.suppress(rapt.ArgumentError):
            rapt.attention(tensors[0], tensors[1][..., :1], tensors[2])
        return q

    return {
        "numpy": lambda: rapt.attention(q, k, v, mask=blocks),
        "torch": lambda: rapt.attention(tensors[0][:, :1], *tensors[1:]),
        "packed": lambda: rapt.attention_packed(q[0], k[0], v[0], offsets, offsets, **band),
        "functions": functions,
        "training": training,
        "merged": merged,
        "paged": paged,
        "saved mask": saved_mask,
        "weights": lambda: rapt.weights(q, k, rows=[0, -1, 2], causal=True),
        "key weights": lambda: rapt.key_weights(q, k, **band),
        "refused": refused,
    }
