"""A model has the tangents and second derivatives that it has on eager attention."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel

from rapt.transformers import Cache
from support.derivatives import MAIN_WAYS, WAYS, dual_tangent
from support.models import TOLERANCE, WIDTH, padded_batch, small_model

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


@pytest.mark.parametrize("way", MAIN_WAYS)
@pytest.mark.parametrize("model_type", ["gemma2", "bert"])
def test_a_padded_batch(model_type, way):
    model = small_model(AutoModel, model_type)
    inputs, real = padded_batch([3, 7], "right")
    x = torch.randn(2, 7, WIDTH)

    def derivative(implementation):
        model.set_attn_implementation(implementation)
        return WAYS[way](hidden_states, x)

    def hidden_states(x):
        return model(inputs_embeds=x, attention_mask=inputs["attention_mask"])[0][real]

    actual, expected = derivative("rapt"), derivative("eager")
    size = expected.detach().abs().max()
    assert_close(actual / size, expected / size, **TOLERANCE)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.int8])
def test_a_tangent_passes_through_a_cache_as_a_gradient_does(dtype):
    model, x = small_model(AutoModel, "llama", "rapt"), torch.randn(1, 7, WIDTH)

    def step(new):
        cache = Cache(model.config, dtype=dtype)
        with torch.no_grad():
            model(inputs_embeds=x[:, :4], cache=cache)
        return model(inputs_embeds=new, cache=cache)[0]

    with torch.no_grad():
        actual = dual_tangent(step, x[:, 4:])
    assert_close(actual, WAYS["functional jvp"](step, x[:, 4:]), **TOLERANCE)
