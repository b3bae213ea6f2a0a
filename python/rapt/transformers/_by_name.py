"""Admits Rapt to model code that chooses by the implementation's name, and knows only its own."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rapt.transformers._mask import make_mask
from rapt.transformers._names import NAMES


def layer_tables(source: ModuleType) -> list[dict[str, Any]]:
    """The tables with one layer class for each of a fixed set of implementations."""
    return [value for name, value in vars(source).items() if name.endswith("_ATTENTION_CLASSES")]


@functools.cache  # Changes a module once, however many models it makes.
def admit_to(source: ModuleType) -> None:
    """Other implementations take the same branches and get the same layers as before."""
    for table in layer_tables(source):
        table.update(dict.fromkeys(NAMES, _rapt_layers(table["sdpa"])))
    for value in list(vars(source).values()):
        for member in vars(value).values() if isinstance(value, type) else (value,):
            if isinstance(member, FunctionType) and member.__module__ == source.__name__:
                _take_the_branch_of_masks(inspect.unwrap(member))


def _take_the_branch_of_masks(function: Any) -> None:
    """Add Rapt to a test such as `config._attn_implementation in ("eager", "sdpa")`.

    A sparse model, such as MiniMax M3, puts its choice of keys into the mask only for those two.
    Any other gets no mask, and indices in the private format of that model's own kernel.
    """

    def widened(constant: object) -> object:
        if isinstance(constant, (tuple, frozenset)) and "eager" in constant and "sdpa" in constant:
            return type(constant)((*constant, *NAMES))
        return constant

    code = function.__code__
    constants = tuple(map(widened, code.co_consts))
    if "_attn_implementation" in code.co_names and constants != code.co_consts:
        function.__code__ = code.replace(co_consts=constants)


@functools.cache
def _rapt_layers(sdpa_class: Any) -> Callable[..., torch.nn.Module]:
    """Makes SDPA layers whose SDPA is Rapt. A subclass would keep their models from pickling."""
    forward = sdpa_class.forward

    @functools.wraps(forward)
    def forward_on_rapt(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not getattr(layer, "_calls_rapt", False):
            return forward(layer, *args, **kwargs)
        with _SdpaOnRapt():
            return forward(layer, *args, **kwargs)

    def make(*args: Any, **kwargs: Any) -> Any:
        layer = sdpa_class(*args, **kwargs)
        layer._calls_rapt = True
        return layer

    sdpa_class.forward = forward_on_rapt
    return make


class _SdpaOnRapt(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        is_sdpa = getattr(function, "__name__", None) == "scaled_dot_product_attention"
        return (_sdpa if is_sdpa else function)(*args, **(kwargs or {}))


def _sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    if is_causal:
        batch, _, queries, _ = query.shape
        attn_mask = make_mask(
            batch_size=batch, q_length=queries, kv_length=key.shape[2], device=query.device
        )
    output: torch.Tensor = ALL_ATTENTION_FUNCTIONS[NAMES[0]](
        None, query, key, value, attn_mask, dropout=dropout_p, scaling=scale
    )[0]
    return output.transpose(1, 2)
