"""A program that runs on PyTorch alone runs when SDPA is rerouted, and gives the same."""

import contextlib
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import rapt
from rapt._errors import KernelFaultError
from rapt._torch import passes
from rapt.compat import install
from rapt.compat._reroute import sdpa_call
from support.derivatives import BEYOND, FOR_PYTORCH, WAYS
from support.rerouting import assert_unharmed, leaving, serving

pytestmark = [
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
]

LACKING = "a derivative that Rapt lacks"


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def gradients(out, *tensors):
    return torch.autograd.grad(out.sin().sum(), tensors)


def penalised(out, *tensors):
    first = torch.autograd.grad(out.sin().sum(), tensors, create_graph=True)
    return first, torch.autograd.grad(sum(each.square().sum() for each in first), tensors)


def three_derivatives(out, *tensors):
    found = [(out,)]
    for _ in range(3):
        loss = sum(each.sin().sum() for each in found[-1])
        found.append(torch.autograd.grad(loss, tensors, create_graph=True))
    return found


@pytest.fixture
def _no_fused_kernel():
    """PyTorch then chooses its math kernel on a CPU, whichever release it is."""
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]):
        yield


on_the_math_kernel = pytest.mark.usefixtures("_no_fused_kernel")


def test_a_math_block_is_left():
    def program():
        x = normal(1, 2, 5, 4)
        with sdpa_kernel(SDPBackend.MATH):
            return penalised(sdpa(x, x, x, dropout_p=0.2), x)

    assert_unharmed(program, left=("MATH", 1))


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        ([(1, 3, 1025), (1, 3, 4)], "head"),
        ([(1, 3, 4), (1, 3, 1025)], "head"),
        ([(1,) * 11 + (3, 4)] * 2, "refuses"),
    ],
    ids=["keys", "values", "axes"],
)
def test_sizes_past_rapts_limits_are_left(shapes, reason, is_compiled):
    q, v = (torch.randn(shape) for shape in shapes)
    expected = sdpa(q, q, v)
    attend = torch.compile(lambda: sdpa(q, q, v), backend="aot_eager", fullgraph=True)
    with install(), serving(0), contextlib.nullcontext() if is_compiled else leaving(reason):
        assert_close(attend() if is_compiled else sdpa(q, q, v), expected)


def test_an_input_that_rapt_cannot_read_is_left():
    def program():
        x = torch.randn(2, 3, 4, dtype=torch.complex64).conj().imag
        return sdpa(x, x, x)

    assert_unharmed(program, left=("refuses", 1))


def test_bad_input_gets_pytorchs_error():
    x = torch.randn(2, 3, 4)
    with install(), leaving("", 0), pytest.raises(RuntimeError) as raised:
        sdpa(x, x[..., :3], x)
    assert not isinstance(raised.value, rapt.Error)


def test_a_back_end_that_cannot_run_is_still_an_error(monkeypatch):
    monkeypatch.setenv("RAPT_BACKEND", "unknown")
    with install(), pytest.raises(rapt.BackendError):
        sdpa(*torch.randn(3, 2, 3, 4))


def test_an_earlier_calls_fault_is_not_taken_for_a_refusal(monkeypatch):
    def fail(*arguments, **options):
        raise KernelFaultError("kv_lengths[0] is -1")

    monkeypatch.setattr(sdpa_call, "sdpa", fail)
    with install(), leaving("", 0), pytest.raises(rapt.ArgumentError, match="kv_lengths"):
        sdpa(*torch.randn(3, 2, 3, 4))


def total(x):
    return sdpa(x, x, x).sin().sum()


def self_attention(x):
    return sdpa(x, x.sin(), x)


@on_the_math_kernel
def test_a_result_may_change_when_only_a_tangent_needs_a_gradient():
    def program():
        x, speed = normal(2, 3, 2).detach(), normal(2, 3, 2)
        _, pushed = torch.func.jvp(lambda x: sdpa(x, x, x).mul_(2), (x,), (speed,))
        return gradients(pushed, speed)

    assert_unharmed(program, served=1)


@pytest.mark.parametrize("way", WAYS)
@on_the_math_kernel
def test_first_and_second_derivatives_are_served(way):
    x = normal(2, 3, 2).detach()
    expected = WAYS[FOR_PYTORCH.get(way, way)](self_attention, x)
    with install(), serving(1), leaving("", 0):
        assert_close(WAYS[way](self_attention, x), expected)


@pytest.mark.parametrize("way", BEYOND)
@on_the_math_kernel
def test_derivatives_that_rapt_lacks_come_from_pytorch(way):
    x = normal(2, 3, 2).detach()
    expected = BEYOND[way](self_attention, x)
    # A dual tensor meets two passes that Rapt cannot carry it through.
    with install(), leaving(LACKING, 2 if "dual" in way else 1):
        assert_close(BEYOND[way](self_attention, x), expected)


@on_the_math_kernel
def test_a_result_under_forward_mode_may_change():
    def program():
        weight, x = normal(2, 3, 4), torch.randn(2, 3, 4, dtype=torch.float64)
        _, tangent = torch.func.jvp(lambda x: self_attention(x * weight).mul_(2), (x,), (x,))
        return gradients(tangent, weight)

    assert_unharmed(program, served=1)


FORMS = {
    "three axes": lambda: ([normal(2, 5, 4)] * 3, {"is_causal": True, "scale": 0.3}),
    "narrow values": lambda: (
        [normal(1, 4, 5, 4), normal(1, 2, 6, 4), normal(1, 2, 6, 3)],
        {"enable_gqa": True},
    ),
    "learned mask": lambda: ([*normal(3, 1, 2, 5, 4), normal(5, 5)], {}),
    "bool mask": lambda: ([*normal(3, 2, 5, 4)], {"attn_mask": torch.rand(5, 5) > 0.6}),
    "causal bias": lambda: (
        [normal(2, 3, 4), *normal(2, 2, 5, 4)],
        {"attn_mask": causal_lower_right(3, 5)},
    ),
}


@pytest.mark.parametrize("form", FORMS)
@on_the_math_kernel
def test_what_pytorch_could_differentiate_three_times_still_can_be(form):
    def program():
        tensors, options = FORMS[form]()
        return three_derivatives(sdpa(*tensors, **options), *tensors)

    assert_unharmed(program, served=1, left=(LACKING, 1))


@pytest.mark.parametrize(("keys", "v_heads"), [(5, 2), (5, 4), (600, 2)])
def test_higher_derivatives_follow_rapts_dropout(keys, v_heads):
    tensors = q, k, v = normal(1, 4, 3, 2), normal(1, 2, keys, 2), normal(1, v_heads, keys, 2)

    def attend(values):
        torch.manual_seed(1)
        return sdpa(q, k, values, dropout_p=0.25, enable_gqa=True)

    with install():
        kept = attend(torch.eye(keys, dtype=v.dtype).expand(1, v_heads, -1, -1)) != 0
        actual = three_derivatives(attend(v), *tensors)
    weights = (q @ k.repeat_interleave(2, 1).mT / 2**0.5).softmax(-1) * kept / 0.75
    out = weights @ v.repeat_interleave(4 // v_heads, 1)
    assert_close(actual, three_derivatives(out, *tensors))


@on_the_math_kernel
def test_batched_gradients():
    assert_unharmed(lambda: jacobian(self_attention, normal(2, 3, 2), vectorize=True), served=1)


@pytest.mark.parametrize("leading", [(2,), (1, 2)], ids=str)
def test_a_bool_mask_may_come_from_inference_mode_and_may_change(leading):
    def program():
        x, growing = normal(*leading, 4, 8), torch.eye(4, dtype=torch.bool)
        with torch.inference_mode():
            cached = torch.ones(4, 4, dtype=torch.bool).triu()
        out = sdpa(x, x, x, cached) * sdpa(x, x, x, growing)
        growing[:, 0] = True
        return gradients(out + sdpa(x, x, x, growing.expand(*leading, 4, 4)), x)

    assert_unharmed(program, served=3)


@on_the_math_kernel
def test_what_the_math_kernel_does_not_save_may_change():
    def program():
        x, bias = normal(2, 4, 8), torch.randn(4, 4, dtype=torch.float64)
        q, k = x * 2, x * 3
        out = sdpa(q, k, x, bias)
        for tensor in (q, k, bias, out):
            tensor.mul_(2)
        return gradients(out, x)

    assert_unharmed(program, served=1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_the_math_kernels_result_can_be_viewed(mode):
    def program():
        x = normal(2, 5, 3, 4).transpose(1, 2)
        with mode():
            return sdpa(x, x, x[..., :2]).view(-1)

    assert_unharmed(program, served=1)


def test_a_collectives_pending_result_is_served():
    x = torch.randn(1, 2, 5, 4)
    expected = sdpa(x, x, x)
    with install(), serving(1):
        assert_close(sdpa(*(AsyncCollectiveTensor(x) for _ in range(3))), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
class TestFastPath:
    PADDING = torch.arange(6) >= torch.tensor([[4], [1], [5]])
    FUTURE = torch.ones(6, 6, dtype=torch.bool).triu(1)

    def layer(self, **options):
        return nn.TransformerEncoderLayer(16, 4, 32, batch_first=True, **options).eval()

    def test_an_encoder_leaves_out_its_padding(self, mode):
        encoder = nn.TransformerEncoder(self.layer(), 2).eval()
        run = mode()(lambda: encoder(torch.randn(3, 6, 16), src_key_padding_mask=self.PADDING))
        assert_unharmed(run, served=2)
        with install():
            assert not run()[self.PADDING].any()

    @pytest.mark.parametrize(
        "masks", [(None, None), (FUTURE, None), (None, PADDING), (FUTURE, PADDING)]
    )
    def test_a_layer_applies_its_masks(self, mode, masks):
        layer = self.layer(norm_first=True, activation="gelu")
        assert_unharmed(mode()(lambda: layer(torch.randn(3, 6, 16), *masks)), served=1)

    def test_a_layer_takes_a_nested_input(self, mode):
        layer, parts = self.layer(), [torch.randn(5, 16), torch.randn(2, 16)]
        assert_unharmed(mode()(lambda: layer(torch.nested.nested_tensor(parts)).unbind()), served=1)

    @pytest.mark.parametrize("need_weights", [False, True])
    def test_attention_takes_a_nested_input(self, mode, need_weights):
        layer = nn.MultiheadAttention(16, 4, batch_first=True).eval()

        @mode()
        def program():
            x = torch.nested.nested_tensor([torch.randn(5, 16), torch.randn(2, 16)])
            out, weights = layer(x, x, x, need_weights=need_weights)
            return out.unbind(), weights

        assert_unharmed(program, served=1 - need_weights, left=("weights", int(need_weights)))

    def test_a_compiled_layer(self, mode):
        layer = nn.MultiheadAttention(16, 4, batch_first=True).eval()
        attend = torch.compile(lambda x: layer(x, x, x, need_weights=False)[0], backend="aot_eager")
        x = torch.randn(3, 6, 16)
        with mode():
            expected = layer(x, x, x)[0]
            with install():
                assert_close(attend(x), expected)


def math_block():
    stack = contextlib.ExitStack()
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    stack.enter_context(install())
    return stack


@pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "not reentrant"])
@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (install, install),
        (install, contextlib.nullcontext),
        (contextlib.nullcontext, install),
        (install, math_block),
        (math_block, install),
    ],
    ids=["throughout", "ends", "begins", "math begins", "math ends"],
)
def test_a_recomputation_goes_where_its_forward_pass_went(forward, backward, reentrant):
    def run(wrap):
        torch.manual_seed(0)
        x = normal(1, 2, 9, 4)
        with forward():
            out = wrap(lambda x: sdpa(x, x, x, dropout_p=0.4), x)
        with backward():
            out.sin().sum().backward()
        return x.grad

    expected = run(lambda function, x: function(x))
    assert_close(run(functools.partial(checkpoint, use_reentrant=reentrant)), expected)


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.state = x.detach().requires_grad_(), torch.get_rng_state()
        return sdpa(x, x, x, dropout_p=0.4)

    @staticmethod
    def backward(ctx, gradient):
        torch.set_rng_state(ctx.state)
        with torch.enable_grad():
            out = sdpa(ctx.x, ctx.x, ctx.x, dropout_p=0.4)
        return torch.autograd.grad(out, ctx.x, gradient)


def test_another_librarys_checkpoint_is_served_and_may_not_outlast_the_rerouting():
    x = normal(1, 2, 9, 4)
    with install(), serving(3):
        torch.manual_seed(0)
        expected = gradients(sdpa(x, x, x, dropout_p=0.4), x)
        torch.manual_seed(0)
        out = OwnCheckpoint.apply(x)
        assert_close(torch.autograd.grad(out.sin().sum(), x, retain_graph=True), expected)
    with pytest.raises(rapt.UnsupportedError, match="before the rerouting ends"):
        out.sum().backward()


def checkpoint_by_hooks(function, x):
    """Recomputes when a saved tensor is unpacked, as other libraries' non-reentrant ones do."""
    state, numbers, saved = torch.get_rng_state(), itertools.count(), []

    def unpack(number):
        if not saved:
            torch.set_rng_state(state)
            with torch.enable_grad(), saved_tensors_hooks(lambda t: saved.append(t.detach()), id):
                function(x)
        return saved[number]

    with saved_tensors_hooks(lambda _: next(numbers), unpack):
        return function(x)


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_another_librarys_checkpoint_is_served_from_a_hook(dropout):
    def attend(x):
        return sdpa(x, x, x, dropout_p=dropout).cos()

    x = normal(1, 2, 9, 4)
    with install(), serving(3):
        torch.manual_seed(0)
        expected = gradients(attend(x), x)
        torch.manual_seed(0)
        assert_close(gradients(checkpoint_by_hooks(attend, x), x), expected)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def test_an_autograd_function_may_start_the_recomputation_of_pytorchs_call():
    def attend(x):
        return Square.apply(sdpa(x, x, x, dropout_p=0.4))

    x = normal(1, 2, 9, 4)
    torch.manual_seed(0)
    expected = gradients(attend(x), x)
    torch.manual_seed(0)
    out = checkpoint(attend, x, use_reentrant=False)
    with install():
        assert_close(gradients(out, x), expected)


@pytest.mark.parametrize(
    ("saved", "runs"),
    [
        (torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, 1),
        (torch.ops.rapt.forward.default, 1),
        (torch.ops.aten.mm.default, 2),
    ],
    ids=str,
)
def test_a_selective_checkpoint_saves_what_it_names(saved, runs, monkeypatch):
    x, calls, forward = normal(1, 2, 9, 4), [], passes.forward
    monkeypatch.setattr(passes, "forward", lambda *args: calls.append(None) or forward(*args))
    contexts = functools.partial(create_selective_checkpoint_contexts, [saved])
    with install():
        out = checkpoint(total, x, use_reentrant=False, context_fn=contexts)
        actual = torch.autograd.grad(out, x)
    assert len(calls) == runs
    assert_close(actual, torch.autograd.grad(total(x), x))
