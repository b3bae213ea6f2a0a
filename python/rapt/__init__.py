"""Exact attention in linear memory, on NumPy arrays and PyTorch tensors.

Importing this package imports no PyTorch or JAX, starts no thread and touches no GPU.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from rapt import _native, masks
from rapt._api.attention import attention, attention_packed, explain
from rapt._api.backends import Explanation, backends, use_backend
from rapt._api.backward import attention_backward
from rapt._api.cache import attention_cached, write_cache
from rapt._api.merge import merge
from rapt._api.threads import get_num_threads, set_num_threads
from rapt._api.weights import key_weights, weights
from rapt._arrays import has_torch as _has_torch
from rapt._cuda import check
from rapt._errors import (
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    Error,
    OutOfMemoryError,
    TableIndexError,
    UnsupportedError,
)
from rapt._paged import CacheStep, PagedCache
from rapt._trace.table import table
from rapt.masks._block_mask import BlockMask, block_mask

# torch.export.load needs the operators, and may precede any call.
if _has_torch():
    _import_module("rapt._torch.operators")

__version__: str = _native.version

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "BackendError",
    "BlockMask",
    "CacheStep",
    "Error",
    "Explanation",
    "OutOfMemoryError",
    "PagedCache",
    "TableIndexError",
    "UnsupportedError",
    "attention",
    "attention_backward",
    "attention_cached",
    "attention_packed",
    "backends",
    "block_mask",
    "check",
    "explain",
    "get_num_threads",
    "key_weights",
    "masks",
    "merge",
    "set_num_threads",
    "table",
    "use_backend",
    "weights",
    "write_cache",
]

# These serve other libraries, so they wait until they are asked for.
_LAZY_MODULES = ("compat", "distributed", "jax", "transformers", "vllm")


def __getattr__(name: str) -> _ModuleType:
    if name in _LAZY_MODULES:
        return _import_module(f"rapt.{name}")
    raise AttributeError(f"module 'rapt' has no attribute {name!r}")
