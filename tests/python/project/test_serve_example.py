"""The serving example gives each prompt what Transformers gives it alone."""

import importlib
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import rapt.transformers

NEW_TOKENS = 8


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module("serve")


def generated_alone(model, prompt):
    model.set_attn_implementation("eager")
    tokens = torch.tensor([prompt])
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    generated = model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)
    return generated[0, len(prompt) :].tolist()


def test_a_small_random_model_in_too_few_pages_for_separate_prefixes(example):
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 99, "initializer_range": 0.5}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).train(False)
    prefix, *endings = (torch.randint(1, 99, (length,)).tolist() for length in (70, 1, 12, 30))
    cache = example.make_cache(model, 10)
    answers = example.serve(model, cache, prefix, endings, NEW_TOKENS)
    assert answers == [generated_alone(model, prefix + ending) for ending in endings]
    assert cache.free_pages == 10


@pytest.mark.download
def test_the_pretrained_model_prints_transformers_own_text(example, monkeypatch, capsys):
    rapt.transformers.register()
    model, tokenizer = example.load_model()
    if tokenizer is None:
        pytest.skip(f"{example.MODEL} is not cached and cannot be downloaded")
    monkeypatch.setattr(example, "load_model", lambda: (model, tokenizer))
    monkeypatch.setattr("sys.argv", ["serve.py", f"--new-tokens={NEW_TOKENS}"])
    example.main()
    printed = " ".join(capsys.readouterr().out.split())
    for ending in example.ENDINGS:
        text = tokenizer.decode(generated_alone(model, tokenizer.encode(example.PREFIX + ending)))
        assert " ".join(f"{ending} Continuation {text}".split()) in printed
