"""One rerouted call of `varlen_attn`: Rapt serves it if it can, and otherwise PyTorch does."""

from typing import Any

from rapt.compat import _varlen
from rapt.compat._reroute import fallback, obstacles


def varlen_attn(pytorchs: fallback.Function, /, *args: Any, **kwargs: Any) -> Any:
    reason = _obstacle(*args, **kwargs)
    return fallback.attend("varlen", _varlen.varlen_attn, pytorchs, reason, args, kwargs)


def varlen_attn_out(pytorchs: fallback.Function, /, *args: Any, **kwargs: Any) -> Any:
    reason = _obstacle(*args[1:], **kwargs)
    return fallback.attend("varlen", _varlen.varlen_attn_out, pytorchs, reason, args, kwargs)


def _obstacle(query: Any, key: Any, value: Any, *_args: Any, **_kwargs: Any) -> str | None:
    return obstacles.of_inputs(query, key, value)
