"""What the public functions share: their signatures, and the way to their operations."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from rapt import _native, _torch
from rapt._arrays import is_tensor, kind_of
from rapt._calls import Call, Operation
from rapt._calls.parameters import PARAMETERS, name_of
from rapt._typing import Keywords

_Function = TypeVar("_Function", bound=Callable[..., Any])
_TYPES = typing.get_type_hints(Keywords)


def run(operation: Operation, first: Any, call: Call) -> Any:
    """`first` is the call's first array. The call is changed in place."""
    if is_tensor(first):
        return _torch.route.run(operation, first, call)
    kind = kind_of(name_of(call, operation.inputs[0]), first)
    return operation.run(_native.Arguments(kind.lender, operation, first, call))


def with_options_of(operation: Operation) -> Callable[[_Function], _Function]:
    """Spells a function's **options out, for help() and editors.

    Python would take a microsecond at each call to fill in that many defaults.
    """

    def sign(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        named += [
            inspect.Parameter(key, keyword, default=PARAMETERS[key].default, annotation=_TYPES[key])
            for key in operation.options
            if not key.startswith("_")
        ]
        vars(function)["__signature__"] = signature.replace(parameters=named)
        return function

    return sign
