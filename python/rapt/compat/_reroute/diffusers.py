"""Lets Diffusers use the presented packages where it takes them for proof of a GPU.

Diffusers has no hook for this. A release that lacks one of these names is left as it is there.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from types import ModuleType
from typing import Any

from rapt.compat._reroute.patching import replace, when_imported

_LAYERS = {"attention": "AttentionModuleMixin", "attention_processor": "Attention"}
_SWITCH = "set_use_memory_efficient_attention_xformers"


def reroute(undo: ExitStack, versions: dict[str, str]) -> None:
    if "flash_attn_3" in versions:
        when_imported(undo, "diffusers.models.attention_dispatch", _unwrap_flash_attn_3)
    if "xformers" in versions:
        for module, layer in _LAYERS.items():
            when_imported(undo, f"diffusers.models.{module}", partial(_allow_xformers, layer))


def _unwrap_flash_attn_3(undo: ExitStack, dispatch: ModuleType) -> None:
    """Diffusers wraps it for the compiler, in an operator with no CPU kernel and no gradient."""
    function = getattr(vars(dispatch).get("_wrapped_flash_attn_3"), "_init_fn", None)
    if function is not None:
        replace(undo, dispatch, "_wrapped_flash_attn_3", function)


def _allow_xformers(name: str, undo: ExitStack, module: ModuleType) -> None:
    """Programs enable xFormers whenever it is installed, and without a GPU that raises."""
    layer = vars(module).get(name)
    for method in (_SWITCH, f"_{_SWITCH}"):
        if method in getattr(layer, "__dict__", ()):
            replace(undo, layer, method, _only_with_a_gpu(vars(layer)[method]))


def _only_with_a_gpu(switch: Callable[..., None]) -> Callable[..., None]:
    """Otherwise the layer keeps its attention, whose SDPA is rerouted too."""

    @wraps(switch)
    def guarded(
        layer: Any, use_memory_efficient_attention_xformers: bool, *args: Any, **kwargs: Any
    ) -> None:
        if not use_memory_efficient_attention_xformers or sys.modules["torch"].cuda.is_available():
            switch(layer, use_memory_efficient_attention_xformers, *args, **kwargs)

    return guarded
