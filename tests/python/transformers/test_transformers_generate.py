"""`generate` on Rapt's cache, against the same model on the default cache."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache, StaticCache

from rapt.transformers import Cache
from support.models import GROUPED, LAYERS, TOLERANCE, VOCABULARY, padded_batch, small_model

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_ssm": 32, "mamba_d_state": 4}
MODELS = {
    "llama": {},
    "gemma2": {},
    "llama4_text": {},
    "deepseek_v3": {},
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "falcon_h1": {**GROUPED, **MAMBA, "mamba_chunk_size": 4},
    "gemma4_text": {
        **GROUPED,
        "global_head_dim": 8,
        "sliding_window": 4,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "t5": {"num_decoder_layers": LAYERS, "d_ff": 48, "decoder_start_token_id": 0},
}
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "samples": {"do_sample": True, "num_return_sequences": 2},
}


def model_of(model_type, implementation="rapt"):
    auto_class = AutoModelForSeq2SeqLM if model_type == "t5" else AutoModelForCausalLM
    return small_model(auto_class, model_type, implementation, **MODELS.get(model_type, {}))


def generate(model, inputs, steps=20, **settings):
    """Twenty steps outgrow the room that a short prompt is given."""
    torch.manual_seed(1)
    return model.generate(
        **inputs, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True, **settings
    )


def cache_of(output):
    cache = output[-1]  # Its name depends on the release.
    return getattr(cache, "self_attention_cache", cache)


def assert_same_text(actual, expected, **tolerance):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits, **(tolerance or {"rtol": 0, "atol": 0}))


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("model_type", MODELS)
def test_a_plain_call_uses_the_cache_and_gives_the_bits_of_the_default(model_type, search):
    model = model_of(model_type)
    inputs, _ = padded_batch([3, 7], "left")

    actual = generate(model, inputs, **SEARCHES[search])
    expected = generate(model, inputs, **SEARCHES[search], cache_implementation="dynamic")

    assert type(cache_of(actual)) is Cache
    assert type(cache_of(expected)) is DynamicCache
    assert_same_text(actual, expected)


@pytest.mark.parametrize("search", ["greedy", "beams"])
@pytest.mark.parametrize("model_type", MODELS)
def test_nothing_in_generate_keeps_a_layer_from_appending_in_place(model_type, search, monkeypatch):
    update, moves = Cache.update, []

    def watched(cache, keys, values, index, *args, **kwargs):
        layer = cache.layers[index]
        before = layer.keys.untyped_storage().data_ptr() if layer.is_initialized else None
        states = update(cache, keys, values, index, *args, **kwargs)
        moves.append(before not in (None, layer.keys.untyped_storage().data_ptr()))
        return states

    monkeypatch.setattr(Cache, "update", watched)
    generate(model_of(model_type), padded_batch([3, 7], "left")[0], 5, **SEARCHES[search])

    assert len(moves) >= 5
    assert not any(moves)


@pytest.mark.parametrize("helper", ["assistant_model", "prompt_lookup_num_tokens"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "t5"])
def test_assisted_decoding_gives_the_greedy_text(model_type, helper):
    model = model_of(model_type)
    inputs = {"input_ids": torch.randint(1, 5, (1, 12))}
    draft = {helper: model_of(model_type) if helper == "assistant_model" else 3}

    actual = generate(model, inputs, **draft)

    assert type(cache_of(actual)) is Cache
    assert_same_text(actual, generate(model, inputs, cache_implementation="dynamic"), **TOLERANCE)


def test_the_callers_choice_and_other_implementations_are_left_alone():
    model = model_of("llama")
    inputs, _ = padded_batch([3, 7], "left")
    own = DynamicCache(config=model.config)

    assert cache_of(generate(model, inputs, 2, cache=own)) is own
    assert type(cache_of(generate(model, inputs, 2, cache_implementation="static"))) is StaticCache
    assert not isinstance(cache_of(generate(model, inputs, 2, use_cache=False)), DynamicCache)
    model.set_attn_implementation("sdpa")
    assert type(cache_of(generate(model, inputs, 2))) is DynamicCache


@pytest.mark.parametrize("implementation", ["rapt", "sdpa"])
@pytest.mark.parametrize("model_type", ["qwen2", "lfm2"])
def test_a_returned_cache_continues_the_text_as_do_its_copies(model_type, implementation):
    model = model_of(model_type)
    inputs = {"input_ids": torch.randint(1, VOCABULARY, (2, 7))}
    whole = generate(model, inputs, 10, cache_implementation="dynamic")
    with torch.inference_mode(model_type == "qwen2"):
        start = generate(model, inputs, 4)
    cache = cache_of(start)
    model.set_attn_implementation(implementation)

    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        rest = generate(model, {"input_ids": start.sequences}, 6, cache=each)
        assert torch.equal(rest.sequences, whole.sequences)
        assert_close(rest.logits, whole.logits[4:], **TOLERANCE)


def test_a_loss_over_several_steps_has_the_gradients_of_the_default_cache():
    model = model_of("gemma2")
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    def gradients(cache):
        with torch.no_grad():
            model(tokens[:, :5], cache=cache)
        steps = [model(tokens[:, [i]], cache=cache).logits for i in range(5, 9)]
        return torch.autograd.grad(torch.cat(steps).square().sum(), list(model.parameters()))

    assert_close(gradients(Cache(model.config)), gradients(DynamicCache(config=model.config)))
