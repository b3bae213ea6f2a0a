"""Transformers' flash-attn implementations and `sdpa` are served by Rapt, with no GPU."""

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, modeling_flash_attention_utils
from transformers.utils import import_utils

from rapt.compat import install
from support.rerouting import serving

LAYERS = 2
FLASH = "flash_attention_2"
GENERATIONS = [FLASH, "flash_attention_3", "flash_attention_4"]
GPT_OSS = {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def _no_hub_kernels(monkeypatch):
    """Without flash-attn, Transformers would try to download a substitute."""
    monkeypatch.setattr("transformers.modeling_utils.is_kernels_available", lambda: False)


def small_model(implementation, kind="mistral"):
    config = AutoConfig.for_model(
        kind,
        **(GPT_OSS if kind == "gpt_oss" else {}),
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=4,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=implementation)


def batch(padded):
    tokens = torch.randint(1, 64, (2, 9))
    mask = torch.arange(9) >= torch.tensor([[0], [3 if padded else 0]])
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
@pytest.mark.parametrize(
    ("implementation", "kind"),
    # Only FlashAttention 4 takes the sinks of gpt-oss.
    [*((name, "mistral") for name in (*GENERATIONS, "sdpa")), ("flash_attention_4", "gpt_oss")],
)
def test_training_matches_eager_attention(implementation, kind, padded):
    inputs = batch(padded)

    def step(model):
        logits = model(**inputs).logits[inputs["attention_mask"].bool()]
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    is_sdpa = implementation == "sdpa"
    with install(flash_attn=not is_sdpa, sdpa=is_sdpa), serving(LAYERS):
        actual = step(small_model(implementation, kind))
    assert_close(actual, step(small_model("eager", kind)), **TOLERANCE)


@pytest.mark.parametrize("implementation", GENERATIONS)
def test_packed_documents_do_not_see_each_other(implementation):
    documents = torch.randint(1, 64, (1, 9)).split([3, 6], 1)
    positions = torch.cat([torch.arange(3), torch.arange(6)])[None]
    with install(sdpa=False), serving(LAYERS):
        model = small_model(implementation)
        actual = model(torch.cat(documents, 1), position_ids=positions, use_cache=False).logits
    eager = small_model("eager")
    assert_close(actual, torch.cat([eager(x).logits for x in documents], 1), **TOLERANCE)


def generate_continuously(model):
    results = model.generate_batch(
        [[5, 6, 7, 8, 9, 10], [11, 12]],
        transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16),
        progress_bar=False,
    )
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize(
    ("implementation", "kind", "dtype"),
    [
        *((name, "mistral", torch.float32) for name in GENERATIONS),
        # Transformers would move this one to flash-attn, and from there to a kernel on the Hub.
        ("eager", "gpt_oss", torch.bfloat16),
    ],
)
def test_continuous_batching_generates_the_same(implementation, kind, dtype):
    expected = generate_continuously(small_model("eager", kind).to(dtype).eval())
    assert list(map(len, expected)) == [3, 3]
    with install(sdpa=False):
        assert generate_continuously(small_model(implementation, kind).to(dtype).eval()) == expected


@pytest.mark.parametrize(
    ("implementation", "version"), [(FLASH, "2.6.3"), *((name, None) for name in GENERATIONS)]
)
def test_a_switched_model_generates_the_same(implementation, version):
    model, inputs, steps = small_model("eager").eval(), batch(padded=True), 3
    expected = model.generate(**inputs, max_new_tokens=steps, do_sample=False)
    with install(sdpa=False, flash_attn_version=version), serving(steps * LAYERS):
        model.set_attn_implementation(implementation)
        assert_close(model.generate(**inputs, max_new_tokens=steps, do_sample=False), expected)


@pytest.mark.parametrize("implementation", GENERATIONS)
def test_it_is_available_only_while_rerouted(implementation):
    holders = (transformers.utils, import_utils, modeling_flash_attention_utils)
    check = f"is_flash_attn_{implementation[-1]}_available"
    original = getattr(import_utils, check)
    assert not original()
    with install():
        assert all(getattr(holder, check)() for holder in holders)
        kept = getattr(transformers.utils, check)
        small_model(implementation)
    assert all(getattr(holder, check) is original for holder in holders)
    assert not kept()
    with pytest.raises(ImportError, match="doesn't seem to be installed"):
        small_model(implementation)


def test_transformers_judges_the_presented_version():
    with install():
        assert transformers.utils.is_flash_attn_greater_or_equal("2.7")
        with install(flash_attn_version="2.2.0"):
            assert not transformers.utils.is_flash_attn_greater_or_equal("2.7")
            with pytest.raises(ImportError, match="requires at least version"):
                small_model(FLASH)
