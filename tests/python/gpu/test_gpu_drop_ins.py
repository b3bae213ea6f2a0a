"""The drop-ins, rerouting and Transformers on CUDA tensors."""

import importlib.util

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

import rapt
from rapt.compat import flash_attn, flex, install
from rapt.compat.flash_attn.bert_padding import pad_input, unpad_input
from rapt.compat.flash_attn.layers.rotary import apply_rotary_emb
from support.accuracy import Expectation
from support.calls import dense_call, offsets_of
from support.devices import on, on_host
from support.flex import assert_near, dense_flex
from support.gpu import raise_faults
from support.rerouting import serving

ANGLES = torch.arange(12.0)[:, None] * torch.tensor([1.0, 0.3])
TABLE = torch.tensor([[7, 1, -1], [0, 5, 2], [3, -1, -1]], dtype=torch.int32)


def kvcache_call(**changes):
    rows = (8, 4) if "block_table" in changes else (5, 12)
    shapes = {"q": (3, 2, 4, 16), "k": (3, 2, 2, 16), "v": (3, 2, 2, 16)}
    shapes |= {"k_cache": (*rows, 2, 16), "v_cache": (*rows, 2, 16)}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {
        "cache_seqlens": torch.tensor([4, 10, 0], dtype=torch.int32),
        "cache_leftpad": torch.tensor([2, 9, 0]),
        "rotary_cos": ANGLES.cos(),
        "rotary_sin": ANGLES.sin(),
        "causal": True,
        **changes,
    }


def copied(device, call):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in on(device, call).items()}


def test_flash_attn_over_an_unpadded_batch(device):
    real = torch.arange(40) < torch.tensor([[40], [17]])
    call = dense_call((2, 40, 2, 64), dtype=torch.float16, layout="bshd", key_mask=real)
    unpadded = [unpad_input(call[name].to(device), real.to(device)) for name in "qkv"]
    _, indices, offsets, longest, _ = unpadded[0]
    qkv = [parts[0] for parts in unpadded]
    out = flash_attn.flash_attn_varlen_func(*qkv, offsets, offsets, longest, longest)
    padded = pad_input(out, indices, 2, 40).cpu()
    packed = {name: call[name][real] for name in "qkv"}
    packed |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], offsets.cpu())
    Expectation(packed).check_output(padded[real])


def test_flash_attns_dropout_pattern_is_the_one_that_was_used(device):
    q, k, v = torch.randn(3, 1, 20, 2, 16, device=device)
    out, _, signed = flash_attn.flash_attn_func(q, k, v, 0.5, return_attn_probs=True)
    terms = signed[..., :20, :20].double()
    weights = terms.clamp(min=0) / terms.abs().sum(-1, keepdim=True) * 2
    assert_near(out, (weights @ v.transpose(1, 2).double()).transpose(1, 2))


@pytest.mark.parametrize(
    "changes", [{"cache_batch_idx": torch.tensor([4, 0, 2])}, {"block_table": TABLE}]
)
def test_a_kvcache_call_does_what_it_does_on_the_cpu(device, changes):
    call = kvcache_call(**changes)
    moved = copied(device, call)
    assert_near(
        on_host(flash_attn.flash_attn_with_kvcache(**moved)),
        flash_attn.flash_attn_with_kvcache(**call),
    )
    for name in ("k_cache", "v_cache"):
        assert_near(moved[name].cpu(), call[name])


@pytest.mark.parametrize("name", ["cache_seqlens", "cache_batch_idx"])
def test_a_faulty_append_is_raised_and_stores_nothing(device, name):
    call = kvcache_call(**{name: torch.tensor([4, 11, 0])})
    moved = copied(device, call)
    with pytest.raises(rapt.ArgumentError):
        raise_faults(lambda: flash_attn.flash_attn_with_kvcache(**moved))
    assert torch.equal(moved["k_cache"].cpu(), call["k_cache"])


def test_a_rotation_past_its_tables_is_nan(device):
    tensors = torch.randn(20, 2, 4), ANGLES.cos(), ANGLES.sin()
    x, cos, sin = (tensor.to(device) for tensor in tensors)
    rotated = apply_rotary_emb(x, cos, sin, cu_seqlens=offsets_of([6, 14]).to(device)).cpu()
    expected = apply_rotary_emb(tensors[0][:18], *tensors[1:], cu_seqlens=offsets_of([6, 12]))
    assert_near(rotated[:18], expected)
    assert rotated[18:].isnan().all()


def test_pytorchs_sdpa_is_rerouted(device):
    call = dense_call((2, 2, 70, 64), dtype=torch.float16, causal=True)
    with install(), serving(1):
        qkv = [call[name].to(device) for name in "qkv"]
        out = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
    Expectation(call).check_output(out.cpu())


@pytest.mark.parametrize("library", [flex, pytorch], ids=["rapt", "pytorch"])
def test_a_flex_mask_follows_its_tensors(device, library):
    qkv, ids = torch.randn(3, 1, 2, 70, 16), (torch.arange(70) // 30).to(device)
    mask = library.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], 1, 1, 70, 70, device)
    ids[10:20] = 5
    with install(), serving(1):
        out = pytorch.flex_attention(*qkv.to(device), block_mask=mask)
    assert_near(out.cpu(), dense_flex(*qkv, mask=(ids[:, None] == ids).cpu())[0])


def test_rerouted_masks_are_built_on_the_gpu_by_default(device):
    with install():
        mask = pytorch.create_block_mask(lambda b, h, i, j: i >= j, None, None, 300, 300)
    assert isinstance(mask, flex.BlockMask)
    assert mask.kv_indices.device == device


def test_a_wrong_list_of_blocks_is_raised(device):
    lists = torch.tensor([[[1]]], device=device), torch.tensor([[[[7]]]], device=device)
    x = torch.randn(1, 2, 128, 16, device=device)
    mask = flex.BlockMask.from_kv_blocks(*lists)
    with pytest.raises(rapt.Error):
        raise_faults(lambda: flex.flex_attention(x, x, x, block_mask=mask))


def has_transformers():
    if importlib.util.find_spec("transformers") is None:
        return False
    from transformers import __version__

    return tuple(map(int, __version__.split(".")[:2])) >= (5, 17)


@pytest.mark.skipif(not has_transformers(), reason="needs Transformers 5.17 or later")
@pytest.mark.parametrize(("name", "cache"), [("mistral", "static"), ("llama4_text", "dynamic")])
def test_transformers_generates_as_eager_attention_does(device, name, cache):
    from transformers import AutoModelForCausalLM

    from support.models import assert_equals_eager, generated_logits, padded_batch, small_model

    model = small_model(AutoModelForCausalLM, name).to(device)
    inputs = on(device, padded_batch([9, 5], "left")[0])
    settings = {"cache_implementation": cache, "disable_compile": True}
    assert_equals_eager(model, lambda: generated_logits(model, inputs, **settings))
