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
from rapt._cli.bench.contenders import RAPT, Call
from rapt._cli.bench.lineup import Lineup
from rapt._cli.bench.measure import Progress, Race
from rapt._cli.bench.problems import LLAMAS, MODEL, Array, DType, Llama, Shape, Work
from rapt._cli.bench.report import Entry, ModelResult, Samples, speedup, speedups

_TORCH_TYPES = {DType.fp32: torch.float32, DType.bf16: torch.bfloat16, DType.fp16: torch.float16}
_NEW_TOKENS = 4  # The tokens of one call share the time that `generate` takes to set itself up.


def measure_model(
    shape: Shape, work: Work, lineup: Lineup, seconds: float, progress: Progress
) -> list[ModelResult]:
    rapt.transformers.register()
    backend, llama = lineup.rapt.backend, LLAMAS[work]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(llama.vocabulary, (shape.batch, shape.q_len + 1), generator=generator)
    phases: dict[str, Callable[..., Call]] = {"prefill": _prefill} if work is MODEL else {}
    phases["generation"] = _generation
    results = []
    for dtype in lineup.model_dtypes:
        progress(f"building the model in {dtype.name}")
        eager = _build(shape, llama, dtype)
        models = {x.name: _with_attention(eager, x.name) for x in lineup.contenders(work, shape)}
        for phase, prepare in phases.items():
            progress(f"timing {phase} in {dtype.name}")
            with torch.no_grad(), rapt.use_backend(backend) if backend else nullcontext():
                exact = prepare(eager, tokens).answer()
                # Every logit carries the rounding of every layer, however small it is itself.
                judge = partial(compare, "output", exact=exact, noise=abs(exact).max(), dtype=dtype)
                race = Race(lineup.device, seconds)
                for name, model in models.items():
                    spelling = f'attn_implementation="{name}"'
                    race.enter(name, {spelling: partial(prepare, model, tokens)}, judge)
                    if prepare is _generation and name != RAPT:
                        static = partial(_generation, model, tokens, is_static=True)
                        race.enter(f"{name}-static", {f"{spelling}, static cache": static}, judge)
                entries, _ = race.run({})
            if prepare is _generation:
                entries = {name: _per_token(entry) for name, entry in entries.items()}
            ratios = speedup(entries), speedups(entries)
            results.append(ModelResult(shape, work.name, dtype.name, phase, entries, *ratios))
    return results


def _build(shape: Shape, llama: Llama, dtype: DType) -> Any:
    """A Llama with the shape's heads and seeded random weights, under eager attention."""
    width = shape.heads * shape.head_size
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=llama.vocabulary,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=llama.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=shape.q_len + 1 + _NEW_TOKENS,
        tie_word_embeddings=True,
        eos_token_id=None,  # No token may end a call early.
    )
    auto: Any = transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(config, attn_implementation="eager", dtype=_TORCH_TYPES[dtype])
    return model.eval()


def _with_attention(model: Any, implementation: str) -> Any:
    """A copy that shares the weights, so that no contender's lie better in memory."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    twin.set_attn_implementation(implementation)
    return twin


def _prefill(model: Any, tokens: torch.Tensor) -> Call:
    """Reads all but the last token, as `generate` does on its way to the first new one."""
    prompt = tokens[:, :-1]
    run = partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1)
    return Call(run, partial(_first_logits, run))


def _generation(model: Any, tokens: torch.Tensor, *, is_static: bool = False) -> Call:
    """Generates from the last token, in the kind of cache that `generate` chooses for the model.

    Reading a long prompt takes far longer than all the timing, so seeded random keys and values
    stand for the other tokens.
    """
    # The keyword's name depends on the release of Transformers.
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    config, (batch, length) = model.config, tokens.shape
    if is_static:
        cache = transformers.StaticCache(config=config, max_cache_len=length - 1 + _NEW_TOKENS)
    else:
        cache = model.generate(tokens[:, :1], max_new_tokens=1, return_dict_in_generate=True)[
            keyword
        ]
        cache.crop(-1)
    sizes = 2, batch, config.num_key_value_heads, length - 1, config.head_dim
    keys, values = torch.randn(sizes, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    for layer in range(config.num_hidden_layers):
        cache.update(keys, values, layer)
    options = {keyword: cache, "attention_mask": torch.ones_like(tokens)}

    def run(**more: Any) -> Any:
        output = model.generate(tokens, max_new_tokens=_NEW_TOKENS, **options, **more)
        cache.crop(-_NEW_TOKENS)
        return output

    return Call(run, partial(_first_logits, run))


def _first_logits(generate: Callable[..., Any]) -> Array:
    """Later logits follow from the tokens that were chosen, which rounding can change."""
    logits: Array = generate(output_logits=True, return_dict_in_generate=True).logits[0].numpy()
    return logits


def _per_token(entry: Entry) -> Entry:
    times = entry.seconds and Samples.of([x / _NEW_TOKENS for x in entry.seconds.values])
    return Entry(entry.spellings, times)
