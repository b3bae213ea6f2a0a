"""Whole Transformers models on Rapt, against the same models on eager attention."""

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from support.models import (
    DECODERS,
    ENCODERS,
    LAYERS,
    VOCABULARY,
    WIDTH,
    assert_equals_eager,
    generated_logits,
    padded_batch,
    small_model,
)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("model_type", [*DECODERS, *ENCODERS])
def test_a_padded_batch_needs_only_a_key_mask(model_type, side):
    model = small_model(AutoModel, model_type)
    inputs, real = padded_batch([3, 70, 41], side)

    calls = assert_equals_eager(model, lambda: model(**inputs).last_hidden_state[real])

    assert len(calls) == LAYERS
    for options in calls:
        assert torch.equal(options["key_mask"], real)
        assert options.get("causal", False) == (model_type in DECODERS)
        assert options.get("mask") is None
        assert options["bias"] is None


@pytest.mark.parametrize("padding", [None, torch.ones(2, 9)])
@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_a_batch_without_padding_needs_no_mask(model_type, padding):
    model = small_model(AutoModel, model_type)
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    calls = assert_equals_eager(model, lambda: model(tokens, attention_mask=padding)[0])

    assert all(options.get("key_mask") is None for options in calls)


@pytest.mark.parametrize("lengths", [[3, 6], [2]], ids=["padded", "unpadded"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("model_type", DECODERS)
def test_left_padded_generation_keeps_its_mask_with_either_cache(model_type, cache, lengths):
    model = small_model(AutoModelForCausalLM, model_type)
    inputs, _ = padded_batch(lengths, "left")

    calls = assert_equals_eager(
        model, lambda: generated_logits(model, inputs, steps=6, cache_implementation=cache)
    )

    assert len(calls) == 6 * LAYERS
    assert not any("mask" in options for options in calls)
    assert any("key_mask" in options for options in calls) == (len(lengths) > 1)


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("model_type", ["gpt2", "mistral"])
def test_a_prompt_read_in_chunks_sees_no_empty_cache_slot(model_type, static, side):
    model = small_model(AutoModel, model_type)
    inputs, real = padded_batch([7, 12] if side else [12, 12], side)

    def run():
        cache = (
            transformers.StaticCache(model.config, max_cache_len=20)
            if static
            else transformers.DynamicCache(config=model.config)
        )
        chunks = [
            model(
                inputs["input_ids"][:, start:end],
                attention_mask=real[:, :end] if side else None,
                cache=cache,
            ).last_hidden_state
            for start, end in [(0, 3), (3, 8), (8, 9), (9, 12)]
        ]
        return torch.cat(chunks, 1)[real]

    assert_equals_eager(model, run)


@pytest.mark.parametrize("source_lengths", [[4, 11], [11, 11], [6, 6]])
@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_cross_attention_sees_the_whole_unpadded_source(model_type, source_lengths):
    model = small_model(AutoModel, model_type, is_decoder=True, add_cross_attention=True)
    inputs, real = padded_batch([3, 6], "left")
    _, real_source = padded_batch(source_lengths, "right")
    source = {
        "encoder_hidden_states": torch.randn(*real_source.shape, WIDTH),
        "encoder_attention_mask": None if real_source.all() else real_source,
    }

    calls = assert_equals_eager(model, lambda: model(**inputs, **source).last_hidden_state[real])

    assert [options.get("causal", False) for options in calls] == [True, False] * LAYERS


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_position_biases_apply_with_padding_in_an_encoder_decoder(cache):
    model = small_model(
        AutoModelForSeq2SeqLM, "t5", num_decoder_layers=LAYERS, d_ff=48, decoder_start_token_id=0
    )
    inputs, _ = padded_batch([4, 9], "right")

    calls = assert_equals_eager(
        model, lambda: generated_logits(model, inputs, cache_implementation=cache)
    )

    assert calls[0]["bias"] is not None


@pytest.mark.parametrize("kind", ["bool", "minimum", "infinite", "graded"])
@pytest.mark.parametrize("shape", [(2, 1, 9, 9), (1, 4, 9, 9), (2, 1, 1, 9)])
@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_a_mask_of_the_callers_own_is_the_whole_pattern(model_type, shape, kind):
    model = small_model(AutoModel, model_type)
    tokens = torch.randint(1, VOCABULARY, (2, 9))
    visible = torch.rand(shape) < 0.5
    visible[..., -1] = True  # No row is empty, and every row but the last sees its future.
    hidden = -torch.inf if kind == "infinite" else torch.finfo(torch.float32).min
    additive = torch.where(visible, torch.randn(shape) if kind == "graded" else 0.0, hidden)

    def run():
        # Eager attention would add a bool mask to its scores.
        use_bool = kind == "bool" and model.config._attn_implementation == "rapt"
        return model(tokens, attention_mask=visible if use_bool else additive).last_hidden_state

    assert_equals_eager(model, run)


def test_a_decoder_can_be_made_bidirectional():
    model = small_model(AutoModel, "llama")
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    calls = assert_equals_eager(model, lambda: model(tokens, is_causal=False).last_hidden_state)

    assert not any(options.get("causal") for options in calls)


@pytest.mark.parametrize("kept", [1, 3])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_model_that_keeps_the_last_rows_of_its_mask_builds_none(cache, kept):
    model = small_model(
        AutoModelForCausalLM,
        "gemma4_text",
        num_key_value_heads=2,
        head_dim=8,
        global_head_dim=8,
        sliding_window=4,
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=8,
    )
    inputs, _ = padded_batch([5, 9], "left")
    settings = {"cache_implementation": cache, "logits_to_keep": kept}

    assert_equals_eager(model, lambda: generated_logits(model, inputs, steps=2, **settings))


def test_a_model_that_edits_its_mask_gets_what_it_was_written_for():
    model = small_model(AutoModel, "falcon", alibi=True)
    inputs, real = padded_batch([3, 6], "left")

    assert_equals_eager(model, lambda: model(**inputs).last_hidden_state[real], builds_mask=True)


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype, autocast):
    model = small_model(AutoModel, "llama", num_hidden_layers=1)
    model = model if autocast else model.to(dtype)
    inputs, real = padded_batch([3, 6], "left")

    def run():
        with torch.autocast("cpu", dtype, enabled=autocast):
            return model(**inputs).last_hidden_state[real]

    # The outputs are normalised to about 1, after a handful of roundings to `dtype`.
    assert_equals_eager(model, run, {"atol": 8 * torch.finfo(dtype).eps, "rtol": 0})


# Its successor is missing from the oldest release that Rapt supports.
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "gpt_oss", "t5"])
def test_training_gives_every_parameter_the_gradient_of_eager(model_type, checkpointing):
    if model_type == "t5":
        sizes = {"num_decoder_layers": LAYERS, "d_ff": 48, "decoder_start_token_id": 0}
        model = small_model(AutoModelForSeq2SeqLM, model_type, dropout_rate=0.0, **sizes)
    else:
        no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
        model = small_model(AutoModelForCausalLM, model_type, **no_dropout)
    model.train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    inputs, real = padded_batch([3, 70, 41], "right")
    labels = inputs["input_ids"].masked_fill(~real, -100)

    @torch.enable_grad()
    def gradients():
        model.zero_grad()
        model(**inputs, labels=labels, use_cache=False).loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_equals_eager(model, gradients)


def test_attention_dropout_acts_in_training_and_follows_the_seed():
    model = small_model(AutoModel, "llama", attention_dropout=0.5)
    model.set_attn_implementation("rapt")
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    def states(seed, training):
        torch.manual_seed(seed)
        return model.train(training)(tokens).last_hidden_state

    assert torch.equal(states(1, True), states(1, True))
    assert not torch.equal(states(1, True), states(2, True))
    assert torch.equal(states(1, False), states(2, False))
