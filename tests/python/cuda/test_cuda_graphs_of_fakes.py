"""PyTorch's routes on fake CUDA tensors, which show devices and graphs, and refuse to be read."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rapt
from rapt._arrays.torch.kind import TORCH
from rapt.compat import flash_attn, flex, install
from rapt.compat.flash_attn.layers.rotary import apply_rotary_emb
from rapt.transformers._attention import attention_forward
from rapt.transformers._mask import make_mask
from support.calls import entry_point
from support.devices import on
from support.graphs import compiled
from support.rerouting import serving
from support.training import full_call, functions_for

GPU = torch.device("cuda:0")
indexes_fakes = pytest.mark.skipif(
    torch.__version__ < (2, 7), reason="this PyTorch needs a GPU to index a fake CUDA tensor"
)


class Operators(TorchDispatchMode):
    """For each call of one of Rapt's operators, the devices of its tensors."""

    def __init__(self):
        super().__init__()
        self.devices = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        if operator.namespace == "rapt" and operator is not torch.ops.rapt.snapshot.default:
            self.devices[operator] = devices_in((args, results))
        return results

    def assert_capturable(self):
        assert self.devices
        for operator, devices in self.devices.items():
            assert devices == {GPU}, operator
            assert "cudagraph_unsafe" not in {tag.name for tag in operator.tags}


def devices_in(values):
    return {x.device for x in tree_leaves(values) if isinstance(x, torch.Tensor)}


def gpu(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device=GPU)


@pytest.fixture
def seen():
    with FakeTensorMode(allow_non_fake_inputs=True), Operators() as operators:
        yield operators


@pytest.mark.parametrize("storage", ["dense", "packed"])
def test_every_operand_of_a_call_reaches_the_gpu(seen, storage):
    call = on(GPU, full_call(storage))
    call |= functions_for("function") | {"q_start": 1, "alibi": [0.5, 0.25], "seed": None}
    call["key_mask"] = np.ones((2, 5), bool)
    assert devices_in(entry_point(call)(**call, return_lse=True)) == {GPU}
    seen.assert_capturable()


def test_every_operand_of_a_cache_and_of_merge_reaches_the_gpu(seen):
    q, cache, new = gpu(2, 1, 4, 8), gpu(6, 4, 2, 8, dtype=torch.int8), gpu(2, 2, 8)
    scales = {"k_scale": 0.5, "v_scale": [1.0, 2.0]}
    rapt.write_cache(cache, cache.clone(), new, new, [3, 9], **scales)
    out, lse = rapt.attention_cached(
        q, cache, cache, [4, 2], page_table=[[0], [2]], return_lse=True, dropout=0.1, **scales
    )
    rapt.merge([out, out], [lse, lse])
    assert len(seen.devices) == 3
    seen.assert_capturable()


@pytest.mark.skipif(torch.__version__ < (2, 8), reason="the tag is new in PyTorch 2.8")
def test_a_block_mask_keeps_its_call_out_of_the_compilers_cuda_graphs():
    mask = rapt.block_mask(rapt.masks.causal(), 5, 5)
    with FakeTensorMode(allow_non_fake_inputs=True), Operators() as seen:
        moved, x = mask.to(GPU), gpu(1, 5, 2, 8)
        rapt.attention(x, x, x, mask=moved)
        rapt.attention_cached(x, x, x, [5], mask=mask)
    assert (moved.device, moved.to("cpu").device, moved) == ("cuda:0", "cpu", mask)
    assert len(seen.devices) == 2
    assert all(torch.Tag.cudagraph_unsafe in operator.tags for operator in seen.devices)


@pytest.mark.parametrize(("enabled", "dtype"), [("cuda", torch.float16), ("cpu", torch.float32)])
def test_a_call_follows_the_autocast_of_its_own_device(seen, enabled, dtype):
    x = gpu(1, 5, 2, 8, dtype=torch.float32)
    torch.set_autocast_enabled(enabled, True)  # torch.autocast would notice that there is no GPU.
    try:
        assert rapt.attention(x, x, x).dtype == dtype
        assert rapt.attention_cached(x, x.to(dtype), x.to(dtype), [5]).dtype == dtype
    finally:
        torch.set_autocast_enabled(enabled, False)


def test_a_function_may_make_tensors_where_its_arguments_lie(seen):
    x, offsets = gpu(1, 5, 2, 8), gpu(3, dtype=torch.int64)

    def mask(b, h, p, j):
        return (p - j == offsets + torch.arange(3, device=p.device)).any()

    rapt.attention(x, x, x, mask=mask)
    seen.assert_capturable()


BLOCKS = rapt.block_mask(rapt.masks.causal(), 5, 5)
SLIDING = flex.create_block_mask(lambda b, h, p, j: p - j < 2, None, None, 5, 5)


def with_a_function(x, ids, reach):
    def mask(b, h, p, j):
        return (ids[p] == ids[j]) & (p - j < reach)

    return rapt.attention(x, x, x, mask=mask, q_start=0, dropout=0.1, alibi=[0.5] * 5)


def with_a_cache(x, ids, reach):
    rapt.write_cache(x.clone(), x.clone(), x, x, ids[None], k_scale=0.5)
    return rapt.attention_cached(x, x, x, [5], q_start=reach, k_scale=0.5)


def with_flex(x, ids, reach):
    mask = flex.create_block_mask(lambda b, h, p, j: ids[p] == ids[j], None, None, 5, 5, x.device)
    return flex.flex_attention(x, x, x, block_mask=mask)


def with_transformers(x, ids, reach):
    sizes = {"batch_size": 1, "q_length": 5, "kv_length": 5, "q_offset": reach}
    mask = make_mask(**sizes, mask_function=lambda b, h, p, j: p // 2 == j // 2, device=x.device)
    return attention_forward(None, x, x, x, mask)[0]


def with_block_masks(x, ids, reach):
    x = rapt.attention(x, x, x, mask=BLOCKS.to(x.device))
    return flex.flex_attention(x, x, x, block_mask=SLIDING)


def compiled_calls(function):
    """The nodes of Rapt's operators in the graph that Dynamo makes."""
    graphs = []

    def keep(module, inputs):
        graphs.append(module.graph)
        return lambda *_: (x,)  # Running it would need a GPU.

    with FakeTensorMode():
        x, ids = gpu(1, 5, 5, 8), gpu(5, dtype=torch.int64)
    compiled(function, keep, dynamic=True)(x, ids, 3)
    nodes = [node for node in graphs[0].nodes if str(node.target).startswith("rapt.")]
    return [node for node in nodes if node.target is not torch.ops.rapt.snapshot.default]


@pytest.mark.parametrize("function", [with_a_function, with_a_cache, with_flex, with_transformers])
@indexes_fakes
def test_a_compiled_call_has_no_tensor_on_the_cpu(function):
    nodes = compiled_calls(function)
    operands = [source for node in nodes for source in (node, *node.all_input_nodes)]
    assert devices_in([node.meta.get("example_value") for node in operands]) == {GPU}


def test_a_compiled_call_over_a_block_mask_is_left_out_of_cuda_graphs():
    operators = [node.target for node in compiled_calls(with_block_masks)]
    assert operators == [torch.ops.rapt.forward_over_blocks.default] * 2


def test_vmap_stays_on_the_gpu(seen):
    x = gpu(2, 1, 5, 2, 8)
    assert torch.vmap(lambda x: rapt.attention(x, x, x, q_start=0))(x).shape == x.shape
    seen.assert_capturable()


@pytest.mark.parametrize("scales", [{"k_scale": 0.5, "v_scale": 2}, {}], ids=["fixed", "found"])
@indexes_fakes
def test_a_paged_cache_steps_on_the_gpu(seen, scales):
    geometry = {"layers": 1, "pages": 4, "kv_heads": 2, "head_size": 8, "page_size": 4}
    cache = rapt.PagedCache(**geometry, dtype=torch.int8, **scales, device=GPU)
    seen.devices.clear()  # The scales are checked on the CPU.
    first, x = cache.add(), gpu(3, 2, 8)
    cache.reserve({first: 3}).write(0, x, x)
    step = cache.reserve({first: 1, cache.fork(first): 2})
    step.write(0, x, x)
    assert devices_in([step.attend(0, x, causal=True), step.positions, step.offsets]) == {GPU}
    seen.assert_capturable()


@indexes_fakes
def test_flash_attn_reads_no_tensor(seen):
    x, offsets, angles = gpu(7, 2, 8), gpu(3, dtype=torch.int32), gpu(9, 4)
    x = apply_rotary_emb(x, angles, angles, cu_seqlens=offsets)
    flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, 4, 4, dropout_p=0.1)
    q, cache = gpu(2, 1, 2, 8), gpu(2, 9, 2, 8)
    flash_attn.flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=3)
    seen.assert_capturable()


@pytest.mark.parametrize("form", ["function", "lists"])
@indexes_fakes
def test_flex_reads_no_tensor(seen, form):
    x, ids = gpu(1, 2, 8, 4), gpu(8, dtype=torch.int64)

    def same(b, h, p, j):
        return ids[p] == ids[j]

    if form == "function":
        mask = flex.create_block_mask(same, None, None, 8, 8, GPU)
    else:
        lists = gpu(1, 1, 2, dtype=torch.int32), gpu(1, 1, 2, 2, dtype=torch.int32)
        mask = flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=4, mask_mod=same)
    flex.flex_attention(x, x, x, block_mask=mask)
    seen.assert_capturable()


def test_pytorchs_sdpa_is_rerouted(seen):
    x = gpu(1, 2, 5, 8)
    with install(), serving(1):
        torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    seen.assert_capturable()


@pytest.mark.parametrize("form", ["static cache", "function", "packed"])
@indexes_fakes
def test_transformers_reads_no_tensor(seen, form):
    x, padding = gpu(2, 2, 5, 8), gpu(2, 5, dtype=torch.bool)
    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], gpu(4, dtype=torch.int32))
    description = {
        "static cache": {"q_offset": gpu(dtype=torch.int64)},
        "function": {"mask_function": lambda b, h, p, j: p // 2 == j // 2, "q_offset": 3},
    }.get(form, {})
    mask = make_mask(
        batch_size=2, q_length=5, kv_length=5, attention_mask=padding, device=GPU, **description
    )
    attention_forward(torch.nn.Module(), x, x, x, mask, **offsets if form == "packed" else {})
    seen.assert_capturable()


def test_an_amd_gpu_gets_a_graph_but_never_lends_its_memory_to_the_kernels(seen, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    x = gpu(1, 5, 2, 8)
    with pytest.raises(rapt.UnsupportedError, match=r"q is on cuda:0 \(ROCm\)"):
        TORCH.view("q", x)
    assert rapt.attention(x, x, x).device == x.device
