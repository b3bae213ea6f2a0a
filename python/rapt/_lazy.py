"""Modules that need PyTorch, imported when they are first named.

An import statement inside a function would cost a microsecond at every call. torch.compile looks a
module's attribute up as it traces, so even the first call may be compiled.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rapt._arrays.torch import inputs as inputs
    from rapt._arrays.torch import internals as internals
    from rapt._arrays.torch import library as library
    from rapt._torch import route as route

_PACKAGES = dict.fromkeys(("inputs", "internals", "library"), "_arrays.torch")
_PACKAGES |= {"route": "_torch"}


def __getattr__(name: str) -> ModuleType:
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = globals()[name] = importlib.import_module(f"rapt.{_PACKAGES[name]}.{name}")
    return module
