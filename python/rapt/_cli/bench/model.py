"""Timing a whole language model. This module imports PyTorch and Transformers."""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers

import rapt
import rapt.transformers
from rapt._cli.bench.check import compare
from rapt._cli.bench.contenders import Call
from rapt._cli.bench.lineup import Lineup
from rapt._cli.bench.measure import Progress, Race
from rapt._cli.bench.problems import MODEL, MODEL_LAYERS, DType, Shape
from rapt._cli.bench.report import ModelResult, speedup

VOCABULARY = 32_000

_TORCH_TYPES = {DType.fp32: torch.float32, DType.bf16: torch.bfloat16, DType.fp16: torch.float16}


def measure_model(
    shape: Shape, lineup: Lineup, seconds: float, progress: Progress
) -> list[ModelResult]:
    rapt.transformers.register()
    backend = lineup.rapt.backend
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (shape.batch, shape.q_len + 1), generator=generator)
    results = []
    for dtype in lineup.model_dtypes:
        progress(f"building the model in {dtype.name}")
        eager = _build(shape, dtype)
        models = {x.name: _with_attention(eager, x.name) for x in lineup.contenders(MODEL, shape)}
        with torch.no_grad(), rapt.use_backend(backend) if backend else nullcontext():
            logits = eager(tokens, use_cache=False, logits_to_keep=2).logits.float().numpy()
            for index, (phase, prepare) in enumerate(_PHASES.items()):
                progress(f"timing {phase} in {dtype.name}")
                race, exact = Race(lineup.device, seconds), logits[:, index]
                # Every logit carries the rounding of every layer, however small it is itself.
                judge = partial(compare, "output", exact=exact, noise=abs(exact).max(), dtype=dtype)
                for name, model in models.items():
                    spelling = f'attn_implementation="{name}"'
                    race.enter(name, {spelling: partial(prepare, model, tokens)}, judge)
                entries, _ = race.run({})
                results.append(ModelResult(shape, dtype.name, phase, entries, speedup(entries)))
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
    """Reads all but the last token, into a new cache."""
    read = _reader(model)
    return _call(lambda: read(tokens[:, :-1], 0, transformers.DynamicCache(config=model.config)))


def _generation(model: Any, tokens: torch.Tensor) -> Call:
    """Reads the last token, after a cache of the others."""
    read, cache = _reader(model), transformers.DynamicCache(config=model.config)
    read(tokens[:, :-1], 0, cache)

    def step() -> Any:
        logits = read(tokens, -1, cache)
        cache.crop(-1)
        return logits

    return _call(step)


_PHASES = {"prefill": _prefill, "generation": _generation}


def _reader(model: Any) -> Callable[[torch.Tensor, int, Any], Any]:
    """The call that `generate` makes for the tokens from `first` on. It gives the last logits."""
    # The keyword's name depends on the release of Transformers.
    is_renamed = "cache" in inspect.signature(model.forward).parameters

    def read(tokens: torch.Tensor, first: int, cache: Any) -> Any:
        options = {"cache" if is_renamed else "past_key_values": cache, "logits_to_keep": 1}
        return model(tokens[:, first:], attention_mask=torch.ones_like(tokens), **options).logits

    return read


def _call(run: Callable[[], Any]) -> Call:
    return Call(run, lambda: run()[:, -1].float().numpy())
