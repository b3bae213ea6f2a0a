"""The presented release, for the behaviours and signatures that flash-attn has changed."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Release = tuple[int, ...]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# The private functions of `flash_attn_interface` that differ between releases.
PASSES = (
    "_flash_attn_forward",
    "_flash_attn_backward",
    "_flash_attn_varlen_forward",
    "_flash_attn_varlen_backward",
)

# The release that brought each parameter. None has been removed, and none has changed its order.
_ARRIVALS = {
    "rotary_cos": (2, 2, 3),
    "rotary_sin": (2, 2, 3),
    "rotary_interleaved": (2, 2, 3),
    "window_size": (2, 3, 0),
    "cache_batch_idx": (2, 3, 1),
    "alibi_slopes": (2, 4, 0),
    "deterministic": (2, 4, 1),
    "block_table": (2, 5, 0),
    "softcap": (2, 6, 0),
    "return_softmax_lse": (2, 6, 0),
    "cache_leftpad": (2, 6, 1),
}
_LATE_ARRIVALS = {
    "flash_attn_varlen_func": {"block_table": (2, 5, 7)},
    "_flash_attn_varlen_forward": {"block_table": (2, 5, 7)},
}


def presented_before(major: int, minor: int) -> bool:
    # A program may assign the version, so it is read from the package at each call.
    return _is_before(sys.modules[__package__].__version__, major, minor)


def _is_before(version: str, major: int, minor: int) -> bool:
    return _release(version) < (major, minor, 0)


# As in `_count`, this is the mark of `torch.compiler.assume_constant_result`.
_is_before._dynamo_marked_constant = True  # type: ignore[attr-defined]


def as_released(presented: Callable[..., Any], version: str) -> Callable[..., Any]:
    """The function with that release's signature. It still takes later parameters by name."""
    function: Callable[..., Any] = inspect.unwrap(presented)
    if "unpadded" in function.__name__:  # These have the signatures of 1.x in every release.
        return function
    if function.__name__ in PASSES and _is_before(version, 2, 7):
        function = _before_operators(function)
    signature = inspect.signature(function)
    arrivals = _ARRIVALS | _LATE_ARRIVALS.get(function.__name__, {})
    names = [name for name in signature.parameters if arrivals.get(name, ()) <= _release(version)]
    if len(names) == len(signature.parameters):
        return function

    @functools.wraps(function, updated=())
    def released(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > len(names):
            raise TypeError(
                f"{function.__name__}() of flash-attn {version} takes at most {len(names)} "
                f"positional arguments, but {len(arguments)} were given"
            )
        return function(**{names[n]: value for n, value in enumerate(arguments)}, **keywords)

    parameters = [signature.parameters[name] for name in names]
    released.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return as_operator(released) if hasattr(function, "_init_fn") else released


def as_operator(function: FunctionT) -> FunctionT:
    """From 2.7 on a pass is a custom operator, whose signature libraries read from `_init_fn`."""
    function._init_fn = function  # type: ignore[attr-defined]
    return function


def _before_operators(function: Callable[..., Any]) -> Callable[..., Any]:
    """Until 2.7 a pass took its window as a pair, and the forward one returned its inputs too."""
    signature = inspect.signature(function)
    parameters = [
        each.replace(name="window_size", default=(-1, -1), annotation=tuple[int, int])
        if name == "window_size_left"
        else each
        for name, each in signature.parameters.items()
        if name != "window_size_right"
    ]
    names = [each.name for each in parameters]

    @functools.wraps(function, updated=())
    def older(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names[: len(arguments)], arguments, strict=True), **keywords)
        if "window_size" in given:
            given["window_size_left"], given["window_size_right"] = given.pop("window_size")
        results = function(**given)
        if "dout" in given:
            return given["dq"], given["dk"], given["dv"], results
        return results[0], given["q"], given["k"], given["v"], *results

    older.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return older


@functools.cache
def _release(version: str) -> Release:
    """Reads "2.7", "2.7.0" and "2.7.0rc1" alike."""
    parts = f"{version}.0.0".split(".")[:3]
    return tuple(int(re.sub(r"\D.*", "", part) or 0) for part in parts)
