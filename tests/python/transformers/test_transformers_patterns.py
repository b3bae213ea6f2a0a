"""Patterns that are no band: packed sequences, chunks and overlays, and continuous batching."""

from itertools import accumulate

import pytest
import torch
import transformers
from torch.nn.attention import flex_attention
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, masking_utils

import rapt
from rapt.compat import flex
from support.models import (
    LAYERS,
    TOLERANCE,
    VOCABULARY,
    WIDTH,
    assert_equals_eager,
    generated_logits,
    padded_batch,
    small_model,
)
from support.processes import needs_procfs, peak_growth_megabytes


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])


def offsets_of(lengths):
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    longest = {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, **longest}


def assert_one_block_mask_for_each_kind(calls, kinds):
    assert all(isinstance(options["mask"], rapt.BlockMask) for options in calls)
    assert len({id(options["mask"]) for options in calls}) == kinds


@pytest.mark.parametrize(("model_type", "kinds"), [("gpt2", 1), ("gemma2", 2), ("llama4_text", 1)])
def test_sequences_packed_by_their_positions_stay_apart(model_type, kinds):
    model = small_model(AutoModel, model_type)
    tokens = torch.randint(1, VOCABULARY, (2, 150))
    positions = torch.stack([positions_of([70, 1, 79]), positions_of([9, 141])])

    calls = assert_equals_eager(
        model, lambda: model(tokens, position_ids=positions, use_cache=False).last_hidden_state
    )

    assert_one_block_mask_for_each_kind(calls, kinds)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_sequences_packed_by_offsets_train_as_they_do_alone(model_type, rows, use_cache):
    model = small_model(AutoModel, model_type)
    lengths = [7, 1, 12, 20]
    tokens, upstream = torch.randint(1, VOCABULARY, (40,)), torch.randn(40, WIDTH)

    def states_and_gradients():
        if model.config._attn_implementation == "eager":
            states = torch.cat([model(part[None])[0][0] for part in tokens.split(lengths)])
        else:
            inputs = {"position_ids": positions_of(lengths).view(rows, -1), **offsets_of(lengths)}
            states = model(tokens.view(rows, -1), use_cache=use_cache, **inputs)[0].flatten(0, 1)
        return states, torch.autograd.grad(states, [*model.parameters()], upstream / 40)

    calls = assert_equals_eager(model, torch.enable_grad()(states_and_gradients))

    assert_one_block_mask_for_each_kind(calls, 1 if model_type == "llama" else 2)


def test_a_sequence_may_not_run_from_one_row_into_the_next():
    model = small_model(AutoModel, "llama", attn_implementation="rapt")
    with pytest.raises(rapt.ArgumentError, match="start a sequence at each row's first token"):
        model(torch.ones(2, 4, dtype=torch.long), **offsets_of([3, 5]))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_chunked_attention_is_not_taken_for_a_window(cache):
    model = small_model(AutoModelForCausalLM, "llama4_text")
    inputs, _ = padded_batch([3, 6], "left")

    calls = assert_equals_eager(
        model, lambda: generated_logits(model, inputs, cache_implementation=cache)
    )

    assert_one_block_mask_for_each_kind(calls[:LAYERS], 1)


IMAGES = torch.tensor([[-1, 0, 0, 0, -1, -1, -1, -1, -1], [0, 0, -1, -1, 1, 1, 1, 1, -1]])
OVERLAYS = {
    "prefix": {"or_mask_function": lambda batch, head, query, key: key < 4},
    "first head": {"and_mask_function": lambda batch, head, query, key: key >= head},
    "images": {"block_sequence_ids": IMAGES},
    "images in a window": {
        "or_mask_function": masking_utils.blockwise_overlay(IMAGES),
        "and_mask_function": masking_utils.sliding_window_overlay(3),
    },
}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_on_the_causal_mask_is_kept(overlay):
    model = small_model(AutoModel, "gpt2")
    inputs, real = padded_batch([6, 9], "right")

    def run():
        embeddings = torch.empty(2, 9, WIDTH)
        mask = masking_utils.create_causal_mask(
            model.config, embeddings, real, None, **OVERLAYS[overlay]
        )
        return model(inputs["input_ids"], attention_mask=mask).last_hidden_state[real]

    assert_one_block_mask_for_each_kind(assert_equals_eager(model, run), 1)


def by_head(b, h, p, j):
    return ((j <= p) & (p - j <= h + b + 1)) | (j == 0)


def additive(function, length):
    return flex_attention.create_mask(function, 2, 4, length, length, "cpu").float().log()


BLOCK_MASKS = {
    "pytorch": lambda function: flex_attention.create_block_mask(function, 2, 4, 9, 9, "cpu"),
    "flex": lambda function: flex.create_block_mask(function, 2, 4, 9, 9),
    "native": lambda function: rapt.block_mask(function, 9, 9, batch=2, heads=4),
    "larger": lambda function: rapt.block_mask(function, 30, 40, batch=2, heads=4),
}


@pytest.mark.parametrize("kind", BLOCK_MASKS)
@pytest.mark.parametrize("model_type", ["gpt2", "bert", "gemma2", "gpt_oss"])
def test_a_block_mask_is_the_whole_pattern(model_type, kind):
    model = small_model(AutoModel, model_type)
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    def function(b, h, p, j):
        return by_head(b, h, p, j) | (j == 7)

    masks = {"eager": additive(function, 9), "rapt": BLOCK_MASKS[kind](function)}

    def run():
        mask = masks[model.config._attn_implementation]
        result = model(tokens, attention_mask=mask, output_attentions=True)
        return result.last_hidden_state, result.attentions

    assert_equals_eager(model, run)


@torch.no_grad()
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_one_block_mask_serves_every_step_over_a_cache(model_type, static):
    model = small_model(AutoModel, model_type)
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    def function(b, h, p, j):  # It lies within the window of keys that Mistral's cache keeps.
        return (j <= p) & (p - j < 4) & ((j == p) | ((j + h + b) % 2 == 0))

    expected = model(tokens, attention_mask=additive(function, 9))[0]
    model.set_attn_implementation("rapt")
    cache = (
        transformers.StaticCache(model.config, max_cache_len=20)
        if static
        else transformers.DynamicCache(config=model.config)
    )
    mask = BLOCK_MASKS["larger"](function)

    parts = [model(x, attention_mask=mask, cache=cache)[0] for x in tokens.split([3, 4, 1, 1], 1)]

    assert_close(torch.cat(parts, 1), expected, **TOLERANCE)


def test_a_block_mask_that_cannot_be_placed_is_refused():
    model = small_model(AutoModel, "qwen3", attn_implementation="rapt")
    tokens, mask = torch.ones(2, 9, dtype=torch.long), BLOCK_MASKS["native"](by_head)
    cache = model(tokens, attention_mask=mask).cache
    with pytest.raises(rapt.ArgumentError, match="covers 10 positions and 10 keys"):
        model(tokens[:, :1], attention_mask=mask, cache=cache)
    with pytest.raises(rapt.ArgumentError, match="not in a dict"):
        model(tokens[:, :1], attention_mask={"full_attention": mask}, cache=cache)


def test_layers_that_cast_their_inputs_share_one_block_mask():
    model = small_model(AutoModel, "llama")

    def cast(layer, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].bfloat16()}

    for layer in model.layers:
        layer.register_forward_pre_hook(cast, with_kwargs=True)
    inputs = {"position_ids": positions_of([4, 5])[None], "use_cache": False, **offsets_of([4, 5])}
    tokens = torch.randint(1, VOCABULARY, (1, 9))

    calls = assert_equals_eager(model, lambda: model(tokens, **inputs)[0])

    assert_one_block_mask_for_each_kind(calls, 1)


@needs_procfs
@pytest.mark.parametrize("pattern", ["chunks", "positions", "offsets"])
def test_a_long_input_needs_no_array_of_queries_by_keys(pattern):
    model_type = "llama4_text" if pattern == "chunks" else "llama"
    model = small_model(AutoModel, model_type, num_hidden_layers=1, attn_implementation="rapt")

    @torch.no_grad()
    def run(length):
        lengths = [length // 128] * 128
        inputs = {} if pattern == "chunks" else {"position_ids": positions_of(lengths)[None]}
        inputs |= offsets_of(lengths) if pattern == "offsets" else {}
        model(torch.ones(1, length, dtype=torch.long), use_cache=False, **inputs)

    run(256)  # Loads the code.
    # One byte for each pair would be 1,024 MB.
    assert peak_growth_megabytes(lambda: run(2**15)) < 256


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("gpt2", "rapt"),
        ("llama", "rapt"),
        ("deepseek_v3", "rapt"),
        ("mistral", "rapt"),
        ("gemma2", "rapt"),
        ("gpt_oss", "rapt"),
        ("qwen2", "paged|rapt"),
    ],
)
@pytest.mark.filterwarnings(r"ignore:The `paged\|` prefix")
def test_continuous_batching_generates_what_each_prompt_does_alone(model_type, name, monkeypatch):
    model = small_model(AutoModelForCausalLM, model_type)
    prompts = [torch.randint(1, VOCABULARY, (length,)) for length in (3, 21, 1, 9)]
    alone = [generated_logits(model, {"input_ids": prompt[None]})[:, 0] for prompt in prompts]
    model.set_attn_implementation(name)
    chosen = model.config._attn_implementation
    packed, steps = rapt.attention_packed, []
    monkeypatch.setattr(
        rapt, "attention_packed", lambda *args, **kwargs: steps.append(1) or packed(*args, **kwargs)
    )

    results = model.generate_batch(
        [prompt.tolist() for prompt in prompts],
        transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        # The long prompt is read in chunks, beside the others' single tokens.
        transformers.ContinuousBatchingConfig(
            page_size=4, num_blocks=64, max_batch_tokens=16, return_logprobs=True
        ),
    )

    assert steps
    assert model.config._attn_implementation == chosen
    by_prompt = {tuple(result.prompt_ids): result for result in results.values()}
    for prompt, logits in zip(prompts, alone, strict=True):
        result, best = by_prompt[tuple(prompt.tolist())], logits.log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert_close(torch.tensor(result.logprobs), best.values, **TOLERANCE)
