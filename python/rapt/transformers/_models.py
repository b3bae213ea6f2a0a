"""Refuses models that would accept Rapt's name and then run their own attention.

Transformers checks a model's support for its built-in implementations only, and has no hook for
a registered one, so the two methods through which a model gets its implementation are wrapped.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

import rapt

# Some releases want the prefix for continuous batching, and others drop it.
NAMES = ("rapt", "paged|rapt")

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
            _require_interface(type(model))
        return name

    # For such a model the original only logs a warning, and never reaches the method above.
    # Checking every part first also leaves a refused model exactly as it was.
    @functools.wraps(switch)
    def checked_switch(
        model: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> None:
        for part in _parts_given_rapt(model, attn_implementation):
            _require_interface(type(part))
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


def _require_interface(model_class: type[PreTrainedModel]) -> None:
    if _bypasses_interface(model_class):
        raise rapt.UnsupportedError(
            f'{model_class.__name__} cannot use attn_implementation="rapt": it has '
            "attention layers that do not go through Transformers' AttentionInterface, so they "
            'would never call Rapt. Use attn_implementation="eager" for this model.'
        )


def _bypasses_interface(model_class: type[PreTrainedModel]) -> bool:
    """Judge a model by the Python modules that define it and its base classes.

    Transformers' own test reads the source of the last subclass alone, so it passes a user's
    subclass of Bloom and fails a subclass of BERT that was typed into a notebook.
    """
    namespaces = [
        vars(sys.modules[base.__module__])
        for base in model_class.__mro__
        if issubclass(base, PreTrainedModel)
        and base is not PreTrainedModel
        and base.__module__ in sys.modules
    ]
    if any(map(_picks_layers_from_table, namespaces)):
        return True
    if any("ALL_ATTENTION_FUNCTIONS" in namespace for namespace in namespaces):
        return False
    # A model with no attention layer of its own wraps others, which are checked in their turn.
    return any(map(_defines_attention_layer, namespaces))


def _picks_layers_from_table(namespace: dict[str, Any]) -> bool:
    """Whether a module has one layer class for each of a fixed set of implementations."""
    return any(name.endswith("_ATTENTION_CLASSES") for name in namespace)


def _defines_attention_layer(namespace: dict[str, Any]) -> bool:
    return any(
        "Attention" in name
        and isinstance(value, type)
        and issubclass(value, torch.nn.Module)
        and value.__module__ == namespace["__name__"]
        for name, value in namespace.items()
    )
