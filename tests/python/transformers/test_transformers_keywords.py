"""A keyword or a flag counts only if the model's eager attention reads it."""

import functools

import pytest
import torch
from torch.testing import assert_close
from transformers import AttentionInterface, AttentionMaskInterface, AutoModel
from transformers.models.llama import modeling_llama

import rapt
from support.models import TOLERANCE, VOCABULARY, assert_equals_eager, padded_batch, small_model

UNREAD = {
    "length": torch.tensor([3, 6]),
    "text": ["one", "two"],
    "indices": torch.zeros(2, 6, 1, dtype=torch.long),
    "s_aux": torch.full((4,), 3.0),
}


@pytest.mark.parametrize(
    ("model_type", "more"),
    [
        ("llama", {"softcap": 0.1, "sliding_window": 2, "position_bias": torch.eye(6)}),
        ("bert", {"softcap": 0.1, "sliding_window": 2}),
        ("gemma2", {"position_bias": torch.eye(6)}),
    ],
)
def test_a_keyword_that_eager_never_reads_changes_nothing(model_type, more):
    model = small_model(AutoModel, model_type)
    inputs, real = padded_batch([3, 6], "left")
    assert_equals_eager(model, lambda: model(**inputs, **UNREAD, **more)[0][real])


def test_a_keyword_that_eager_reads_applies_whoever_passes_it():
    model = small_model(AutoModel, "gemma3_text", num_key_value_heads=2, head_dim=8)
    tokens = torch.randint(1, VOCABULARY, (2, 6))
    calls = assert_equals_eager(model, lambda: model(tokens, softcap=0.1)[0])
    assert calls[0]["softcap"] == 0.1


@pytest.mark.parametrize("keywords", [{}, {"is_causal": True}, {"sliding_window": 2}])
def test_a_layer_with_no_mask_attends_to_everything_whatever_its_flags(keywords):
    model = small_model(AutoModel, "llama")
    layer, states = model.layers[0].self_attn, torch.randn(2, 6, 32)
    angles = model.rotary_emb(states, torch.arange(6)[None])
    assert layer.is_causal
    assert_equals_eager(model, lambda: layer(states, angles, None, **keywords)[0])


SPARSE = {
    "deepseek_v32": {
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
        "index_topk": 3,
        "index_head_dim": 8,
        "index_n_heads": 2,
    },
    "minimax_m3_vl_text": {
        "num_key_value_heads": 2,
        "head_dim": 8,
        "rotary_dim": 4,
        "dense_intermediate_size": 48,
        "mlp_layer_types": ["dense"] * 2,
        "layer_types": ["indexed_attention"] * 2,
        "index_n_heads": 2,
        "index_head_dim": 8,
        "index_block_size": 2,
        "index_topk_blocks": 2,
    },
}


@pytest.mark.parametrize("model_type", SPARSE)
def test_a_sparse_model_attends_to_the_keys_that_it_chose(model_type):
    model = small_model(AutoModel, model_type, **SPARSE[model_type])
    inputs, real = padded_batch([9, 14], "left")
    calls = assert_equals_eager(model, lambda: model(**inputs)[0][real])
    chosen = (calls[0]["bias"][0] == 0).sum(-1)
    assert 0 < chosen.max() <= 4


def plain(module, query, key, value, attention_mask, scaling, heat=None, **kwargs):
    scores = query @ key.mT * scaling / (1 if heat is None else heat)
    scores = scores if attention_mask is None else scores + attention_mask
    return (scores.softmax(-1) @ value).transpose(1, 2), None


def by_get(module, query, key, value, attention_mask, scaling, **kwargs):
    return plain(module, query, key, value, attention_mask, scaling, kwargs.get("heat"))


def by_key(module, query, key, value, attention_mask, scaling, **kwargs):
    if "heat" in kwargs:
        query = query / (kwargs["heat"] or 1)
    return plain(module, query, key, value, attention_mask, scaling)


def by_closure(module, query, key, value, attention_mask, scaling, heat=None, **kwargs):
    return (lambda: plain(module, query, key, value, attention_mask, scaling, heat))()


def handing_on(*args, **kwargs):
    return plain(*args, **kwargs)


def by_attribute(module, query, key, value, attention_mask, scaling, **kwargs):
    return plain(module, query, key, value, attention_mask, scaling, module.heat)


def by_getattr(module, query, key, value, attention_mask, scaling, **kwargs):
    return plain(module, query, key, value, attention_mask, scaling, getattr(module, "heat", None))


def heat_of(module):
    return (lambda: module.heat)()


def by_helper(module, query, key, value, attention_mask, scaling, **kwargs):
    return plain(module, query, key, value, attention_mask, scaling, heat_of(module))


def naming_only(module, query, key, value, attention_mask, scaling, heat=None, **kwargs):
    return plain(module, query, key, value, attention_mask, scaling)


def searching(module, query, key, value, attention_mask, scaling, **kwargs):
    heat = sum(x for name, x in kwargs.items() if name.startswith("heat")) or None
    return plain(module, query, key, value, attention_mask, scaling, heat)


def with_flag(module, query, key, value, attention_mask, scaling, **kwargs):
    if module.is_causal:
        causal = torch.ones(6, 6).tril().log()
        attention_mask = causal if attention_mask is None else attention_mask + causal
    return plain(module, query, key, value, attention_mask, scaling)


def assert_as_eager(eager, attributes=(), mask=None, **keywords):
    rapt.transformers.register()
    layer, states = torch.nn.Module(), torch.randn(3, 1, 2, 6, 8)
    vars(layer).update(attributes)
    results = [
        AttentionInterface().get_interface(name, eager)(
            layer, *states, mask, scaling=0.4, **keywords
        )[0]
        for name in ("rapt", "eager")
    ]
    assert_close(*results, **TOLERANCE)


@pytest.mark.parametrize("eager", [plain, by_get, by_key, by_closure, handing_on])
def test_a_keyword_that_eager_reads_and_rapt_lacks_is_refused(eager):
    assert_as_eager(eager, heat=None, **UNREAD)
    with pytest.raises(rapt.UnsupportedError, match="Module reads the keyword heat"):
        assert_as_eager(eager, heat=2.0)
    with pytest.raises(rapt.UnsupportedError, match="Module reads the keyword heat"):
        assert_as_eager(functools.partial(eager, heat=2.0))


@pytest.mark.parametrize("eager", [by_attribute, by_getattr, by_helper])
def test_an_attribute_that_eager_reads_and_rapt_lacks_is_refused(eager):
    assert_as_eager(eager, {"heat": None}, heat=2.0)
    with pytest.raises(rapt.UnsupportedError, match="Module reads its attribute heat"):
        assert_as_eager(eager, {"heat": 2.0})


@pytest.mark.parametrize(
    "decorate",
    [torch.compiler.disable, functools.partial(torch.compile, backend="eager")],
    ids=["disable", "compile"],
)
def test_pytorchs_decorators_read_no_keyword(decorate):
    assert_as_eager(decorate(plain), **UNREAD)
    with pytest.raises(rapt.UnsupportedError, match="Module reads the keyword heat"):
        assert_as_eager(decorate(plain), heat=2.0)


def test_a_parameter_that_is_named_but_never_used_is_not_read():
    assert_as_eager(naming_only, {"heat": 2.0}, heat=2.0)


def test_a_function_that_searches_its_keywords_may_read_any():
    assert_as_eager(searching)
    with pytest.raises(rapt.UnsupportedError, match="the keyword heat_of_head"):
        assert_as_eager(searching, heat_of_head=2.0)


def test_a_causal_flag_that_eager_reads_is_applied_or_refused():
    assert_as_eager(with_flag, {"is_causal": False})
    assert_as_eager(with_flag, {"is_causal": True})
    causal = AttentionMaskInterface()["rapt"](batch_size=1, q_length=6, kv_length=6)
    assert_as_eager(with_flag, {"is_causal": True}, causal)
    with pytest.raises(rapt.UnsupportedError, match="is_causal beside a mask"):
        assert_as_eager(with_flag, {"is_causal": True}, torch.zeros(6, 6))


def test_dropout_is_off_in_a_layer_that_is_not_training():
    attributes = {"training": False, "num_key_value_groups": 1}
    assert_as_eager(modeling_llama.eager_attention_forward, attributes, dropout=0.5)


def test_a_layer_that_indexes_the_interface_follows_the_eager_function_of_its_module():
    layer, states = small_model(AutoModel, "llama").layers[0].self_attn, torch.randn(1, 2, 6, 8)
    arguments = layer, states.repeat(1, 2, 1, 1), states, states, None
    actual = AttentionInterface()["rapt"](*arguments, scaling=0.4, softcap=0.1)[0]
    expected = modeling_llama.eager_attention_forward(*arguments, scaling=0.4)[0]
    assert_close(actual, expected, **TOLERANCE)
