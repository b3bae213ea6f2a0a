"""The model runner that vLLM uses on GPUs, with its kernels run by Triton's interpreter.

vLLM settles on a runner as it is imported, so the engines run in a process of their own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

LONGEST = 48
# The first prompt spans several steps, and the second repeats itself for the n-grams.
PROMPTS = [list(range(3, 43)), [5, 6, 7] * 12]
DRAFTS = {
    "no draft": None,
    "ngram": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3},
    "draft model": {"method": "draft_model", "model": "target"},
    "eagle": {"method": "eagle", "model": "eagle"},
}
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}


def save_target(folder):
    """The first block leaves the window, so the runner swaps it for the null block."""
    config = transformers.MistralConfig(num_hidden_layers=2, sliding_window=20, **SIZES)
    transformers.MistralForCausalLM(config).save_pretrained(folder)


def save_eagle(folder):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **SIZES))
    model.save_pretrained(folder)
    weights = model.model.state_dict() | {"fc.weight": torch.randn(64, 128) / 8}
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def size_the_cache(worker):
    """The steps by which an engine on a GPU measures its memory, as it starts."""
    from vllm.v1.worker.gpu import warmup

    with warmup.preserve_serving_state(worker.model_runner):
        warmup.run_kv_cache_sizing_warmup(
            worker.model_runner, worker.execute_model, worker.sample_tokens
        )


def generate(draft):
    """Each prompt runs to the longest length, so that the last drafts would pass it."""
    from vllm import LLM, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory

    llm = LLM(
        "target",
        attention_backend="RAPT",
        speculative_config=draft and draft | {"num_speculative_tokens": 3},
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        block_size=16,
        max_model_len=LONGEST,
        max_num_batched_tokens=32,
        max_num_seqs=2,
        kv_cache_memory_bytes=2**20,
    )
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    assert {layer.get_attn_backend().get_name() for layer in layers} == {"RAPT"}
    llm.collective_rpc(size_the_cache)
    sampling = SamplingParams(temperature=0, max_tokens=LONGEST, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling)
    llm.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()
    return [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the models, and the tokens of each engine."""
    folder = tmp_path_factory.mktemp("engines")
    torch.manual_seed(0)
    save_target(folder / "target")
    save_eagle(folder / "eagle")
    # With no visible device, vLLM keeps a Triton that has no driver.
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__], cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize("draft", DRAFTS)
def test_greedy_tokens_follow_transformers(folder, draft):
    model = transformers.MistralForCausalLM.from_pretrained(folder / "target")
    texts = json.loads((folder / f"{draft}.json").read_text())
    for prompt, tokens in zip(PROMPTS, texts, strict=True):
        assert len(tokens) == LONGEST
        best = model(torch.tensor([tokens[:-1]])).logits[0].argmax(-1).tolist()
        assert tokens == prompt + best[len(prompt) - 1 :]


if __name__ == "__main__":
    for name, draft in DRAFTS.items():
        Path(f"{name}.json").write_text(json.dumps(generate(draft)))
