"""Timing a whole language model. Importing this module imports PyTorch and Transformers."""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

import rapt
import rapt.transformers
from rapt._cli.bench.check import compare
from rapt._cli.bench.contender import Call, Spelling
from rapt._cli.bench.dtypes import BF16, FP16, FP32, Array, DType
from rapt._cli.bench.lineup import Lineup
from rapt._cli.bench.measure import race
from rapt._cli.bench.results import ModelResult
from rapt._cli.bench.shapes import MODEL_LAYERS, Shape
from rapt._cli.bench.timing import Timer

VOCABULARY = 32_000

_TORCH_TYPES = {FP32: torch.float32, BF16: torch.bfloat16, FP16: torch.float16}


class ExpectedLogits:
    def __init__(self, logits: torch.Tensor, dtype: DType) -> None:
        self._logits = _as_array(logits)
        self._tolerance = dtype.tolerance

    def fault_in(self, logits: Array) -> str | None:
        # Every logit carries the rounding of every layer, however small it is itself.
        noise = np.abs(self._logits).max()
        return compare("output", logits, self._logits, noise, self._tolerance)


def measure_model(
    shape: Shape,
    lineup: Lineup,
    timer: Timer,
    seconds: float,
    progress: Callable[[str], None],
) -> list[ModelResult]:
    rapt.transformers.register()
    backend = lineup.rapt.backend
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (shape.batch, shape.q_len + 1), generator=generator)
    results = []
    for dtype in lineup.model_dtypes:
        progress(f"building the model in {dtype.name}")
        eager = _build(shape, dtype)
        models = {each.name: _with_attention(eager, each.name) for each in lineup.contenders}
        with torch.no_grad(), rapt.use_backend(backend) if backend else nullcontext():
            exact = eager(tokens, use_cache=False, logits_to_keep=2).logits.unbind(1)
            for (phase, prepare), logits in zip(_PHASES.items(), exact, strict=True):
                progress(f"timing {phase} in {dtype.name}")
                spellings = {
                    name: [
                        Spelling(f'attn_implementation="{name}"', partial(prepare, model, tokens))
                    ]
                    for name, model in models.items()
                }
                entries = race(spellings, ExpectedLogits(logits, dtype), timer, seconds)
                results.append(ModelResult.of(shape, dtype, phase, entries))
    return results


def _build(shape: Shape, dtype: DType) -> Any:
    """A Llama with the shape's heads and seeded random weights, under eager attention."""
    width = shape.heads * shape.head_size
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=MODEL_LAYERS,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=shape.q_len + 1,
        tie_word_embeddings=True,
    )
    auto: Any = transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return auto.from_config(config, attn_implementation="eager").to(_TORCH_TYPES[dtype]).eval()


def _with_attention(model: Any, implementation: str) -> Any:
    """A copy that shares the weights, so that no contender's lie better in memory."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    twin.set_attn_implementation(implementation)
    return twin


def _prefill(model: Any, tokens: torch.Tensor) -> Call:
    """All but the last token, into a new cache."""
    read = _reader(model)
    return _call(lambda: read(tokens[:, :-1], 0, _new_cache(model)))


def _generation(model: Any, tokens: torch.Tensor) -> Call:
    """The last token, after a cache of the others."""
    read, cache = _reader(model), _new_cache(model)
    read(tokens[:, :-1], 0, cache)

    def step() -> Any:
        logits = read(tokens, -1, cache)
        cache.crop(-1)
        return logits

    return _call(step)


_PHASES = {"prefill": _prefill, "generation": _generation}


def _new_cache(model: Any) -> Any:
    return transformers.DynamicCache(config=model.config)


def _reader(model: Any) -> Callable[[torch.Tensor, int, Any], Any]:
    """The call that `generate` makes for the tokens from `first` on. It gives the last logits."""
    # The keyword's name depends on the release of Transformers.
    is_renamed = "cache" in inspect.signature(model.forward).parameters

    def read(tokens: torch.Tensor, first: int, cache: Any) -> Any:
        options = {"cache" if is_renamed else "past_key_values": cache, "logits_to_keep": 1}
        return model(tokens[:, first:], attention_mask=torch.ones_like(tokens), **options).logits

    return read


def _call(run: Callable[[], Any]) -> Call:
    return Call(run, lambda: _as_array(run()[:, -1]))


def _as_array(logits: torch.Tensor) -> Array:
    return logits.float().numpy()
