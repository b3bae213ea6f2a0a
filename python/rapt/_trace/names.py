"""The many spellings of an operation in PyTorch and NumPy, brought to the one that has a rule."""

from collections.abc import Iterator
from typing import Any


def _spellings(**groups: str) -> dict[str, str]:
    return {other: name for name, others in groups.items() for other in others.split()}


_SHARED = _spellings(
    abs="absolute fabs",
    acos="arccos",
    acosh="arccosh",
    asin="arcsin",
    asinh="arcsinh",
    atan="arctan",
    atan2="arctan2",
    atanh="arctanh",
    bitwise_and="and",
    bitwise_left_shift="lshift left_shift",
    bitwise_not="invert",
    bitwise_or="or",
    bitwise_right_shift="rshift right_shift",
    bitwise_xor="xor",
    cat="concat concatenate",
    clamp="clip",
    div="divide true_divide truediv",
    floor_divide="floordiv",
    ge="greater_equal",
    gt="greater",
    le="less_equal",
    logsigmoid="log_sigmoid",
    lt="less",
    mul="multiply",
    ne="not_equal",
    neg="negative",
    pow="power",
    remainder="mod",
    round="around rint",
    sigmoid="expit",
    sign="sgn",
    sub="subtract",
    to="type_as",
    trunc="fix",
    unsqueeze="expand_dims",
)
# Here the two libraries use one name for different things.
_NUMPY = _SHARED | _spellings(amax="max", amin="min", eq="equal", numel="size", permute="transpose")
_METHODS = _SHARED | {"where": "keep_where"}
_KEYWORDS = _spellings(dim="axis", keepdim="keepdims", max="a_max", min="a_min")

# After so many arguments, NumPy's order of these functions' parameters is not PyTorch's.
ORDERED_ALIKE = {"nan_to_num": 1} | dict.fromkeys(
    ("all", "amax", "amin", "any", "argmax", "argmin", "isin", "mean", "prod", "sum"), 2
)


def _respelled(spellings: dict[str, str], name: str) -> str:
    """An operation in place keeps its underscore."""
    stem = name.removesuffix("_")
    return spellings.get(stem, stem) + name[len(stem) :]


def of_method(name: str) -> str:
    return _respelled(_METHODS, name)


def of_numpy(function: Any) -> str:
    name: str = function.__name__
    return _NUMPY.get(name, name)


# Dynamo, which runs this code inside torch.cond, would warn of a functools cache.
_torch_names: dict[Any, str | None] = {}


def _of_torch(function: Any) -> str | None:
    name: str = function.__name__
    # An operator's module is torch._ops.<namespace>.
    home = getattr(function, "__module__", None) or "torch"
    if (
        home.partition(".")[0] != "torch"
        or "functorch" in home
        or ("ops." in home and not home.endswith(".aten"))
    ):
        return None
    name = name.partition(".")[0].removeprefix("special_").removeprefix("linalg_")
    if name.startswith("__"):
        name = name.strip("_")
    is_method = getattr(function, "__qualname__", "").startswith(("Tensor", "_Tensor"))
    if name == "embedding" and home != "torch.nn.functional":
        return "aten.embedding"  # Its table comes first.
    return _respelled(_METHODS if is_method else _SHARED, name)


def of_torch(function: Any) -> str | None:
    """Returns None for what a user has defined, whose name says nothing about what it does."""
    if function not in _torch_names:
        _torch_names[function] = _of_torch(function)
    return _torch_names[function]


_PLACEMENTS = ("device", "layout", "memory_format", "non_blocking", "copy", "pin_memory")


def keywords(given: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Leaves out those that say how a result is stored, which a traced value never is."""
    for name, value in given.items():
        if name not in _PLACEMENTS:
            yield _KEYWORDS.get(name, name), value
