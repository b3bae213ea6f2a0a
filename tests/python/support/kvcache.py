"""Calls of flash_attn_with_kvcache, and its definition, one sequence at a time in float64."""

import math

import torch

from rapt.compat.flash_attn import flash_attn_with_kvcache
from support.flash_attn import one_sequence

ANGLES = torch.arange(13.0, dtype=torch.float64)[:, None] * torch.tensor([1.0, 0.3, 0.1])
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
TABLE = torch.tensor([[7, 1, -1], [0, 5, 2], [3, -1, -1]], dtype=torch.int32)
SCORES = {
    "softmax_scale": 0.7,
    "softcap": 2.0,
    "alibi_slopes": torch.rand(3, 4, generator=torch.Generator()),
}
PADDING = torch.tensor([2, 9, 0])
CASES = {
    "append": {},
    "no append": {"k": None, "v": None, "causal": True},
    "the whole cache": {"k": None, "v": None, "cache_seqlens": None},
    "one length": {"cache_seqlens": 5, "causal": True, "num_splits": 4},
    "rows": {"cache_batch_idx": torch.tensor([4, 0, 2], dtype=torch.int32), "causal": True},
    "left padding": {"cache_leftpad": PADDING, "causal": True, **SCORES, **ROTARY},
    "rotary without an order": ROTARY,
    "rotary halves in a window": {"window_size": (2, -1), "rotary_interleaved": False, **ROTARY},
    "pages": {"block_table": TABLE, "causal": True, **ROTARY},
    "pages, rows and padding": {
        "block_table": TABLE.flip(0),
        "cache_batch_idx": torch.tensor([2, 1, 0]),
        "cache_leftpad": PADDING,
        "window_size": (3, 1),
    },
}

REFUSALS = {
    "v": {"v": None},
    "cache_seqlens": {"cache_seqlens": torch.tensor([4, -1, 0])},
    "cache_batch_idx": {"cache_batch_idx": torch.tensor([0, 1, 5])},
    "cache_leftpad": {"cache_leftpad": torch.tensor([7, 0, 0])},
    "rotary_cos": {name: table[:11] for name, table in ROTARY.items()},
    "rotary_sin": {"rotary_cos": ANGLES},
    "k": {"k": None, "v": None, **ROTARY},
    "page_table": {"block_table": TABLE.where(TABLE != 7, 8)},
    "slots": {"cache_batch_idx": torch.tensor([1, 1, 0]), "cache_seqlens": 3},
    "q": {"q": torch.zeros(3, 1, 3, 8).double()},
    "softcap": {"softcap": math.inf},
}


def arguments_for(case):
    rows = (8, 4) if "block_table" in case else (5, 12)
    shapes = {"q": (3, 3, 4, 8), "k": (3, 2, 2, 8), "v": (3, 2, 2, 5)}
    shapes |= {"k_cache": (*rows, 2, 8), "v_cache": (*rows, 2, 5)}
    arrays = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    return arrays | {"cache_seqlens": torch.tensor([4, 10, 0], dtype=torch.int32)} | case


def rotated(x, positions, interleaved):
    """Each pair of channels, as a complex number, turns by its angle."""
    first, second = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    turned = torch.complex(x[..., first], x[..., second]) * (1j * ANGLES[positions, None]).exp()
    x = x.clone()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def definition(arguments):
    """The output, the lse, and the caches afterwards."""
    get = arguments.get
    k_cache, v_cache = get("k_cache").clone(), get("v_cache").clone()
    options = {name: get(name) for name in arguments.keys() & {*SCORES, "causal", "window_size"}}
    results = []
    for b, q in enumerate(get("q")):
        row = int(get("cache_batch_idx", range(3))[b])
        pages = get("block_table")[row].tolist() if "block_table" in arguments else [row]
        slots = [(page, slot) for page in pages for slot in range(k_cache.shape[1])]
        filled = len(slots) if get("cache_seqlens") is None else get("cache_seqlens")
        filled = int(torch.as_tensor(filled).expand(3)[b])
        k, v = ([] if get(name) is None else get(name)[b] for name in "kv")
        if "rotary_cos" in arguments:
            is_ordered = get("causal") or "window_size" in arguments
            positions = [filled + (t if is_ordered else 0) for t in range(len(q))]
            q = rotated(q, positions, get("rotary_interleaved", True))
            k = rotated(k, filled + torch.arange(len(k)), get("rotary_interleaved", True))
        for t in range(len(k)):
            k_cache[slots[filled + t]], v_cache[slots[filled + t]] = k[t], v[t]
        seen = torch.tensor(slots)[int(get("cache_leftpad", [0] * 3)[b]) : filled + len(k)].unbind(
            1
        )
        own = options | (
            {"alibi_slopes": get("alibi_slopes")[b]} if "alibi_slopes" in options else {}
        )
        results.append(one_sequence(q, k_cache[seen], v_cache[seen], **own)[:2])
    return *(torch.stack(column) for column in zip(*results, strict=True)), k_cache, v_cache


def run(arguments, function=flash_attn_with_kvcache):
    out, lse = function(**arguments, return_softmax_lse=True)
    return out, lse, arguments["k_cache"], arguments["v_cache"]
