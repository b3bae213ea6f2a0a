"""PyTorch's SDPA is served by Rapt while it is rerouted, however the program reaches it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from rapt.compat import install
from support.rerouting import serving


def inputs(**options):
    return [torch.randn(2, 4, length, 8, **options) for length in (5, 7, 7)]


def check(program, *, calls):
    """The program gives the same when rerouted, with so many calls served, and none afterwards."""
    with install(), serving(calls):
        actual = program()
    with serving(0):
        expected = program()
    assert_close(actual, expected)


def with_gradients(out, tensors):
    return out, torch.autograd.grad(out.square().sum(), list(tensors))


@pytest.mark.parametrize(
    "context",
    [
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]),
        lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
    ],
    ids=["plain", "no_grad", "inference_mode", "math or efficient", "flash"],
)
def test_an_early_import_is_served(context):
    q, k, v = inputs()

    def program():
        with context():
            return sdpa(q.clone(), k.clone(), v.clone(), is_causal=True)

    check(program, calls=1)


def test_a_kernel_that_the_cpu_lacks_may_be_asked_for():
    q, k, v = inputs()
    with install(), serving(1), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = sdpa(q, k, v)
    assert_close(out, sdpa(q, k, v))


def test_every_argument_and_gradient_gets_through():
    q = torch.randn(2, 4, 5, 8, requires_grad=True)
    k, v = (torch.randn(2, 2, 7, 8, requires_grad=True) for _ in range(2))
    bias = torch.randn(5, 7, requires_grad=True)

    def program():
        out = sdpa(q, k, v, attn_mask=bias, scale=0.2, enable_gqa=True)
        return with_gradients(out, (q, k, v, bias))

    check(program, calls=1)
    with install(), serving(1):
        assert not sdpa(q, q, q, None, 1.0).any()


def test_autocast_casts_as_before():
    with install(), serving(1), torch.autocast("cpu"):
        assert sdpa(*inputs()).dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_function_transforms_are_served():
    q, k, v = inputs()
    check(lambda: torch.vmap(sdpa)(q, k, v), calls=1)
    gradient = torch.func.grad(lambda *qkv: sdpa(*qkv).square().sum())
    check(lambda: torch.vmap(gradient)(q, k, v), calls=1)


def test_other_threads_are_served():
    q, k, v = inputs()
    with ThreadPoolExecutor(1) as pool:
        check(lambda: pool.submit(sdpa, q, k, v).result(), calls=1)


@pytest.mark.parametrize("make_bias", [causal_lower_right, causal_upper_left])
def test_a_causal_bias_is_never_spelled_out(make_bias, monkeypatch):
    q, k, v = inputs()
    expected = sdpa(q, k, v, make_bias(5, 7))
    monkeypatch.delattr(CausalBias, "_materialize")
    with install(), serving(1):
        assert_close(sdpa(q, k, v, attn_mask=make_bias(5, 7)), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors_are_served(layout, mode):
    sequences = [torch.randn(length, 2, 8) for length in (3, 5)]

    def program():
        with mode():
            x = torch.nested.nested_tensor(sequences, layout=layout).transpose(1, 2)
            x = x.contiguous() if layout == torch.strided else x
            return sdpa(x, x, x).unbind()

    check(program, calls=1)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_another_device_is_left_to_pytorch(mode):
    with install(), serving(0), mode():
        assert sdpa(*inputs(device="meta")).shape == (2, 4, 5, 8)
        assert sdpa(*inputs(device="meta"), causal_upper_left(5, 7)).is_meta


def test_a_subclass_with_its_own_dispatch_is_left_to_pytorch():
    pairs = [TwoTensor(x, x + 1) for x in inputs()]
    check(lambda: sdpa(*pairs).b, calls=0)


def test_it_can_be_left_out_and_nests():
    q, k, v = inputs()
    with install(sdpa=False), serving(2):
        sdpa(q, k, v)
        with install(flash_attn=False):
            with install(), install(sdpa=False):
                sdpa(q, k, v)
            sdpa(q, k, v)
        sdpa(q, k, v)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_fast_path_setting_is_left_alone(enabled, monkeypatch):
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", enabled)
    with install():
        assert torch.backends.mha.get_fastpath_enabled() == enabled
    assert torch.backends.mha.get_fastpath_enabled() == enabled


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
class TestLayers:
    def check(self, layer, call, training, *, calls):
        layer.train(training)
        x = torch.randn(2, 6, 16)
        padding = torch.arange(6) >= torch.tensor([[6], [4]])

        def program():
            with torch.set_grad_enabled(training):
                out = call(x, padding)[~padding]
            return with_gradients(out, layer.parameters()) if training else out

        check(program, calls=calls)

    @pytest.mark.parametrize(("need_weights", "calls"), [(False, 1), (True, 0)])
    def test_multihead_attention(self, training, need_weights, calls):
        layer = nn.MultiheadAttention(16, 4, batch_first=True)

        def call(x, padding):
            return layer(x, x, x, key_padding_mask=padding, need_weights=need_weights)[0]

        self.check(layer, call, training, calls=calls)

    @pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
    def test_encoder(self, training):
        layer = nn.TransformerEncoderLayer(16, 4, 32, dropout=0.0, batch_first=True)
        encoder = nn.TransformerEncoder(layer, num_layers=2)

        def call(x, padding):
            return encoder(x, src_key_padding_mask=padding)

        self.check(encoder, call, training, calls=2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_follows_the_rerouting(mode):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    namespaces = set()

    def compiler(graph, _inputs):
        namespaces.update(getattr(node.target, "namespace", None) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    @torch.compile(fullgraph=True, backend=aot_autograd(fw_compiler=compiler))
    def attend(q, k, v):
        return sdpa(q, k, v, is_causal=True)

    tensors = inputs(requires_grad=True)

    def run():
        namespaces.clear()
        with mode():
            out = attend(*tensors)
        assert namespaces, "old code was reused"
        return with_gradients(out, tensors) if out.requires_grad else out

    expected = run()
    with install():
        assert_close(run(), expected)
    assert "rapt" in namespaces
    run()
    assert "rapt" not in namespaces


def test_the_compilers_disk_cache_tells_rerouted_graphs_apart():
    from torch._inductor.codecache import compiled_fx_graph_hash

    graph = torch.fx.symbolic_trace(lambda x: sdpa(x, x, x))

    def key():
        return compiled_fx_graph_hash(graph, [], {}, [])[0]

    plain = key()
    with install():
        assert key() != plain
    assert key() == plain
