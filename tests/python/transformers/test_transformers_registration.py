"""Selecting Rapt in Transformers: every route works, and every route refuses a bypassing model."""

import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel

import rapt

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
BYPASSING = {
    "bloom": "BloomModel",
    "git": "GitModel",
    "mpt": "MptModel",
    "xglm": "XGLMModel",
}


@pytest.fixture(autouse=True)
def _registered():
    rapt.transformers.register()


def small_config(model_type):
    special_tokens = {"bos_token_id": 0, "eos_token_id": 0}
    extra = {"vision_config": SIZES} if model_type == "git" else {}
    return AutoConfig.for_model(model_type, **SIZES, **special_tokens, **extra)


def from_config(config, folder):
    return AutoModel.from_config(config, attn_implementation="rapt")


def from_pretrained(config, folder):
    AutoModel.from_config(config).save_pretrained(folder)
    return AutoModel.from_pretrained(folder, attn_implementation="rapt")


def by_switching(config, folder):
    model = AutoModel.from_config(config)
    model.set_attn_implementation("rapt")
    return model


ROUTES = [from_config, from_pretrained, by_switching]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_every_route_leads_to_rapt(model_type, route, tmp_path, monkeypatch):
    class Reached(Exception):
        pass

    def attention(*arrays, **options):
        raise Reached

    model = route(small_config(model_type), tmp_path)
    monkeypatch.setattr(rapt, "attention", attention)
    with pytest.raises(Reached):
        model(torch.tensor([[1, 2, 3]]))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("model_type", "name"), BYPASSING.items())
def test_a_model_that_would_bypass_rapt_is_refused_by_name(model_type, name, route, tmp_path):
    with pytest.raises(rapt.UnsupportedError, match=f"{name} cannot use.*never call Rapt"):
        route(small_config(model_type), tmp_path)


def test_bloom_is_refused_and_never_silently_non_causal():
    model = AutoModel.from_config(small_config("bloom")).eval()
    tokens = torch.tensor([[1, 2, 3, 4]])
    expected = model(tokens).last_hidden_state

    with pytest.raises(rapt.UnsupportedError, match="BloomModel"):
        model.set_attn_implementation("rapt")
    assert model.config._attn_implementation == "eager"

    # Writing the private attribute passes every check, and still must not lose the mask.
    model.config._attn_implementation = "rapt"
    assert torch.equal(model(tokens).last_hidden_state, expected)


def test_a_subclass_is_judged_by_its_base():
    class OwnBloom(transformers.BloomModel):
        pass

    class OwnBert(transformers.BertModel):
        pass

    with pytest.raises(rapt.UnsupportedError, match="OwnBloom"):
        OwnBloom._from_config(small_config("bloom"), attn_implementation="rapt")
    model = OwnBert._from_config(small_config("bert"), attn_implementation="rapt")
    assert model.config._attn_implementation == "rapt"


def test_a_composite_model_may_give_rapt_to_the_parts_that_can_use_it():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SIZES), text_config=small_config("bloom")
    )
    model = AutoModel.from_config(config, attn_implementation="eager")

    for request in ("rapt", {"vision_config": "rapt", "text_config": "rapt"}):
        with pytest.raises(rapt.UnsupportedError, match="BloomModel"):
            model.set_attn_implementation(request)
        assert model.config.vision_config._attn_implementation == "eager"

    model.set_attn_implementation({"vision_config": "rapt"})
    assert model.config.vision_config._attn_implementation == "rapt"
    assert model.config.text_config._attn_implementation == "eager"


@pytest.mark.parametrize("model_type", ["sam_vision_model", "data2vec-vision"])
def test_a_model_with_a_layer_class_for_sdpa_is_served_if_built_for_rapt(model_type, monkeypatch):
    sizes = {"image_size": 32, "patch_size": 8, "mlp_dim": 16, "intermediate_size": 16}
    sizes |= {"use_relative_position_bias": True, "output_channels": 8, "window_size": 2}
    models = {
        name: AutoModel.from_config(
            AutoConfig.for_model(model_type, **SIZES, **sizes), attn_implementation=name
        ).eval()
        for name in ("eager", "rapt", "sdpa")
    }
    for weight in models["eager"].parameters():
        weight.data.normal_(0, 0.2)
    models["rapt"].load_state_dict(models["eager"].state_dict())
    attention, calls, pixels = rapt.attention, [], torch.randn(2, 3, 32, 32)
    monkeypatch.setattr(rapt, "attention", lambda *x, **y: calls.append(y) or attention(*x, **y))

    actual = pickle.loads(pickle.dumps(models["rapt"]))(pixels)[0]
    models["sdpa"](pixels)

    torch.testing.assert_close(actual, models["eager"](pixels)[0], atol=1e-4, rtol=1e-4)
    assert len(calls) == 1
    with pytest.raises(rapt.UnsupportedError, match=r"chose its \w+ layers when it was built"):
        models["sdpa"].set_attn_implementation("rapt")


def test_registering_again_changes_nothing():
    def installed():
        return (
            transformers.AttentionInterface()["rapt"],
            transformers.AttentionMaskInterface()["rapt"],
            transformers.AttentionInterface.get_interface,
            transformers.PreTrainedModel.get_correct_attn_implementation,
            transformers.PreTrainedModel.set_attn_implementation,
            transformers.ContinuousBatchingManager.switch_to_cb_friendly_attn,
        )

    before = installed()
    rapt.transformers.register()
    assert installed() == before


def test_the_default_implementation_stays_what_it_was():
    assert AutoModel.from_config(small_config("gpt2")).config._attn_implementation == "sdpa"


def test_nothing_heavy_is_imported_before_registering():
    program = (
        "import sys, rapt; rapt.transformers.register; "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
