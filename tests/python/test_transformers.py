"""Whole Transformers models on Rapt, against the same models on eager attention."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    masking_utils,
)

import rapt

VOCABULARY, WIDTH, LAYERS = 64, 32, 2
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    # With the default of 0.02 attention is nearly uniform, and a wrong scale would not show.
    "initializer_range": 0.2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
# Every pattern here is a band, which needs no mask array.
DECODERS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "codegen": {"rotary_dim": 4},
    "falcon": {},
    "gptj": {"rotary_dim": 4},
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 4},
    "gemma2": {**GROUPED, "sliding_window": 4, "attn_logit_softcapping": 0.2},
    "gpt_oss": {**GROUPED, "sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}
ENCODERS = {"bert": {}, "modernbert": {"local_attention": 4}}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def _registered():
    rapt.transformers.register()


@pytest.fixture
def no_quadratic_mask(monkeypatch):
    """Fails a test whose run on Rapt builds a mask array."""
    build = masking_utils.sdpa_mask

    def build_for_eager_only(**description):
        config = description.get("config")
        assert config is not None, "a quadratic mask was built"
        assert config._attn_implementation == "eager"
        return build(**description)

    monkeypatch.setattr(masking_utils, "sdpa_mask", build_for_eager_only)


def small_model(auto_class, model_type, **settings):
    settings = {**SIZES, **(DECODERS | ENCODERS).get(model_type, {}), **settings}
    return auto_class.from_config(AutoConfig.for_model(model_type, **settings)).eval()


def padded_batch(lengths, side):
    """Model inputs for sequences of the given lengths, and where the real tokens are."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if side == "left" else real
    tokens = torch.randint(1, VOCABULARY, real.shape) * real
    return {"input_ids": tokens, "attention_mask": real.long()}, real


def assert_equals_eager(model, run, tolerance=TOLERANCE):
    """Compare `run()` on both implementations; return the keywords of each call that Rapt got."""
    attention, calls = rapt.attention, []

    def record(*arrays, **options):
        calls.append(options)
        return attention(*arrays, **options)

    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(rapt, "attention", record)
        model.set_attn_implementation("eager")
        expected = run()
        assert not calls
        model.set_attn_implementation("rapt")
        actual = run()
    assert calls, "Rapt was never called"
    assert_close(actual, expected, **tolerance)
    return calls


def generated_logits(model, inputs, steps=6, **settings):
    output = model.generate(
        **inputs,
        max_new_tokens=steps,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    return torch.stack(output.logits)


@pytest.mark.usefixtures("no_quadratic_mask")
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


@pytest.mark.usefixtures("no_quadratic_mask")
@pytest.mark.parametrize("padding", [None, torch.ones(2, 9)])
@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_a_batch_without_padding_needs_no_mask(model_type, padding):
    model = small_model(AutoModel, model_type)
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    calls = assert_equals_eager(model, lambda: model(tokens, attention_mask=padding)[0])

    assert all(options.get("key_mask") is None for options in calls)


@pytest.mark.usefixtures("no_quadratic_mask")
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


@pytest.mark.usefixtures("no_quadratic_mask")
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


@pytest.mark.usefixtures("no_quadratic_mask")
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


@pytest.mark.usefixtures("no_quadratic_mask")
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


def test_sequences_packed_by_their_positions_stay_apart():
    model = small_model(AutoModel, "gpt2")
    tokens = torch.randint(1, VOCABULARY, (1, 9))
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]])

    calls = assert_equals_eager(
        model, lambda: model(tokens, position_ids=positions, use_cache=False).last_hidden_state
    )

    assert calls[0]["mask"].dtype == torch.bool


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_chunked_attention_is_not_taken_for_a_window(cache):
    model = small_model(
        AutoModelForCausalLM,
        "llama4_text",
        **GROUPED,
        attention_chunk_size=4,
        intermediate_size_mlp=48,
        num_local_experts=2,
    )
    inputs, _ = padded_batch([3, 6], "left")

    assert_equals_eager(model, lambda: generated_logits(model, inputs, cache_implementation=cache))


def test_an_overlay_on_the_causal_mask_is_kept():
    model = small_model(AutoModel, "gpt2")
    inputs, real = padded_batch([6, 9], "right")

    def run():
        prefix_mask = masking_utils.create_causal_mask(
            model.config,
            torch.empty(2, 9, WIDTH),
            real,
            None,
            or_mask_function=lambda batch, head, query, key: key < 4,
        )
        return model(inputs["input_ids"], attention_mask=prefix_mask).last_hidden_state[real]

    assert_equals_eager(model, run)


def test_a_decoder_can_be_made_bidirectional():
    model = small_model(AutoModel, "llama")
    tokens = torch.randint(1, VOCABULARY, (2, 9))

    calls = assert_equals_eager(model, lambda: model(tokens, is_causal=False).last_hidden_state)

    assert not any(options.get("causal") for options in calls)


def test_a_model_that_edits_its_mask_gets_what_it_was_written_for():
    model = small_model(AutoModel, "falcon", alibi=True)
    inputs, real = padded_batch([3, 6], "left")

    assert_equals_eager(model, lambda: model(**inputs).last_hidden_state[real])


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


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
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
        model.gradient_checkpointing_enable()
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


SENTENCES = [
    "Attention weighs every earlier word before it chooses the next one, however long the text is.",
    "The capital of France is",
]


def pretrained(auto_class, name, **tokenizer_settings):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **tokenizer_settings)
        model = auto_class.from_pretrained(name, attn_implementation="rapt")
    except OSError as error:
        pytest.skip(f"{name} is not cached and cannot be downloaded: {error}")
    return model, tokenizer(SENTENCES, padding=True, return_tensors="pt")


@pytest.mark.download
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_pretrained_distilgpt2_generates_what_eager_does(cache):
    model, inputs = pretrained(
        AutoModelForCausalLM,
        "distilbert/distilgpt2",
        padding_side="left",
        pad_token="<|endoftext|>",
    )
    assert_equals_eager(model, lambda: generated_logits(model, inputs, cache_implementation=cache))


@pytest.mark.download
def test_pretrained_bert_predicts_what_eager_does():
    model, inputs = pretrained(AutoModelForMaskedLM, "google-bert/bert-base-uncased")
    real = inputs["attention_mask"].bool()
    assert_equals_eager(model, lambda: model(**inputs).logits[real])
