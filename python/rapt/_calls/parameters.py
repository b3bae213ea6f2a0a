"""The table of all that a call can hold. src/python/arguments.cpp reads the same keys.

torch.compile traces what is here, so it keeps to plain Python.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from rapt import _scalars
from rapt._arrays import from_list, is_array
from rapt._calls.choices import normal_choice
from rapt._errors import ArgumentError

Call = dict[str, Any]


class Parameter(NamedTuple):
    coerce: Callable[[str, Any], Any] | None = None  # Makes a value plain, or refuses it.
    scalar: str | None = None  # The type, in an operator's schema, of a value that is no array.
    default: Any = None  # If there is one, then None is refused.


def _integers(name: str, value: Any) -> Any:
    return from_list(name, value, int)


def _reals(name: str, value: Any) -> Any:
    return from_list(name, value, float)


def _integer_or_array(name: str, value: Any) -> Any:
    value = _integers(name, value)
    return value if is_array(value) else _scalars.integer(name, value)


def _real_or_array(name: str, value: Any) -> Any:
    value = _reals(name, value)
    return value if is_array(value) else _scalars.real(name, value)


def _probability(name: str, value: Any) -> float:
    chance = _scalars.real(name, value)
    if not 0.0 <= chance <= 1.0:
        raise ArgumentError(f"{name} is {chance:.15g}; expected a probability from 0 to 1")
    return chance


def _one_or_several(_name: str, value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _offsets(_name: str, value: Any) -> list[Any]:
    return [_integers("cu_seqlens_q", value[0]), _integers("cu_seqlens_k", value[1])]


_ARRAY = Parameter()

PARAMETERS = {
    **dict.fromkeys(("q", "k", "v", "k_cache", "v_cache", "outputs", "lses", "out"), _ARRAY),
    "kv_lengths": Parameter(_integers),
    "slots": Parameter(_integers),
    "rows": Parameter(normal_choice),
    "heads": Parameter(normal_choice),
    "page_table": Parameter(_integers),
    "cu_seqlens_q": Parameter(_integers),
    "k_scale": Parameter(_real_or_array),
    "v_scale": Parameter(_real_or_array),
    "new_token_mask": _ARRAY,
    "layout": Parameter(_scalars.layout, "str", "bshd"),
    "causal": Parameter(_scalars.flag, "bool", False),
    "window": Parameter(_scalars.sides, "SymInt[]"),
    "q_start": Parameter(_integer_or_array, "SymInt"),
    "key_mask": _ARRAY,
    "mask": _ARRAY,  # A callable becomes the keys that begin with _mask: see `functions`.
    "bias": Parameter(_one_or_several),
    "scale": Parameter(_scalars.real, "float"),
    "softcap": Parameter(_scalars.real, "float"),
    "alibi": Parameter(_reals),
    "sinks": Parameter(_reals),
    "score_mod": Parameter(),  # It becomes the keys that begin with _score.
    "dropout": Parameter(_probability, "float", 0.0),
    "seed": Parameter(_scalars.seed, "SymInt"),
    "return_lse": Parameter(_scalars.flag, "bool", False),
    "backend": Parameter(_scalars.backend_name, "str"),
    # These are flash_attn_with_kvcache's.
    "cache_seqlens": Parameter(_integer_or_array, "SymInt"),
    **dict.fromkeys(("cache_batch_idx", "cache_leftpad", "block_table"), _ARRAY),
    **dict.fromkeys(("rotary_cos", "rotary_sin"), _ARRAY),
    "rotary_interleaved": Parameter(_scalars.flag, "bool", True),
    # No public function names the rest.
    "_offsets": Parameter(_offsets),  # Of the queries and of the keys, if they are packed.
    "_seed_array": _ARRAY,  # A seed that a graph draws, or that lies on a GPU.
    "_scale_array": _ARRAY,  # A scale that a graph or a transform computes.
    "_mask_text": Parameter(scalar="str"),
    "_mask_tables": _ARRAY,
    "_mask_sizes": Parameter(scalar="SymInt[]"),
    "_mask_bytes": _ARRAY,
    "_blocks": Parameter(),  # A _native.BlockMask that an earlier pass built of the same function.
    "_score_text": Parameter(scalar="str"),
    "_score_tables": _ARRAY,
    "_first_key": Parameter(),  # Where k and v start, as a stretch of a longer sequence's keys.
    "_out_type": Parameter(scalar="str"),  # The type of a new result, if it is not the usual one.
    "_transposed": Parameter(scalar="bool"),  # A new tensor lies in memory in the other layout.
    "_lse": _ARRAY,  # As `out` is for the result.
    "_statistics": _ARRAY,
    # A backward pass reads these, and `_lse`.
    **dict.fromkeys(("_result", "_grad_out", "_grad_lse"), _ARRAY),
}

# The keys that hold a list of arrays. A call that C++ found plain may hold a lone bias.
LISTS = frozenset(
    ("outputs", "lses", "bias", "_offsets", "_mask_tables", "_score_tables", "_tangents")
)
# The arrays with respect to which attention has derivatives.
DIFFERENTIABLE = frozenset(("q", "k", "v", "bias", "sinks", "_score_tables"))
# The arrays that must be of one library. None of them is ever copied to a GPU.
OF_ONE_KIND = frozenset(("q", "k", "v", "k_cache", "v_cache", "outputs", "lses", "out")) | {
    "_result", "_lse", "_grad_out", "_grad_lse",
}  # fmt: skip
# The arrays that the host reads, even in a call on a GPU.
READ_ON_HOST = frozenset(("rows", "heads", "_mask_bytes", "_scale_array"))

_NAMES = {
    "_seed_array": "seed", "_mask_bytes": "mask", "_result": "out", "_lse": "lse",
    "_grad_out": "grad_out", "_grad_lse": "grad_lse", "_scale_array": "scale",
}  # fmt: skip
_READERS = {"_mask_tables": "mask", "_score_tables": "score_mod"}


def is_list(key: str, value: Any) -> bool:
    return key in LISTS and isinstance(value, (list, tuple))


def is_table(key: str) -> bool:
    return key in _READERS


def name_of(call: Call, key: str, n: int = 0) -> str:
    """What errors call an array, which is the nth of its key if that holds a list."""
    if not is_list(key, call[key]):
        return _NAMES.get(key, key)
    if key in _READERS:
        return f"table {n} of {_READERS[key]}"
    if key == "_offsets":
        return ("cu_seqlens_q", "cu_seqlens_k")[n]
    return key if key == "bias" and len(call[key]) == 1 else f"{key}[{n}]"


def map_arrays(call: Call, change: Callable[[str, str, Any], Any]) -> Call:
    """A copy in which each array has become change(key, name, array)."""
    changed = {}
    for key, value in call.items():
        if is_list(key, value):
            changed[key] = [change(key, name_of(call, key, n), x) for n, x in enumerate(value)]
        else:
            changed[key] = change(key, name_of(call, key), value) if is_array(value) else value
    return changed


def named_arrays(call: Call) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_arrays(call, lambda _key, name, array: found.setdefault(name, array))
    return found


def setting(call: Call, key: str) -> Any:
    return call.get(key, PARAMETERS[key].default)
