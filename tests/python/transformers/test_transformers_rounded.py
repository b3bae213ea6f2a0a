"""A `Cache` with a type of its own, against a default cache that is handed rounded states."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

import rapt
from rapt.compat.flash_attn import flash_attn_func
from rapt.transformers import Cache
from support.graphs import compiled, needs_whole_models
from support.models import (
    LAYERS,
    TOLERANCE,
    VOCABULARY,
    generated_logits,
    padded_batch,
    small_model,
)

LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
every_type = pytest.mark.parametrize("dtype", [*LARGEST, torch.bfloat16], ids=str)
eight_bits = pytest.mark.parametrize("dtype", LARGEST, ids=str)


def rounded(states, dtype):
    """The definition: each token's largest number in each head becomes the type's largest."""
    if dtype not in LARGEST:
        return states.to(dtype).to(states.dtype)
    scale = states.abs().amax(-1, keepdim=True).clamp(min=1e-30) / LARGEST[dtype]
    scaled = (states / scale).clamp(-LARGEST[dtype], LARGEST[dtype])
    return (scaled.round() if dtype is torch.int8 else scaled.to(dtype).to(states.dtype)) * scale


class Expected(DynamicCache):
    def __init__(self, config, dtype):
        super().__init__(config=config)
        self.stored_type = dtype

    def update(self, keys, values, layer_idx, *args, **kwargs):
        keys, values = (x + (rounded(x, self.stored_type) - x).detach() for x in (keys, values))
        return super().update(keys, values, layer_idx, *args, **kwargs)


def caches_for(config, dtype):
    return Cache(config, dtype=dtype), Expected(config, dtype)


def one_layer(dtype, tokens=5):
    caches = caches_for(LlamaConfig(num_hidden_layers=1), dtype)
    append(caches, tokens)
    return caches


def append(caches, tokens, batch=2):
    # Tokens and heads differ in size by far more than one scale could cover.
    new = torch.randn(2, batch, 3, tokens, 16) * 10 ** torch.randn(2, batch, 3, tokens, 1)
    return [cache.update(*new, 0) for cache in caches]


def assert_equal_values(actual, expected):
    assert_close([torch.clone(x) for x in actual[:2]], list(expected[:2]), rtol=1e-5, atol=0)


@every_type
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    ("model_type", "implementation"),
    [("llama", "rapt"), ("gpt_oss", "rapt"), ("deepseek_v3", "rapt"), ("qwen2", "sdpa")],
)
def test_a_model_reads_the_rounded_values(model_type, implementation, beams, dtype):
    model = small_model(AutoModelForCausalLM, model_type, implementation)
    inputs, _ = padded_batch([3, 7], "left")

    actual, expected = (
        generated_logits(model, inputs, num_beams=beams, cache=cache)
        for cache in caches_for(model.config, dtype)
    )

    assert_close(actual, expected, **TOLERANCE)


@eight_bits
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_attention_reads_the_eight_bits_where_they_lie(dtype, autocast, monkeypatch):
    model = small_model(AutoModelForCausalLM, "llama", "rapt")
    inputs, _ = padded_batch([3, 7], "left")
    attention_cached, read = rapt.attention_cached, []

    def record(q, k, *arguments, **options):
        read.append((k.dtype, k.data_ptr()))
        return attention_cached(q, k, *arguments, **options)

    monkeypatch.setattr(rapt, "attention_cached", record)
    with torch.autocast("cpu", enabled=autocast):
        generated_logits(model, inputs, steps=3, cache=Cache(model.config, dtype=dtype))

    assert read == read[:LAYERS] * 3
    assert [stored_type for stored_type, _ in read] == [dtype] * 3 * LAYERS


@every_type
def test_the_caches_own_operations_keep_its_type_and_its_values(dtype):
    ours, expected = one_layer(dtype, 300)
    held = append((ours, expected), 1)
    for change, batch in [
        (lambda cache: cache.crop(-2), 2),
        (lambda cache: cache.reorder_cache(torch.tensor([1, 1])), 2),
        (lambda cache: cache.batch_repeat_interleave(2), 4),
        (lambda cache: cache.batch_select_indices(torch.tensor([3, 0, 1])), 3),
    ]:
        change(ours), change(expected)
        keys = ours.layers[0].keys
        assert len(pickle.dumps(ours)) < 2 * 1.3 * keys.numel() * (dtype.itemsize + 0.25) + 8000
        assert_equal_values(*append((ours, expected), 2, batch))
    assert_equal_values(*held)
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours
    *results, last = append((*copies, expected), 1, 3)
    for result in results:
        assert_equal_values(result, last)


@every_type
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_operation_sees_the_values_and_an_edit_is_stored(dtype, mode):
    with mode():
        caches = one_layer(dtype)
        ours, expected = (cache.layers[0].keys for cache in caches)
        for read in (
            lambda x: x.transpose(1, 2).reshape(2, 5, -1),
            lambda x: torch.cat([x[..., :4], x[..., 9:]], -1),
            lambda x: x[1] * x[:, :, -1:].sum(),
            lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1),
            lambda x: x.index_select(3, torch.tensor([2, 0])).repeat_interleave(2, 1),
            lambda x: torch.tensor(x.tolist()) + torch.tensor(x.numpy()),
        ):
            assert_close(read(ours), read(expected))
        for keys in (ours, expected):
            keys[:, :, -1:] = keys[:, :, :1]
            keys[:, 1:].mul_(2)
        assert_equal_values(*append(caches, 1))


MODES = [torch.no_grad, torch.inference_mode]


def double_by_assignment(keys):
    keys[0, :, :, :4] *= 2


EDITS = {
    "row": lambda x: x[0].mul_(2),
    "channels": lambda x: x[..., 3:9].zero_(),
    "assignment": double_by_assignment,
    "transposed": lambda x: x.transpose(1, 2)[1, -1].fill_(3),
    "reshaped": lambda x: x.reshape(6, 5, 16)[4].neg_(),
    "chunks": lambda x: x.chunk(2, -1)[1].copy_(x.chunk(2, -1)[0]),
    "iterated": lambda x: [row.mul_(n + 2) for n, row in enumerate(x)],
    "data": lambda x: x.data.narrow(2, 1, 2).index_fill_(1, torch.tensor([2]), 1),
    "copy": lambda x: x.transpose(1, 2).reshape(2, -1).zero_(),
}


@every_type
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("filling", MODES)
@pytest.mark.parametrize("editing", MODES)
def test_an_edit_through_any_view_is_stored_and_seen_by_others(dtype, edit, filling, editing):
    with filling():
        keys = one_layer(dtype)[0].layers[0].keys
    expected, earlier_view = keys.clone(), keys.permute(3, 0, 1, 2)

    with (filling if filling is torch.inference_mode else editing)():
        EDITS[edit](keys), EDITS[edit](expected)

    assert_close(keys.clone(), rounded(expected, dtype), rtol=1e-5, atol=0)
    for view in (
        earlier_view,
        copy.deepcopy(earlier_view),
        pickle.loads(pickle.dumps(earlier_view)),
    ):
        assert torch.equal(view, keys.clone().permute(3, 0, 1, 2))


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: torch.mul(x, 2, out=x),
        lambda x: torch.ones(3, 5, 16, out=x[0]),
        lambda x: torch._foreach_mul_([x], 2),
        lambda x: x.transpose_(0, 1),
        lambda x: x.view(torch.int32).zero_(),
    ],
    ids=["out", "out of a view", "foreach", "shape", "bits"],
)
def test_an_edit_that_cannot_be_stored_is_refused(edit):
    keys = one_layer(torch.int8)[0].layers[0].keys
    before = keys.clone()

    with pytest.raises(rapt.UnsupportedError, match="cannot store"):
        edit(keys)
    with pytest.raises(ValueError, match="read-only"):
        keys.numpy()[0] = 0

    assert torch.equal(keys.view(torch.int32), before.view(torch.int32))


def test_rapts_functions_read_the_values_and_nothing_may_borrow_them_to_write():
    keys = one_layer(torch.int8)[0].layers[0].keys.transpose(1, 2)
    values, q = keys.clone(), torch.randn(2, 5, 3, 16, requires_grad=True)

    actual, expected = (flash_attn_func(q, x, x) for x in (keys, values))

    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(out.sum(), q)[0] for out in (actual, expected)))
    assert f"{keys[0, 0, 0, 0]:.3f}" == f"{values[0, 0, 0, 0]:.3f}"
    with pytest.raises(rapt.ArgumentTypeError, match="expected a plain tensor"):
        rapt.attention(values, values, values, out=keys)
    with pytest.raises(rapt.ArgumentTypeError, match="expected a plain tensor"):
        rapt.write_cache(keys, values, values[0, :1].clone(), values[0, :1].clone(), [0])
    with pytest.raises(BufferError, match="clone"):
        torch.from_dlpack(keys)


@every_type
@pytest.mark.parametrize("trained", ["q_proj", "k_proj"])
def test_gradients_pass_through_the_rounding_of_new_tokens(dtype, trained):
    model = small_model(AutoModelForCausalLM, "llama", "rapt").requires_grad_(False)
    weight = getattr(model.model.layers[0].self_attn, trained).weight.requires_grad_()
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    def results(cache):
        with torch.no_grad():
            model(tokens[:, :5], cache=cache)
        logits = model(tokens[:, 5:], cache=cache).logits
        return logits, torch.autograd.grad(logits.square().mean(), weight)

    assert_close(*map(results, caches_for(model.config, dtype)), **TOLERANCE)


@torch.no_grad()
def test_attention_weights_are_those_of_the_rounded_keys():
    model = small_model(AutoModelForCausalLM, "llama", "rapt")
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    actual, expected = (
        model(tokens, cache=cache, output_attentions=True).attentions
        for cache in caches_for(model.config, torch.int8)
    )

    assert_close(actual, expected, **TOLERANCE)


@needs_whole_models
@torch.no_grad()
@pytest.mark.parametrize("dtype", [None, torch.int8], ids=str)
def test_compiled_steps_mix_with_eager_ones(dtype):
    torch.compiler.reset()
    model = small_model(AutoModelForCausalLM, "llama", "rapt", num_hidden_layers=1)
    tokens = torch.randint(1, VOCABULARY, (2, 8)).split([5, 1, 1, 1], 1)
    ours, expected = (
        Cache(model.config, dtype=dtype),
        Expected(model.config, dtype or torch.float32),
    )
    whole = compiled(model, "aot_eager")

    for run, some in zip([whole, model, whole, model], tokens, strict=True):
        logits = run(some, cache=ours).logits
        assert_close(logits, model(some, cache=expected).logits, **TOLERANCE)


@every_type
def test_keys_and_values_may_differ_in_heads_and_be_replaced_but_must_fit(dtype):
    caches = ours, expected = caches_for(LlamaConfig(num_hidden_layers=1), dtype)
    new = torch.randn(2, 1, 3, 16), torch.randn(2, 4, 3, 8)
    assert_equal_values(*[cache.update(*new, 0) for cache in caches])
    keys = torch.randn(2, 1, 3, 16)
    ours.layers[0].keys, expected.layers[0].keys = keys, rounded(keys, dtype)

    with pytest.raises(rapt.ArgumentError, match=r"\(1, 4, 3, 8\); expected \(2, 4, tokens, 8\)"):
        ours.update(new[0], new[1][:1], 0)

    assert_equal_values(*[cache.update(*new, 0) for cache in caches])


def test_a_number_that_int8_cannot_hold_is_refused_and_nothing_is_stored():
    ours, expected = one_layer(torch.int8)
    bad = torch.full((2, 3, 1, 16), torch.nan)

    with pytest.raises(rapt.ArgumentError, match="finite"):
        ours.update(bad, bad, 0)

    assert_equal_values(*append((ours, expected), 1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e5m2, "int8"], ids=str)
def test_other_types_are_refused(dtype):
    with pytest.raises(rapt.ArgumentTypeError, match=r"dtype is .*; expected None or one of"):
        Cache(LlamaConfig(), dtype=dtype)
