"""Cuts a call into sequences, and those into chunks of queries, and gives a chunk's logits.

Here every array has its heads before its tokens. Only a chunk's scores exist at any one time.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rapt import _native
from rapt._arrays.torch import inputs
from rapt._calls import Call
from rapt._errors import TableIndexError
from rapt._torch.shapes import sum_type
from rapt._torch.unfused import dropout
from rapt._torch.unfused.functions import Function, Value
from rapt._trace.evaluate import evaluate

ALL = slice(None)
# The scores of one chunk: few enough for a processor's cache, or enough to fill an accelerator.
HOST_SCORES, DEVICE_SCORES = 1 << 21, 1 << 25
# Fewer rows would starve the products, and more would waste work beside a band's edges.
LEAST_ROWS, MOST_ROWS = 32, 512
_OPEN = 2**60  # A side of a window that no position reaches.

Picks = slice | Tensor


def heads_first(call: Call, x: Tensor) -> Tensor:
    return x if call.get("layout") == "bhsd" else x.transpose(-3, -2)


def placed(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """It is converted first, since the device may lack the type of an array on the host."""
    return x.to(dtype or x.dtype).to(device)


class Part:
    """One of a packed or cached call's sequences, or all those of a dense call."""

    def __init__(
        self, call: Call, host: Call | None, number: int | None, queries: Any, keys: Any,
        cached: Sequence[Tensor] = (),
    ) -> None:  # fmt: skip
        """`queries` and `keys` index its share of an array. Without `host`, no value is read."""
        self.call, self.host, self.number, self.queries, self.keys = (
            call,
            host,
            number,
            queries,
            keys,
        )
        self.q = self.of_queries(call["q"])
        self.k, self.v = cached or [
            self.of_keys(x) for x in (call["k"], call["v" if "v" in call else "k"])
        ]
        self.device, self.dtype = self.q.device, sum_type(self.q)
        *self.batch, self.heads, self.rows, channels = self.q.shape
        self.columns = self.k.shape[-2]

        known = host or call
        self.scale = call.get("scale", channels**-0.5)
        if "_scale_array" in call:
            self.scale = float(host["_scale_array"]) if host else call["_scale_array"]
        left, right = call.get("window", (None, None))
        self.left, self.right = [
            None if side is None or (isinstance(side, int) and side >= _OPEN) else side
            for side in (left, 0 if call.get("causal") else right)
        ]
        self.start = known.get("q_start", self.columns - self.rows)
        self.least_start = self.most_start = self.start
        if isinstance(self.start, Tensor):
            starts = self.own(self.start.long()) if self.start.ndim else self.start.long()
            if host:
                self.least_start, self.most_start = int(starts.min()), int(starts.max())
            self.start = starts.to(self.device)[..., None, None, None]

        self.b = (self.range(math.prod(self.batch)) + (number or 0)).view(*self.batch, 1, 1, 1)
        self.h = self.range(self.heads).view(-1, 1, 1)
        self.sinks = placed(call["sinks"], self.device, self.dtype) if "sinks" in call else None
        has_float64 = self.dtype == torch.float64 or (host and self.device.type in ("cpu", "cuda"))
        self._widest = torch.float64 if has_float64 else torch.float32
        self.score_mod, self.tables = self._function(call.get("_score_text"), call, "_score_tables")
        self.mask_mod, self.mask_tables = self._function(*_mask_of(call, known), "_mask_tables")

    def _function(
        self, text: str | None, call: Call, key: str
    ) -> tuple[Function | None, list[Tensor]]:
        function = None if text is None else Function(text, self.device, self._widest)
        return function, [self.table(x) for x in call.get(key, ())]

    def table(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return placed(x, self.device, self._widest if x.itemsize == 8 else torch.float32)
        # PyTorch cannot index the wide unsigned types.
        return placed(x, self.device, None if x.dtype.is_signed or x.itemsize == 1 else torch.int64)

    def range(self, *bounds: Any) -> Tensor:
        return torch.arange(*bounds, device=self.device)

    def own(self, x: Tensor) -> Tensor:
        """Its share of an array that begins with the batch axes."""
        return x if self.number is None else x[self.number if len(x) > 1 else 0]

    def of_queries(self, x: Tensor) -> Tensor:
        return heads_first(self.call, x)[self.queries]

    def of_keys(self, x: Tensor) -> Tensor:
        return heads_first(self.call, x)[self.keys]

    def of_rows(self, x: Tensor) -> Tensor:
        """Its share of an array that is shaped as the lse, with one more axis."""
        return x[..., None][self.queries]

    def chunks(self, chosen: Tensor | None = None, heads: slice = ALL) -> Iterator["Chunk"]:
        """Of all the rows, or of those that a tensor on the host lists. They come in order."""
        self.k, self.v = self.k.to(self.dtype), self.v.to(self.dtype)
        width = self.columns
        if self.left is not None and self.right is not None and chosen is None:
            spread = self.most_start - self.least_start
            width = min(width, self.left + self.right + spread + MOST_ROWS)
        scores = HOST_SCORES if self.q.is_cpu else DEVICE_SCORES
        step = scores // max(math.prod(self.batch) * len(self.h[heads]) * width, 1)
        step = min(max(step, LEAST_ROWS), MOST_ROWS)
        for first in range(0, self.rows if chosen is None else len(chosen), step):
            rows: Picks
            if chosen is None:
                low, high = first, min(first + step, self.rows)
                rows = slice(low, high)
            else:
                rows = chosen[first : first + step]
                low, high, rows = int(rows.min()), int(rows.max()) + 1, rows.to(self.device)
            begin = 0 if self.left is None else low + self.least_start - self.left
            end = self.columns if self.right is None else high + self.most_start + self.right
            begin, end = (min(max(edge, 0), self.columns) for edge in (begin, end))
            yield Chunk(self, rows, slice(begin, end), heads)


def _mask_of(call: Call, known: Call) -> tuple[str | None, Call]:
    """A block mask is evaluated as the function that it holds."""
    if "_mask_bytes" not in call:
        return call.get("_mask_text"), call
    blocks = _native.BlockMask.view(_native.from_array("mask", known["_mask_bytes"].numpy()))
    if "_mask_sizes" in call:
        return call.get("_mask_text") or blocks.text, call
    tables = [inputs.as_tensor("a table", table.to_dlpack()) for table in blocks.tables]
    return blocks.text, {"_mask_tables": tables}


def _spans(offsets: Tensor) -> list[tuple[slice, slice]]:
    return [(ALL, slice(*ends)) for ends in itertools.pairwise(offsets.tolist())]


def parts_of(call: Call, host: Call) -> Iterator[Part]:
    """Those that have rows."""
    if call["q"].numel() == 0:
        return
    if "kv_lengths" in call:
        lengths, table, first = host["kv_lengths"].tolist(), host.get("page_table"), 0
        spans = _spans(host["cu_seqlens_q"]) if "cu_seqlens_q" in call else range(len(lengths))
        page_size = max(heads_first(call, call["k_cache"]).shape[-2], 1)
        for b, (queries, length) in enumerate(zip(spans, lengths, strict=True)):
            count, pages = -(-length // page_size), None
            if table is not None:
                pages = table[b, :count] if table.ndim == 2 else table[first : first + count]
                pages, first = placed(pages, call["q"].device, torch.int64), first + count
            stored = [_stored(call, side, b, pages, length) for side in "kv"]
            if (part := Part(call, host, b, queries, None, stored)).rows:
                yield part
    elif "_offsets" in call:
        for b, (queries, keys) in enumerate(zip(*map(_spans, host["_offsets"]), strict=True)):
            if (part := Part(call, host, b, queries, keys)).rows:
                yield part
    else:
        yield Part(call, host, None, ..., ...)


def _stored(call: Call, side: str, b: int, pages: Tensor | None, length: int) -> Tensor:
    """The keys or the values that a sequence has in a cache."""

    def gather(cache: Tensor) -> Tensor:
        cache = heads_first(call, cache)
        if pages is None:
            return cache[b, :, :length]
        bits = cache.view(torch.uint8) if cache.itemsize == 1 else cache  # Few can index float8.
        return bits[pages].transpose(0, 1).flatten(1, 2)[:, :length].view(cache.dtype)

    stored, scale, dtype = (
        gather(call[f"{side}_cache"]),
        call.get(f"{side}_scale"),
        sum_type(call["q"]),
    )
    if scale is None:
        return stored
    scale = placed(scale, stored.device, dtype)
    return stored.to(dtype) * (
        gather(scale[..., None]) if scale.ndim == 3 else scale.view(-1, 1, 1)
    )


class Chunk:
    """Some rows of a part, and the keys that any of them sees."""

    def __init__(self, part: Part, rows: Picks, keys: slice, heads: slice = ALL) -> None:
        call, self.part, self.rows, self.heads = part.call, part, rows, heads
        self.keys: Picks = keys
        i = rows if isinstance(rows, Tensor) else part.range(rows.start, rows.stop)
        self.h, self.p, self.j = (
            part.h[heads],
            i[:, None] + part.start,
            part.range(keys.start, keys.stop),
        )

        in_band = [self.j >= self.p - part.left] if part.left is not None else []
        in_band += [self.j <= self.p + part.right] if part.right is not None else []
        masks = [self.cut(call["mask"]).to(part.device)] if "mask" in call else []
        if "key_mask" in call:
            masks.append(
                placed(self.cut(call["key_mask"][..., None, None, :]), part.device, torch.bool)
            )
        if "new_token_mask" in call:
            among_new = self.j - (part.columns - part.rows)
            new = self.rows_of(call["new_token_mask"]).to(part.device)
            masks.append(new[..., among_new.clamp(0, new.shape[-1] - 1)] | (among_new < 0))
        self.mask_fault = None
        if part.mask_mod is not None:
            # C++ has raised any fault that matters, unless this is an export.
            kept, fault, *_ = part.mask_mod(part.mask_tables, part.b, self.h, self.p, self.j)
            masks.append(kept)
            if fault is not None and part.host is None:
                masks[-1], self.mask_fault = kept | fault, fault
        self.visible: Tensor | None = None
        for mask in (*in_band, *masks):
            self.visible = mask if self.visible is None else self.visible & mask
        if masks and self.visible is not None and part.host is not None and len(self.j):
            self._skip_hidden_keys(self.visible, keys.start)

        group = part.heads // part.k.shape[-3]
        self._kv_heads = (
            heads if heads == ALL else slice(heads.start // group, heads.start // group + 1)
        )
        self.q = self.of_rows(part.q)
        self.k, self.v = self.of_keys(part.k), self.of_keys(part.v)

    def _skip_hidden_keys(self, visible: Tensor, first: int) -> None:
        visible = visible.expand(*visible.shape[:-1], len(self.j))
        wanted = visible.reshape(-1, len(self.j)).any(0).nonzero()[:, 0]
        if len(wanted) < len(self.j):
            self.visible, self.j = visible[..., wanted], wanted + first
            self.keys = self.j

    def of_rows(self, x: Tensor) -> Tensor:
        return x[..., self.heads, :, :][..., self.rows, :].to(self.part.dtype)

    def of_keys(self, x: Tensor) -> Tensor:
        return x[..., self._kv_heads, :, :][..., self.keys, :].to(self.part.dtype)

    def rows_of(self, x: Tensor) -> Tensor:
        """Its rows of a mask or a bias."""
        x = x[None] if x.ndim == 2 else self.part.own(x)
        x = x[..., self.heads, :, :] if x.shape[-3] != 1 else x
        return x[..., _beside(self.rows, x), :] if x.shape[-2] != 1 else x

    def columns_of(self, x: Tensor) -> Picks:
        return _beside(self.keys, x) if x.shape[-1] != 1 else ALL

    def cut(self, x: Tensor) -> Tensor:
        return self.rows_of(x)[..., self.columns_of(x)]

    def cut_bias(self, x: Tensor) -> Tensor:
        x, dtype = self.cut(x), self.part.dtype
        if x.itemsize > dtype.itemsize:
            # What is finite stays so, or it would hide its key.
            x = torch.where(x.isinf(), x, x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
        return placed(x, self.part.device, dtype)

    def terms(self) -> list[Tensor]:
        """What the logits are a differentiable function of: q·k, the biases and the tables."""
        biases = map(self.cut_bias, self.part.call.get("bias", ()))
        return [dots(self.q, self.k), *biases, *self.part.tables]

    def logits(self, terms: Sequence[Tensor]) -> Tensor:
        part, call, count = self.part, self.part.call, len(self.part.call.get("bias", ()))
        z = terms[0] * part.scale
        if "softcap" in call:
            z = (z / call["softcap"]).tanh() * call["softcap"]
        if "alibi" in call:
            slopes = placed(call["alibi"], part.device, part.dtype)
            slopes = (slopes if slopes.ndim == 1 else part.own(slopes))[..., self.heads, None, None]
            z = z - slopes * (self.j - self.p).abs().to(part.dtype)
        for bias in terms[1 : 1 + count]:
            z = z + bias
        for bias in terms[1 : 1 + count]:
            z = torch.where(bias == -math.inf, -math.inf, z)  # It hides even a NaN.
        if part.score_mod is not None:
            answer = part.score_mod(terms[1 + count :], z, part.b, self.h, self.p, self.j)
            z = self._unless_faulty(answer, z, part.score_mod.text)
        if self.mask_fault is not None:
            z = torch.where(self.mask_fault, math.nan, z)
        return z if self.visible is None else torch.where(self.visible, z, -math.inf)

    def _unless_faulty(self, answer: Value, scores: Tensor, text: str) -> Tensor:
        z, fault, part = answer.tensor.to(scores.dtype).expand_as(scores), answer.fault, self.part
        if fault is None:
            return z
        if part.host is None:
            return torch.where(fault, math.nan, z)  # An exported graph can raise nothing.
        if (fault := fault if self.visible is None else fault & self.visible).any():
            for place in fault.expand_as(z).nonzero()[:1].tolist():
                arguments = scores.detach(), part.b, self.h, self.p, self.j
                point = [x.expand_as(z)[tuple(place)].cpu().numpy() for x in arguments]
                # C++ meets the same fault at that point, and has the words for it.
                evaluate(text, [x.detach() for x in part.call.get("_score_tables", ())], point)
                raise TableIndexError("score_mod read a table out of range, or divided by zero")
        return z

    def softmax(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The weights before their division, each row's maximum, and its sum with the sink."""
        sinks = self.part.sinks
        top = z.amax(-1, keepdim=True) if z.shape[-1] else z.new_full((*z.shape[:-1], 1), -math.inf)
        if sinks is not None:
            sinks = sinks[self.heads, None, None]
            top = torch.maximum(top, sinks)
        base = torch.where(top == -math.inf, 0, top)
        weights = (z - base).exp_()
        total = weights.sum(-1, keepdim=True)
        return weights, top, total if sinks is None else total + (sinks - base).exp()

    def survival(self) -> Tensor | None:
        """What dropout multiplies each weight by."""
        host = self.part.host
        if not host or not host.get("dropout"):
            return None
        seed = int(host["seed"] if "seed" in host else host["_seed_array"].long())
        kept = dropout.keeps(host["dropout"], seed, self.part.b, self.h, self.p, self.j)
        return kept.to(self.part.dtype) * (0 if host["dropout"] == 1 else 1 / (1 - host["dropout"]))


def _beside(picks: Picks, x: Tensor) -> Picks:
    return picks.to(x.device) if isinstance(picks, Tensor) else picks


def grouped(x: Tensor, like: Tensor) -> Tensor:
    """Joins the rows of the heads that share each KV head of `like`."""
    return torch.unflatten(x, -3, (like.shape[-3], x.shape[-3] // like.shape[-3])).flatten(-3, -2)


def _ungrouped(x: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(x, -2, (like.shape[-3] // x.shape[-3], like.shape[-2])).flatten(-4, -3)


def dots(of_rows: Tensor, of_keys: Tensor) -> Tensor:
    return _ungrouped(grouped(of_rows, of_keys) @ of_keys.mT, of_rows)


def is_finite(*tensors: Tensor) -> bool:
    """It may say no of large numbers too. The host waits for the answer."""
    return bool(torch.stack([x.sum(dtype=sum_type(x)) for x in tensors]).isfinite().all())


def _product(weights: Tensor, x: Tensor, seen: Tensor | None) -> Tensor:
    """A weight of 0 does not stop a NaN. So with `seen`, what is not finite is counted apart."""
    if seen is None:
        return weights @ x
    is_odd = ~x.isfinite()
    count = seen.to(x.dtype) @ is_odd.to(x.dtype)
    signs = weights.sign() @ torch.where(x.isinf(), x.sign(), 0)
    odd = torch.where(signs.abs() == count, signs * math.inf, math.nan)
    return weights @ torch.where(is_odd, 0, x) + torch.where(count == 0, 0, odd)


def over_keys(weights: Tensor, of_keys: Tensor, seen: Tensor | None) -> Tensor:
    """Each row's weighted sum. The weights are 0 where `seen` is false."""
    seen = None if seen is None else grouped(seen, of_keys)
    return _ungrouped(_product(grouped(weights, of_keys), of_keys, seen), weights)


def over_rows(weights: Tensor, of_rows: Tensor, seen: Tensor | None, k: Tensor) -> Tensor:
    """Each key's weighted sum, over all the heads that share it."""
    seen = None if seen is None else grouped(seen, k).mT
    return _product(grouped(weights, k).mT, grouped(of_rows, k), seen)
