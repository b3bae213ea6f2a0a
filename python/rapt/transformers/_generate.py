"""Gives `generate` Rapt's cache, where it would make the default one for a model on Rapt."""

import functools
from typing import Any

from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin, PreTrainedConfig

from rapt.transformers._cache import Cache
from rapt.transformers._models import NAMES


@functools.cache  # The method is wrapped once, however often this is called.
def patch_generate() -> None:
    prepare = GenerationMixin._prepare_cache_for_generation

    # The original decides whether there is a cache, and under which keyword the model takes it.
    @functools.wraps(prepare)
    def prepare_rapts(
        model: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        given = {name for name, value in model_kwargs.items() if value is not None}
        result = prepare(model, generation_config, model_kwargs, *args, **kwargs)
        made = model_kwargs.keys() - given
        if made and generation_config.cache_implementation is None:
            config = model.config.get_text_config(decoder=True)
            for name in made if config._attn_implementation in NAMES else ():
                model_kwargs[name] = _replaced(model_kwargs[name], config)
        return result

    GenerationMixin._prepare_cache_for_generation = prepare_rapts  # type: ignore[assignment]


def _replaced(default: Any, config: PreTrainedConfig) -> Any:
    if isinstance(default, EncoderDecoderCache):
        # Cross attention stores its keys once, so it has nothing to gain.
        default.self_attention_cache = _replaced(default.self_attention_cache, config)
    if type(default) is not DynamicCache:
        return default
    cache = Cache(config)
    cache.layers = default.layers  # An assistant's have been told to record their past.
    return cache
