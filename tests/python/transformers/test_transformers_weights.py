"""`output_attentions=True` gives what eager attention gives."""

import importlib
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AttentionInterface, AutoModel, AutoModelForCausalLM

import rapt
from support.derivatives import WAYS
from support.graphs import needs_whole_models
from support.models import (
    CHUNKED,
    DECODERS,
    ENCODERS,
    LAYERS,
    TOLERANCE,
    VOCABULARY,
    assert_equals_eager,
    padded_batch,
    small_model,
)

T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": LAYERS, "dropout_rate": 0.0}


def tokens(length=9):
    return torch.randint(1, VOCABULARY, (2, length))


@pytest.mark.parametrize("model_type", [*DECODERS, *ENCODERS, *CHUNKED])
def test_the_weights_of_a_padded_batch(model_type):
    model = small_model(AutoModel, model_type)
    inputs, real = padded_batch([3, 70, 41], "left")

    def real_rows():
        layers = model(**inputs, output_attentions=True).attentions
        assert len(layers) == LAYERS
        return [weights.transpose(1, 2)[real] for weights in layers]

    assert_equals_eager(model, real_rows)


def test_an_encoder_decoder_gives_all_three_kinds():
    model, source, target = small_model(AutoModel, "t5", **T5), tokens(), tokens(5)

    def all_kinds():
        result = model(source, decoder_input_ids=target, output_attentions=True)
        return result.encoder_attentions, result.decoder_attentions, result.cross_attentions

    assert_equals_eager(model, all_kinds, builds_mask=True)


@pytest.mark.parametrize("model_type", ["gpt2", "mistral"])
def test_each_step_of_generation(model_type):
    model, prompt = small_model(AutoModelForCausalLM, model_type), tokens()
    settings = {"output_attentions": True, "return_dict_in_generate": True, "do_sample": False}
    assert_equals_eager(
        model, lambda: model.generate(prompt, max_new_tokens=3, **settings).attentions
    )


def test_none_are_formed_unless_asked_for(monkeypatch):
    monkeypatch.setattr(rapt, "weights", None)
    model = small_model(AutoModel, "gpt2", "rapt")
    assert model(tokens(), output_hidden_states=True).attentions is None


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(
    ("model_type", "how"),
    [
        ("gpt_oss", "plain"),
        ("t5", "plain"),
        ("gpt2", "checkpointed"),
        pytest.param("llama", "compiled", marks=needs_whole_models),
    ],
)
def test_a_loss_on_the_weights_has_the_gradients_of_eager(model_type, how):
    settings = {"t5": T5, "gpt2": dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0.0)}
    model = small_model(AutoModel, model_type, **settings.get(model_type, {})).train()
    inputs = {"input_ids": tokens(), "use_cache": False, "output_attentions": True}
    if model_type == "t5":
        inputs["decoder_input_ids"] = tokens(5)
    if how == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def gradients(implementation, run):
        model.set_attn_implementation(implementation)
        model.zero_grad()
        result = run(**inputs)
        layers = [x for name in result if name.endswith("attentions") for x in result[name]]
        (result[0].mean() + sum(weights.square().sum() for weights in layers)).backward()
        return {name: x.grad for name, x in model.named_parameters()}

    expected = gradients("eager", model)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if how == "compiled" else model
    assert_close(gradients("rapt", run), expected, atol=1e-3, rtol=1e-3)


@pytest.fixture
def attend():
    rapt.transformers.register()
    return AttentionInterface()["rapt"]


@pytest.mark.parametrize("keys", [20, 1100])
def test_dropout_drops_the_same_pairs_from_both_and_from_the_gradients(attend, keys):
    q = torch.randn(1, 2, 7, 8, requires_grad=True)
    k, v = torch.randn(2, 1, 2, keys, 8)
    out, weights = attend(torch.nn.Module(), q, k, v, None, dropout=0.5, output_attentions=True)
    assert 0.3 < (weights == 0).float().mean() < 0.7
    again = (weights @ v).transpose(1, 2)
    assert_close(again, out, **TOLERANCE)
    assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (again, out)), **TOLERANCE)


def weights_of(attend, q, k):
    return attend(torch.nn.Module(), q, k, k, None, output_attentions=True)[1]


@pytest.mark.parametrize("way", ["dual tensors", "jvp", "gradient penalty"])
def test_the_weights_have_tangents_and_second_derivatives(attend, way):
    q, k = torch.randn(2, 1, 2, 5, 8)
    expected = WAYS[way](lambda q: (q @ k.mT / 8**0.5).softmax(-1), q)
    assert_close(WAYS[way](lambda q: weights_of(attend, q, k), q), expected, **TOLERANCE)


def test_keys_that_changed_before_the_backward_pass_are_refused(attend):
    q, k = torch.randn(1, 2, 5, 8, requires_grad=True), torch.randn(1, 2, 5, 8)
    weights = weights_of(attend, q, k)
    k.zero_()
    with pytest.raises(rapt.ArgumentError, match="in place"):
        weights.square().sum().backward()


def test_autograd_and_torch_func_differentiate_weights_whose_keys_come_from_the_queries(attend):
    q = torch.randn(1, 2, 5, 8, requires_grad=True)

    def loss(q):
        return weights_of(attend, q, q.cos()).square().sum()

    (expected,) = torch.autograd.grad((q @ q.cos().mT / 8**0.5).softmax(-1).square().sum(), q)
    assert_close(torch.autograd.grad(loss(q), q)[0], expected, **TOLERANCE)
    assert_close(torch.func.grad(loss)(q), expected, **TOLERANCE)


def test_packed_sequences_with_no_mask_are_refused(attend):
    heads, offsets = torch.zeros(1, 1, 4, 8), torch.tensor([0, 1, 4])
    packed = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    with pytest.raises(rapt.UnsupportedError, match="output_attentions"):
        attend(torch.nn.Module(), heads, heads, heads, None, **packed, output_attentions=True)


@pytest.mark.download
def test_the_example_draws_a_pretrained_model(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    example = importlib.import_module("draw_attention")
    rapt.transformers.register()
    model, tokenizer = example.load_model()
    if tokenizer is None:
        pytest.skip(f"{example.MODEL} is not cached and cannot be downloaded")
    monkeypatch.setattr(example, "load_model", lambda: (model, tokenizer))
    monkeypatch.setattr("sys.argv", ["draw_attention.py", "--output", str(tmp_path / "heads.png")])
    example.main()
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")
    assert "heads.png" in capsys.readouterr().out
    ids = tokenizer(example.SENTENCE, return_tensors="pt").input_ids
    assert_equals_eager(model, lambda: example.weights_of(model, ids, example.LAYER))
