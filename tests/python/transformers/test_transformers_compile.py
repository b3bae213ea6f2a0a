"""Transformers models on Rapt under torch.compile, as whole graphs."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from transformers import AttentionInterface, AttentionMaskInterface, AutoModel, AutoModelForCausalLM

import rapt
from support.graphs import compiled, needs_whole_models
from support.models import TOLERANCE, generated_logits, padded_batch, small_model

pytestmark = needs_whole_models


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


class Graphs(list):
    """A back end that keeps the graphs which a compiler would be given."""

    def backend(self):
        return aot_autograd(fw_compiler=lambda graph, inputs: self.append(graph) or graph)

    def shapes(self):
        values = (node.meta.get("val") for graph in self for node in graph.graph.nodes)
        return {tuple(value.shape) for value in values if isinstance(value, torch.Tensor)}


@torch.no_grad()
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_a_mask_made_in_a_graph_leaves_no_array_in_it(packed):
    model = small_model(AutoModel, "mistral", num_hidden_layers=1)
    inputs, real = padded_batch([11, 11] if packed else [5, 11], "left")
    offsets = {}
    if packed:
        inputs |= {"attention_mask": None, "position_ids": (torch.arange(11) % 7).expand(2, -1)}
        offsets = dict.fromkeys(
            ["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 7, 11, 18, 22])
        )
    expected = model(**inputs, use_cache=False)[0]
    model.set_attn_implementation("rapt")
    graphs = Graphs()

    actual = compiled(model, graphs.backend())(**inputs, **offsets, use_cache=False)[0]

    assert_close(actual[real], expected[real], **TOLERANCE)
    assert (2, 11, 4, 8) in graphs.shapes()
    assert not any(shape[-2:] == (11, 11) for shape in graphs.shapes())


@torch.no_grad()
def test_generating_with_a_static_cache_does_not_compile_at_each_step():
    model = small_model(AutoModelForCausalLM, "llama", num_hidden_layers=1)
    inputs, _ = padded_batch([3, 6], "left")
    model.set_attn_implementation("eager")
    expected = generated_logits(model, inputs, steps=8, cache_implementation="static")
    model.set_attn_implementation("rapt")
    graphs = Graphs()
    model.forward = compiled(model.forward, graphs.backend())

    actual = generated_logits(model, inputs, steps=8, cache_implementation="static")

    assert_close(actual, expected, **TOLERANCE)
    assert len(graphs) == 2  # The prompt, and one token.


def test_an_edit_of_a_mask_made_in_a_graph_is_never_lost():
    rapt.transformers.register()
    make_mask, attend = AttentionMaskInterface()["rapt"], AttentionInterface()["rapt"]
    layer, states = torch.nn.Identity(), torch.randn(1, 1, 4, 8)

    def run(clone):
        mask = make_mask(batch_size=1, q_length=4, kv_length=4)
        mask = mask.clone() if clone else mask
        mask[..., 3] = 0
        return attend(layer, states, states, states, mask)[0]

    assert_close(compiled(run)(clone=True), run(clone=False))
    with pytest.raises(RuntimeError, match="changed its attention mask in place"):
        compiled(run)(clone=False)
