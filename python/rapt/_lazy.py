"""Modules that need PyTorch, imported when they are first named.

An import statement inside a function would cost a microsecond at every call. torch.compile looks a
module's attribute up as it traces, so even the first call may be compiled.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rapt._torch import custom as custom
    from rapt._torch import derivatives as derivatives
    from rapt._torch import inputs as inputs
    from rapt._torch import internals as internals
    from rapt._torch import route as route


def __getattr__(name: str) -> ModuleType:
    if name not in ("custom", "derivatives", "inputs", "internals", "route"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = globals()[name] = importlib.import_module(f"rapt._torch.{name}")
    return module
