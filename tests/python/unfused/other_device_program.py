"""Programs on a device that has no kernels. Each is compared with itself on Rapt's CPU kernels."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

import rapt
from rapt.compat import flash_attn, flex, sdpa
from rapt.compat.xformers.ops import fmha
from support.accuracy import Expectation, GradientExpectation
from support.backend_table import calls_on
from support.calls import run
from support.devices import on, on_host
from support.gradients import normal_upstream, run_backward
from support.models import small_model
from support.other_device import DEVICE, downloads
from support.random_calls import draw_call


def same_on_both(program, tolerance=1e-4):
    results = []
    for device in (DEVICE, "cpu"):
        torch.default_generator.manual_seed(0)
        results.append(tree_leaves(program(device)))
    assert all(x.device == DEVICE for x in results[0])
    assert_close(*map(on_host, results), atol=tolerance, rtol=tolerance)


def normal(device, *shape):
    return torch.randn(shape).to(device)


def every_entry_of_the_manuals_table():
    for entry in calls_on("cpu").keys() - {"float64"}:
        print(entry)
        same_on_both(lambda device, entry=entry: calls_on(device)[entry](), 0.03)


def random_calls():
    calls = [draw_call(seed) for seed in range(40)]
    for call in (call for call in calls if "float64" not in repr(call)):
        upstream = normal_upstream(call, lse=True)
        Expectation(call).check(on_host(run(on(DEVICE, call))))
        gradients = run_backward(on(DEVICE, call), [x.to(DEVICE) for x in upstream])
        GradientExpectation(call, upstream).check(on_host(gradients))


def functions(device):
    q, k, v, table = (normal(device, 2, 70, 2, 8).requires_grad_() for _ in range(4))
    ids = (torch.arange(70) // 30).to(device)
    downloads.clear()
    out = rapt.attention(
        q, k, v, mask=rapt.masks.documents(ids[None].expand(2, -1)), alibi=[0.1, 0.2],
        score_mod=lambda s, b, h, p, j: s * 0.5 + table[b, (p - j).abs(), h, 0],
        dropout=0.2, seed=-5,
    )  # fmt: skip
    gradients = torch.autograd.grad(out.square().sum(), (q, k, v, table))
    assert max(downloads, default=0) <= 140, "more than the mask's table went to the host"
    blocks = rapt.block_mask(lambda b, h, p, j: ids[p] >= ids[j], 70, 70).to(device)
    return out, *gradients, rapt.attention(q, k, v, mask=blocks)


def flash_attn_program(device):
    q, k, v = (normal(device, 2, 9, 2, 16).requires_grad_() for _ in range(3))
    offsets = torch.tensor([0, 5, 18], dtype=torch.int32).to(device)
    dense = flash_attn.flash_attn_func(q, k, v, causal=True, window_size=(4, 0))
    tokens = (x.flatten(0, 1) for x in (q, k, v))
    packed = flash_attn.flash_attn_varlen_func(*tokens, offsets, offsets, 13, 13, causal=True)
    gradients = torch.autograd.grad((dense.flatten(0, 1) * packed).sum(), (q, k, v))
    caches, angles = [normal(device, 2, 32, 2, 16) for _ in "kv"], normal(device, 32, 4)
    with torch.no_grad():
        step = flash_attn.flash_attn_with_kvcache(
            q, *caches, k, v, angles.cos(), angles.sin(), offsets[1:], causal=True
        )
    return dense, packed, *gradients, step, *caches


def pytorchs_own_spellings(device):
    q, k, v = (normal(device, 2, 2, 9, 16) for _ in range(3))
    mask = flex.create_block_mask(lambda b, h, p, j: p >= j, None, None, 9, 9, device=device)
    ids = (torch.arange(9) // 4).to(device)
    documents = flex.create_block_mask(lambda b, h, p, j: ids[p] == ids[j], 1, 1, 9, 9, device)
    assert fmha.cutlass.FwOp.supports(fmha.Inputs(q, k, v))
    return (
        flex.flex_attention(q, k, v, lambda s, b, h, p, j: s + j.to(str(q.device)), documents),
        documents.to_dense(),
        rapt.table([0, 1, 4])[ids],
        rapt.block_mask(lambda b, h, p, j: p >= j, 9, 9)(0, 0, ids, 1),
        sdpa.scaled_dot_product_attention(q, k, v, normal(device, 9, 9) > -1),
        flex.flex_attention(q, k, v, lambda s, b, h, p, j: s + (p - j) / 9, mask),
    )


def paged_cache(device):
    results = []
    for options in ({"dtype": torch.int8}, {"dtype": torch.float8_e4m3fn, "k_scale": 0.1}):
        cache = rapt.PagedCache(
            layers=1, pages=8, kv_heads=2, head_size=8, page_size=4, device=device, **options
        )
        first = cache.add()
        for forks in (False, True):
            step = cache.reserve({first: 1, cache.fork(first): 3} if forks else {first: 6})
            q, k, v = (normal(device, len(step.positions), 2, 8) for _ in range(3))
            step.write(0, k, v)
            results.append(step.attend(0, q, causal=True))
    return results


def transformers_model(device):
    model = small_model(AutoModelForCausalLM, "gemma2", "rapt")
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    model = model.to(device)
    tokens, is_there = torch.randint(1, 64, (2, 9)), torch.arange(9) >= torch.tensor([[0], [3]])
    inputs = {"input_ids": tokens.to(device), "attention_mask": is_there.long().to(device)}
    logits = model(**inputs).logits[:, 3:]
    gradients = torch.autograd.grad(logits.square().mean(), list(model.parameters()))
    return logits, *gradients, model.generate(**inputs, max_new_tokens=3, do_sample=False)


def errors():
    q = normal(DEVICE, 1, 4, 2, 8)
    print(rapt.explain(q, q, q))
    pages, table = torch.tensor([[7]]).to(DEVICE), normal(DEVICE, 3)
    one = torch.ones(1, 1, 1, dtype=torch.int32).to(DEVICE)
    lists = flex.BlockMask.from_kv_blocks(one, one[None] - 1, seq_lengths=(2, 2))
    lists.kv_indices.fill_(5)
    for call in (
        lambda: flex.flex_attention(q, q, q, block_mask=lists),
        lambda: rapt.attention(q, q.cpu(), q),
        lambda: rapt.attention(q, q, q, backend="reference"),
        lambda: rapt.attention_cached(q, q, q, [4], page_table=pages),
        lambda: rapt.write_cache(q.clone(), q.clone(), q, q, [[0, 1, 2, 4]]),
        lambda: rapt.attention(q, q, q, score_mod=lambda s, b, h, p, j: s + table[j]),
        lambda: rapt.attention(q, q, q, mask=lambda b, h, p, j: table[j] > 0),
    ):
        try:
            call()
        except rapt.Error as error:
            print(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    every_entry_of_the_manuals_table()
    random_calls()
    for each in (
        functions, flash_attn_program, pytorchs_own_spellings, paged_cache, transformers_model,
    ):  # fmt: skip
        same_on_both(each)
    errors()
