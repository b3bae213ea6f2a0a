"""PyTorch's tensors. Each module here imports PyTorch, and so is loaded when it is first named."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rapt._arrays.torch import inputs as inputs
    from rapt._arrays.torch import internals as internals
    from rapt._arrays.torch import kind as kind
    from rapt._arrays.torch import library as library
    from rapt._arrays.torch import seeds as seeds


def __getattr__(name: str) -> ModuleType:
    if name not in ("inputs", "internals", "kind", "library", "seeds"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def is_tensor(array: object) -> bool:
    # Whoever holds a tensor has imported PyTorch already.
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))
