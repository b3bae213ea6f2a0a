"""Refuses models that would accept Rapt's name and then run their own attention.

Transformers checks a model's support for its built-in implementations only, and has no hook for
a registered one, so the two methods through which a model gets its implementation are wrapped.
"""

import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

import rapt
from rapt.transformers._by_name import admit_to, layer_tables
from rapt.transformers._names import NAMES

# One name for a whole model, or a request for each sub-configuration, with "" for the model's own.
_Request = str | dict[str, Any] | None


@functools.cache  # Wraps once, however often it is called.
def guard_model_classes() -> None:
    """Make building a model with Rapt, or switching one to it, check that it would call Rapt."""
    resolve = PreTrainedModel.get_correct_attn_implementation
    switch = PreTrainedModel.set_attn_implementation

    @functools.wraps(resolve)
    def checked_resolve(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = resolve(model, *args, **kwargs)
        if name in NAMES:
            _admit(type(model))
        return name

    # For such a model the original only logs a warning, and never reaches the method above.
    # Checking every part first also leaves a refused model exactly as it was.
    @functools.wraps(switch)
    def checked_switch(
        model: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> None:
        for part in _parts_given_rapt(model, attn_implementation):
            _admit(type(part))
            _require_switchable_layers(part)
        switch(model, attn_implementation, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = checked_resolve  # type: ignore[assignment]
    PreTrainedModel.set_attn_implementation = checked_switch  # type: ignore[assignment]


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
        admit_to(source)


def _require_switchable_layers(model: PreTrainedModel) -> None:
    tables = [table for source in _sources_of(type(model)) for table in layer_tables(source)]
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
    if tables := [table for source in sources for table in layer_tables(source)]:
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
