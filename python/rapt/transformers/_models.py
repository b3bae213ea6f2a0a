"""Admits Rapt to Transformers' models, and refuses those that would run their own attention.

Transformers checks a model's support for its built-in implementations only, and some model code
chooses by the implementation's name. Neither has a hook for a registered one, so they are patched.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import rapt
from rapt.transformers._mask import make_mask

# Some releases want the prefix for continuous batching, and others drop it.
NAMES = ("rapt", "paged|rapt")

# One name for a whole model, or a request for each sub-configuration, with "" for the model's own.
_Request = str | dict[str, Any] | None


@functools.cache  # The methods are wrapped once, however often this is called.
def patch_transformers() -> None:
    resolve = PreTrainedModel.get_correct_attn_implementation
    switch = PreTrainedModel.set_attn_implementation
    look_up = AttentionInterface.get_interface
    switch_for_batching = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(resolve)
    def checked_resolve(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = resolve(model, *args, **kwargs)
        if name in NAMES:
            _admit(type(model))
        return name

    # For a model that bypasses Rapt the original only logs a warning, and never resolves a name.
    # Checking every part first also leaves a refused model exactly as it was.
    @functools.wraps(switch)
    def checked_switch(
        model: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> None:
        for part in _parts_given_rapt(model, attn_implementation):
            _admit(type(part))
            _require_switchable_layers(part)
        switch(model, attn_implementation, *args, **kwargs)

    # A layer names its eager function only as the default of its look-up, and Rapt needs it.
    @functools.wraps(look_up)
    def get_interface(self: Any, attn_implementation: str, default: Any) -> Callable[..., Any]:
        function: Callable[..., Any] = look_up(self, attn_implementation, default)
        if attn_implementation in NAMES:
            return functools.partial(function, eager_function=default)
        return function

    # The manager refuses or replaces a name that it does not know.
    @functools.wraps(switch_for_batching)
    def keep_rapt(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation not in NAMES:
            switch_for_batching(manager, model, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = checked_resolve  # type: ignore[assignment]
    PreTrainedModel.set_attn_implementation = checked_switch  # type: ignore[assignment]
    AttentionInterface.get_interface = get_interface  # type: ignore[method-assign]
    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_rapt  # type: ignore[assignment]
    # GPT-2 asks this of any mask, before Transformers' test for a Flex mask.
    BlockMask.ndim = property(lambda mask: len(mask.shape))  # type: ignore[attr-defined]


def _parts_given_rapt(model: PreTrainedModel, request: _Request) -> list[PreTrainedModel]:
    names = dict(_names_by_config_id(model.config, request))
    inherited = names[id(model.config)]
    return [
        part
        for part in model.modules()
        if isinstance(part, PreTrainedModel) and names.get(id(part.config), inherited) in NAMES
    ]


def _names_by_config_id(
    config: PreTrainedConfig, request: _Request
) -> Iterator[tuple[int, str | None]]:
    yield id(config), request.get("") if isinstance(request, dict) else request
    for key in config.sub_configs:
        if (sub_config := getattr(config, key, None)) is not None:
            sub_request = request.get(key) if isinstance(request, dict) else request
            yield from _names_by_config_id(sub_config, sub_request)


def _admit(model_class: type[PreTrainedModel]) -> None:
    if _bypasses_interface(model_class):
        raise rapt.UnsupportedError(
            f'{model_class.__name__} cannot use attn_implementation="rapt": it has '
            "attention layers that do not go through Transformers' AttentionInterface, so they "
            'would never call Rapt. Use attn_implementation="eager" for this model.'
        )
    for source in _sources_of(model_class):
        _admit_by_name(source)


def _require_switchable_layers(model: PreTrainedModel) -> None:
    tables = [table for source in _sources_of(type(model)) for table in _layer_tables(source)]
    fixed = {layer_class for table in tables for layer_class in table.values()}
    for layer in model.modules() if fixed else ():
        if type(layer) in fixed and not getattr(layer, "_calls_rapt", False):
            raise rapt.UnsupportedError(
                f"{type(model).__name__} chose its {type(layer).__name__} layers when it was "
                'built, so they would never call Rapt. Load it with attn_implementation="rapt".'
            )


def _sources_of(model_class: type[PreTrainedModel]) -> list[ModuleType]:
    """The Python modules that define a model and its base classes.

    Transformers' own test reads the source of the last subclass alone, so it passes a user's
    subclass of Bloom and fails a subclass of BERT that was typed into a notebook.
    """
    return [
        sys.modules[base.__module__]
        for base in model_class.__mro__
        if issubclass(base, PreTrainedModel)
        and base is not PreTrainedModel
        and base.__module__ in sys.modules
    ]


def _bypasses_interface(model_class: type[PreTrainedModel]) -> bool:
    sources = _sources_of(model_class)
    if tables := [table for source in sources for table in _layer_tables(source)]:
        # Rapt serves a class that is written for SDPA. One that is shared picks a branch by name.
        return any(table.get("sdpa") in (None, table.get("eager")) for table in tables)
    namespaces = [vars(source) for source in sources]
    if any("ALL_ATTENTION_FUNCTIONS" in namespace for namespace in namespaces):
        return False
    # A model that declares this has only special layers of its own, beside a model that it wraps.
    if model_class._supports_attention_backend:
        return False
    # A model with no attention layer of its own wraps others, which are checked in their turn.
    return any(map(_defines_attention_layer, namespaces))


def _defines_attention_layer(namespace: dict[str, Any]) -> bool:
    return any(
        "Attention" in name
        and isinstance(value, type)
        and issubclass(value, torch.nn.Module)
        and value.__module__ == namespace["__name__"]
        for name, value in namespace.items()
    )


def _layer_tables(source: ModuleType) -> list[dict[str, Any]]:
    """The tables with one layer class for each of a fixed set of implementations."""
    return [value for name, value in vars(source).items() if name.endswith("_ATTENTION_CLASSES")]


@functools.cache  # A module is changed once, however many models it makes.
def _admit_by_name(source: ModuleType) -> None:
    """Adds Rapt's names to a module. Other implementations keep their branches and their layers."""
    for table in _layer_tables(source):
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
