"""Transformers' `flash_attention_2` and `sdpa` are served by Rapt, with no GPU."""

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
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def _no_hub_kernels(monkeypatch):
    """Without flash-attn, Transformers would try to download a substitute."""
    monkeypatch.setattr("transformers.modeling_utils.is_kernels_available", lambda: False)


def small_model(implementation):
    config = AutoConfig.for_model(
        "mistral",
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
@pytest.mark.parametrize("implementation", [FLASH, "sdpa"])
def test_training_matches_eager_attention(implementation, padded):
    inputs = batch(padded)

    def step(model):
        logits = model(**inputs).logits[inputs["attention_mask"].bool()]
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    with install(flash_attn=implementation == FLASH, sdpa=implementation != FLASH), serving(LAYERS):
        actual = step(small_model(implementation))
    assert_close(actual, step(small_model("eager")), **TOLERANCE)


@pytest.mark.parametrize("version", [None, "2.6.3"])
def test_a_switched_model_generates_the_same(version):
    model, inputs, steps = small_model("eager").eval(), batch(padded=True), 3
    expected = model.generate(**inputs, max_new_tokens=steps, do_sample=False)
    with install(sdpa=False, flash_attn_version=version), serving(steps * LAYERS):
        model.set_attn_implementation(FLASH)
        assert_close(model.generate(**inputs, max_new_tokens=steps, do_sample=False), expected)


def test_it_is_available_only_while_rerouted():
    holders = (transformers.utils, import_utils, modeling_flash_attention_utils)
    original = import_utils.is_flash_attn_2_available
    assert not original()
    with install():
        assert all(holder.is_flash_attn_2_available() for holder in holders)
        kept = transformers.utils.is_flash_attn_2_available
        small_model(FLASH)
    assert all(holder.is_flash_attn_2_available is original for holder in holders)
    assert not kept()
    with pytest.raises(ImportError, match="doesn't seem to be installed"):
        small_model(FLASH)


def test_transformers_judges_the_presented_version():
    with install():
        assert transformers.utils.is_flash_attn_greater_or_equal("2.7")
        with install(flash_attn_version="2.2.0"):
            assert not transformers.utils.is_flash_attn_greater_or_equal("2.7")
            with pytest.raises(ImportError, match="requires at least version"):
                small_model(FLASH)
