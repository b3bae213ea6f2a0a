"""flash-attn's modules, whose masks, offsets and lengths only the kernels read on a GPU."""

import pytest
import torch
from stand_in import lend_tensors_to_the_gpu
from torch.testing import assert_close

from rapt.compat.flash_attn.flash_attention import FlashMHA
from rapt.compat.flash_attn.modules.mha import MHA
from rapt.compat.flash_attn.utils.generation import InferenceParams

MASK = torch.arange(5) < torch.tensor([[5], [3]])


def generate(layer, x):
    params = InferenceParams(8, 2)
    out = layer(x, inference_params=params)
    params.seqlen_offset, params.lengths_per_sample = 5, MASK.sum(1).int()
    with torch.no_grad():
        params.key_value_memory_dict[0] = params.key_value_memory_dict[0].clone()
        step = layer(x[:, :1], inference_params=params)
    return out + step


@pytest.mark.parametrize(
    ("make", "run"),
    [
        (lambda: FlashMHA(32, 2, causal=True), lambda layer, x: layer(x, MASK)[0]),
        (lambda: MHA(32, 2, cross_attn=True, causal=True), lambda layer, x: layer(x, x, MASK)),
        (lambda: MHA(32, 2, layer_idx=0, rotary_emb_dim=8, use_flash_attn=True), generate),
    ],
    ids=["1.x", "cross", "generation"],
)
def test_a_layer_gives_what_it_does_on_the_cpu(monkeypatch, make, run):
    layer, x = make(), torch.randn(2, 5, 32, requires_grad=True)

    def both_passes():
        out = run(layer, x)
        return out, torch.autograd.grad(out.square().sum(), x)

    expected = both_passes()
    lend_tensors_to_the_gpu(monkeypatch)
    assert_close(both_passes(), expected)
