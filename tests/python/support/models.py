"""Small Transformers models, and comparing their runs on Rapt and on eager attention."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, masking_utils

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
    "qwen2": {**GROUPED, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 4},
    "gemma2": {**GROUPED, "sliding_window": 4, "attn_logit_softcapping": 0.2},
    "gpt_oss": {**GROUPED, "sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
        "first_k_dense_replace": LAYERS,
    },
}
ENCODERS = {"bert": {}, "modernbert": {"local_attention": 4}}
CHUNKED = {
    "llama4_text": {
        **GROUPED,
        "attention_chunk_size": 4,
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
    }
}
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def small_model(auto_class, model_type, attn_implementation="eager", **settings):
    rapt.transformers.register()
    settings = {**SIZES, **(DECODERS | ENCODERS | CHUNKED).get(model_type, {}), **settings}
    config = AutoConfig.for_model(model_type, **settings)
    return auto_class.from_config(config, attn_implementation=attn_implementation).eval()


def padded_batch(lengths, side):
    """Model inputs for sequences of the given lengths, and where the real tokens are."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if side == "left" else real
    tokens = torch.randint(1, VOCABULARY, real.shape) * real
    return {"input_ids": tokens, "attention_mask": real.long()}, real


def _one_row_only(build):
    def checked(**description):
        assert description["q_length"] == 1, "a quadratic mask was built"
        return build(**description)

    return checked


def assert_equals_eager(model, run, tolerance=TOLERANCE, builds_mask=False):
    """Compare `run()` on both implementations; return the keywords of each call that Rapt got.

    Unless `builds_mask`, the run on Rapt must build no mask array of more than one query.
    """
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
        if not builds_mask:
            patch.setattr(masking_utils, "sdpa_mask", _one_row_only(masking_utils.sdpa_mask))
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
