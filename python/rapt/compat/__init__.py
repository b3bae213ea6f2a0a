"""Drop-in replacements for other attention libraries, and the means to reroute programs to them.

`flash_attn`, `flash_attn_3` and `xformers` stand in for the packages of those names. `sdpa` stands
in for PyTorch's `scaled_dot_product_attention`, and `flex` for its FlexAttention. Importing this
package imports no PyTorch and reroutes nothing.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from rapt.compat._reroute.install import install

__all__ = ["install"]

# These import PyTorch, so they wait until they are asked for.
_LAZY_MODULES = ("flash_attn", "flash_attn_3", "flex", "sdpa", "xformers")


def __getattr__(name: str) -> _ModuleType:
    if name in _LAZY_MODULES:
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
