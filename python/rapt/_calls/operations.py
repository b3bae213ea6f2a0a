"""The operations. src/python/operations.cpp runs each."""

from dataclasses import replace
from typing import Any

from rapt import _native
from rapt._calls.choices import read_choice
from rapt._calls.operation import Operation, Result
from rapt._calls.parameters import Call
from rapt._errors import ArgumentError
from rapt._typing import CacheOptions, Options, ScoreOptions

_FUNCTIONS = (
    "_mask_text", "_mask_tables", "_mask_sizes", "_mask_bytes", "_score_text", "_score_tables",
)  # fmt: skip
_HIDDEN = (*_FUNCTIONS, "_seed_array", "_out_type")
_OPTIONS = (*Options.__annotations__, *_HIDDEN)


def axes_of(call: Call, name: str, array: Any) -> tuple[tuple[int, ...], int, int]:
    """The batch axes of an input, its heads and its tokens."""
    if array.ndim < 3:
        raise ArgumentError(f"{name} has shape {tuple(array.shape)}; expected at least 3 axes")
    *batch, outer, inner, _ = array.shape
    heads, tokens = (outer, inner) if call.get("layout") == "bhsd" else (inner, outer)
    return tuple(batch), heads, tokens


def lse_shape(call: Call, name: str, array: Any) -> tuple[int, ...]:
    batch, heads, tokens = axes_of(call, name, array)
    return (*batch, heads, tokens)


def _attention_results(call: Call) -> list[Result]:
    q, values = call["q"], "v_cache" if "v_cache" in call else "v"
    lse = Result(lse_shape(call, "q", q), q, is_sum=True)
    axes_of(call, values, call[values])
    out = Result((*q.shape[:-1], call[values].shape[-1]), q)
    return [out, lse] if call.get("return_lse") else [out]


def _step_results(call: Call) -> list[Result]:
    return _attention_results({**call, "return_lse": True})


def _weigh(arguments: _native.Arguments) -> Any:
    rows, heads = (read_choice(key, arguments.call.get(key)) for key in ("rows", "heads"))
    return _native.weigh_rows(arguments, rows, heads)


def _weights_results(call: Call) -> list[Result]:
    batch, heads, rows = axes_of(call, "q", call["q"])
    heads = call["heads"].numel() if "heads" in call else heads
    rows = call["rows"].numel() if "rows" in call else rows
    keys = axes_of(call, "k", call["k"])[2]
    return [Result((*batch, heads, rows, keys), call["q"], is_sum=True)]


def _key_weights_results(call: Call) -> list[Result]:
    batch = axes_of(call, "q", call["q"])[0]
    return [Result((*batch, *axes_of(call, "k", call["k"])[1:]), call["q"], is_sum=True)]


def _merge_results(call: Call) -> list[Result]:
    first = call["outputs"][0]
    rows = lse_shape(call, "outputs[0]", first)
    return [Result(tuple(first.shape), first), Result(rows, call["lses"][0], is_sum=True)]


def _merge(arguments: _native.Arguments) -> Any:
    call = arguments.call
    return _native.merge(arguments, lse_shape(call, "outputs[0]", call["outputs"][0]))


ATTEND = Operation(
    "forward",
    ("q", "k", "v"),
    (
        *_OPTIONS,
        "return_lse",
        "_scale_array",
        "_offsets",
        "_transposed",
        "_first_key",
        "_blocks",
        "_lse",
        "_statistics",
    ),
    _native.attend,
    _attention_results,
    derivative="given",
    casts=("q", "k", "v"),
)
# The backward pass on its own. Autograd's has the forward pass's statistics, and more gradients.
DIFFERENTIATE = Operation(
    "differentiate",
    ("q", "k", "v", "_grad_out", "_result", "_lse"),
    (*ScoreOptions.__annotations__, *_FUNCTIONS, "_seed_array", "_offsets", "_grad_lse"),
    _native.differentiate_from_lse,
    lambda call: [Result(tuple(call[key].shape), call[key]) for key in "qkv"],
    derivative="deferred",
    casts=("q", "k", "v"),
)
ATTEND_CACHED = Operation(
    "attend_cached",
    ("q", "k_cache", "v_cache", "kv_lengths"),
    (*CacheOptions.__annotations__, "return_lse", *_HIDDEN),
    _native.attend,
    _attention_results,
    derivative="cache",
    casts=("q",),
)
WRITE_CACHE = Operation(
    "write_cache",
    ("k_cache", "v_cache", "k", "v", "slots"),
    ("layout", "k_scale", "v_scale"),
    _native.write_cache,
    lambda _call: [],
    derivative="cache",
    writes=("k_cache", "v_cache"),
    returns="()",
    finds=("k_scale", "v_scale"),
)
_STEP_OPTIONS = (
    "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table", "rotary_cos", "rotary_sin",
    "rotary_interleaved", "causal", "window", "scale", "softcap", "alibi",
)  # fmt: skip
# flash_attn_with_kvcache, without new tokens and with them.
READ_STEP = Operation(
    "read_step",
    ("q", "k_cache", "v_cache"),
    _STEP_OPTIONS,
    _native.append_and_attend,
    _step_results,
    derivative="cache",
)
APPEND_STEP = replace(
    READ_STEP,
    name="append_step",
    inputs=("q", "k_cache", "v_cache", "k", "v"),
    writes=("k_cache", "v_cache"),
    returns="(Tensor, Tensor)",
)
WEIGH = Operation(
    "weigh",
    ("q", "k"),
    ("rows", "heads", *_OPTIONS),
    _weigh,
    _weights_results,
    derivative="deferred",
    casts=("q", "k"),
)
WEIGH_KEYS = Operation(
    "weigh_keys",
    ("q", "k"),
    _OPTIONS,
    _native.weigh_keys,
    _key_weights_results,
    derivative="deferred",
    casts=("q", "k"),
)
MERGE = Operation(
    "merge",
    ("outputs", "lses"),
    ("layout", "backend", "out", "_lse", "_statistics"),
    _merge,
    _merge_results,
    derivative="given",
)

OPERATIONS = (
    ATTEND,
    DIFFERENTIATE,
    ATTEND_CACHED,
    WRITE_CACHE,
    READ_STEP,
    APPEND_STEP,
    WEIGH,
    WEIGH_KEYS,
    MERGE,
)
