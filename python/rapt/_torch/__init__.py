"""Rapt under PyTorch: gradients, autocast, compiling and function transforms.

Every call on tensors begins in `route`. That imports PyTorch, so it is loaded when first named.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rapt._torch import route as route

# The back end of `unfused`, which is listed and named without importing PyTorch.
UNFUSED = "torch"
NOT_FUSED = "it runs PyTorch's operations on tensors of any device, and is not a fused kernel"


def __getattr__(name: str) -> ModuleType:
    if name != "route":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("rapt._torch.route")
