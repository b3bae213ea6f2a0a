"""The losses, norms and linear layers of flash-attn against their formulas."""

import math

import pytest
import torch
from torch.autograd.functional import vhp
from torch.nn import functional
from torch.testing import assert_close

import rapt
from rapt.compat.flash_attn.losses.cross_entropy import CrossEntropyLoss
from rapt.compat.flash_attn.modules.mha import LinearResidual
from rapt.compat.flash_attn.modules.mlp import FusedMLP, GatedMlp, Mlp
from rapt.compat.flash_attn.ops import layer_norm, rms_norm
from rapt.compat.flash_attn.ops.activations import swiglu
from rapt.compat.flash_attn.ops.fused_dense import FusedDense
from rapt.compat.flash_attn.ops.triton import cross_entropy
from rapt.compat.flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from rapt.compat.flash_attn.ops.triton.layer_norm import RMSNorm, layer_norm_fn, rms_norm_fn
from support.derivatives import MAIN_WAYS, WAYS, direction
from support.gradients import assert_same_with_gradients

LABELS = torch.tensor([3, 0, -100, 11, 7])
ALL_TERMS = {"label_smoothing": 0.2, "logit_scale": 0.7, "lse_square_scale": 0.05}

either_norm = pytest.mark.parametrize("is_rms", [False, True], ids=["layer", "rms"])


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def losses_of(logits, label_smoothing=0.0, logit_scale=1.0, lse_square_scale=0.0):
    scaled = logits.double() * logit_scale
    z = lse_square_scale * scaled.exp().sum(1).log() ** 2 * (LABELS != -100)
    plain = functional.cross_entropy(
        scaled, LABELS, reduction="none", label_smoothing=label_smoothing
    )
    return plain + z, z


@pytest.mark.parametrize("options", [{}, ALL_TERMS], ids=["plain", "all-terms"])
@pytest.mark.parametrize("chunk", [1, 24, 1000])
def test_cross_entropy_follows_its_definition(monkeypatch, options, chunk):
    monkeypatch.setattr(cross_entropy, "_CHUNK_LOGITS", chunk)
    logits = normal(12, 5).T
    losses, z = cross_entropy_loss(logits, LABELS.int(), inplace_backward=True, **options)
    expected, expected_z = losses_of(logits, **options)
    assert_close(z, expected_z)
    assert not z.requires_grad
    assert_same_with_gradients(losses, expected, [logits])


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("way", [*MAIN_WAYS, "dual tensors", "hessian", "vectorised hessian"])
@pytest.mark.parametrize("options", [{}, ALL_TERMS], ids=["plain", "all-terms"])
def test_cross_entropy_has_tangents_and_second_derivatives(monkeypatch, options, way):
    monkeypatch.setattr(cross_entropy, "_CHUNK_LOGITS", 24)
    x = normal(5, 12).detach()
    actual = WAYS[way](lambda y: cross_entropy_loss(y, LABELS, x.logsumexp(1), **options)[0], x)
    assert_close(actual, WAYS[way](lambda y: losses_of(y, **options)[0], x))


def test_a_hessian_product_of_the_loss_itself_has_the_softmaxs_curvature():
    """The incoming gradient is then a constant, so PyTorch would not miss a backward's graph."""
    x = normal(5, 12)
    assert_close(
        vhp(lambda x: CrossEntropyLoss()(x.sin(), LABELS), x, direction(x)),
        vhp(lambda x: functional.cross_entropy(x.sin(), LABELS), x, direction(x)),
    )


def test_cross_entropy_sums_in_float32_and_keeps_no_copy_of_the_logits():
    logits, saved = normal(5, 12).detach().bfloat16().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        losses, _ = cross_entropy_loss(logits, LABELS, **ALL_TERMS)
    assert [x.data_ptr() for x in saved if x.numel() > 5] == [logits.data_ptr()]
    assert_same_with_gradients(losses, losses_of(logits, **ALL_TERMS)[0].float(), [logits])


def test_a_class_may_be_hidden_and_the_lse_known():
    logits = normal(5, 12)
    hidden = logits.index_fill(1, torch.tensor([1, 2]), -math.inf)
    expected = functional.cross_entropy(hidden, LABELS, reduction="none")
    for lse in (None, hidden.logsumexp(1)):
        assert_same_with_gradients(cross_entropy_loss(hidden, LABELS, lse)[0], expected, [hidden])


def test_a_label_that_is_no_class_leaves_the_smoothing():
    logits = normal(2, 12)
    losses, _ = cross_entropy_loss(logits, torch.tensor([-1, 12]), label_smoothing=0.2)
    assert_same_with_gradients(losses, -0.2 * logits.log_softmax(1).mean(1), [logits])


@pytest.mark.parametrize(("reduction", "rows"), [("mean", 4), ("sum", 1), ("none", None)])
def test_the_loss_module_reduces_over_the_rows_that_count(reduction, rows):
    logits = normal(5, 12)
    module = CrossEntropyLoss(reduction=reduction, return_z_loss=True, **ALL_TERMS)
    expected = tuple(x.sum() / rows if rows else x for x in losses_of(logits, **ALL_TERMS))
    assert_close(module(logits, LABELS), expected)


def _share_of_the_vocabulary(group, logits, upstream):
    rank = torch.distributed.get_rank(group)
    own = torch.tensor(logits, dtype=torch.float64).chunk(3, 1)[rank].requires_grad_()
    losses, _ = cross_entropy_loss(own, LABELS, process_group=group, **ALL_TERMS)
    return losses.tolist(), [x.tolist() for x in _two_derivatives(losses, own, upstream)]


def _two_derivatives(losses, logits, upstream):
    """The gradient, and that of a penalty on it."""
    total = losses @ losses.new_tensor(upstream)
    (gradient,) = torch.autograd.grad(total, logits, retain_graph=True)
    (tracked,) = torch.autograd.grad(total, logits, create_graph=True)
    return gradient, *torch.autograd.grad(tracked.square().sum(), logits)


def test_ranks_may_share_the_vocabulary(ranks):
    logits, upstream = normal(5, 12), normal(5)
    expected, _ = losses_of(logits, **ALL_TERMS)
    lists = logits.tolist(), upstream.tolist()
    shares = torch.stack(_two_derivatives(expected, logits, lists[1])).chunk(3, 2)
    answers = ranks.run(_share_of_the_vocabulary, *lists, members=(0, 2, 3))
    for (losses, derivatives), share in zip(answers, shares, strict=True):
        assert_close(logits.new_tensor(losses), expected)
        assert_close(logits.new_tensor(derivatives), share)


def normalised(x, is_rms, weight, bias=0, eps=1e-6):
    x = x if is_rms else x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias


@either_norm
def test_two_branches_are_dropped_added_and_normalised_twice(is_rms):
    x, x1, residual = (normal(2, 5, 16) for _ in range(3))
    weight, bias, weight1, bias1 = (normal(16) for _ in range(4))
    *results, kept, kept1 = (rms_norm_fn if is_rms else layer_norm_fn)(
        x, weight, bias, residual, x1, weight1, bias1, 0.1, 0.25, prenorm=True,
        zero_centered_weight=True, return_dropout_mask=True,
    )  # fmt: skip
    assert 0.6 < kept.double().mean() < 0.9
    assert not torch.equal(kept, kept1)
    total = (x * kept + x1 * kept1) / 0.75 + residual
    norms = [
        normalised(total, is_rms, 1 + w, b, 0.1) for w, b in [(weight, bias), (weight1, bias1)]
    ]
    inputs = [x, x1, residual, weight, bias, weight1, bias1]
    assert_same_with_gradients(torch.stack(results), torch.stack([*norms, total]), inputs)


@pytest.mark.parametrize(
    ("residual_type", "in_fp32", "sum_type"),
    [
        (None, False, torch.bfloat16),
        (None, True, torch.float32),
        (torch.bfloat16, True, torch.bfloat16),
        (torch.float32, False, torch.float32),
    ],
)
def test_the_norm_has_the_inputs_type_and_the_sum_the_residuals(residual_type, in_fp32, sum_type):
    x, weight = torch.randn(5, 16).bfloat16(), torch.randn(16)
    residual = residual_type and torch.randn(5, 16, dtype=residual_type)
    total = x.double() + (0 if residual is None else residual)
    expected = normalised(total, False, weight).bfloat16(), total.to(sum_type)
    options = {"prenorm": True, "residual_in_fp32": in_fp32}
    assert_close(layer_norm_fn(x, weight, None, residual, **options), expected)
    older = layer_norm.dropout_add_layer_norm(
        x, residual, weight, None, 0.0, 1e-6, layerscale=torch.ones(16), **options
    )
    assert_close(older, expected)


def test_a_norm_writes_where_it_is_told():
    x, residual, out = (torch.randn(5, 16) for _ in range(3))
    total, weight = x + residual, torch.randn(16)
    rms_norm_fn(x, weight, None, residual, out=out, residual_out=residual)
    assert_close((out, residual), (normalised(total, True, weight), total))


@either_norm
def test_the_older_norms_scale_rows_and_channels(is_rms):
    x, residual, rows = normal(2, 5, 16), normal(2, 5, 16), normal(2, 5)
    weight, bias, channels = (normal(16) for _ in range(3))
    function = rms_norm.dropout_add_rms_norm if is_rms else layer_norm.dropout_add_layer_norm
    y, kept = function(x, residual, weight, bias, 0.5, 0.1, rows, channels, False, False, True)
    assert kept.dtype == torch.uint8
    total = 2 * kept * x * rows[..., None] * channels + residual
    expected = normalised(total, is_rms, weight, bias, 0.1)
    assert_same_with_gradients(y, expected, [x, residual, weight, bias, channels])


def test_the_older_parallel_norms_always_return_two():
    x0, x1, weight0, weight1 = normal(5, 16), normal(5, 16), normal(16), normal(16)
    both = rms_norm.dropout_add_rms_norm_parallel_residual(
        x0, x1, None, weight0, None, weight1, None, 0.0, 1e-6
    )
    assert_close(both, tuple(normalised(x0 + x1, True, w) for w in (weight0, weight1)))
    one = layer_norm.dropout_add_layer_norm_parallel_residual(
        x0, None, x1, weight0, None, None, None, 0.0, 1e-6, True, False, True
    )
    kept = torch.ones(5, 16, dtype=torch.uint8)
    assert_close(one, (normalised(x0 + x1, False, weight0), None, x0 + x1, kept, kept))


@pytest.mark.parametrize(
    ("module", "keys"),
    [
        (RMSNorm(16, dropout_p=0.5, zero_centered_weight=True), ["weight"]),
        (rms_norm.RMSNorm(16), ["weight"]),
        (rms_norm.DropoutAddRMSNorm(16, p=0.5), ["weight"]),
        (layer_norm.DropoutAddLayerNorm(16, p=0.5), ["weight", "bias"]),
    ],
)
def test_a_norm_module_starts_as_the_plain_norm(module, keys):
    x, residual = torch.randn(5, 16), torch.randn(5, 16)
    assert list(module.state_dict()) == keys
    assert_close(module.eval()(x, residual), normalised(x + residual, len(keys) == 1, 1, eps=1e-5))


def test_the_simplest_norms():
    x, weight, bias = normal(5, 16), normal(16), normal(16)
    assert_close(rms_norm.rms_norm(x, weight, 0.1), normalised(x, True, weight, eps=0.1))
    assert_close(layer_norm.layer_norm(x, weight, bias, 1), normalised(x, False, weight, bias, 1))


@pytest.mark.parametrize(
    ("make", "hidden", "activation"),
    [
        (lambda: Mlp(6), 24, lambda x: x * (1 + (x / 2**0.5).erf()) / 2),
        (lambda: FusedMLP(6, 5, activation="sqrelu"), 5, lambda x: (x > 0) * x * x),
        (
            lambda: FusedMLP(6),
            24,
            lambda x: x * (1 + ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
        ),
        (lambda: GatedMlp(6, multiple_of=10), 20, lambda x: x[:, :20] / (1 + (-x[:, 20:]).exp())),
    ],
)
def test_a_feed_forward_module_follows_its_definition(make, hidden, activation):
    module, x = make().double(), normal(5, 6)
    state = module.state_dict()
    assert state["fc2.weight"].shape == (6, hidden)
    inner = activation(x @ state["fc1.weight"].T + state["fc1.bias"])
    assert_close(module(x), inner @ state["fc2.weight"].T + state["fc2.bias"])


def test_a_linear_layer_may_hand_back_its_input():
    x = torch.randn(5, 6)
    for layer in (FusedDense(6, 3, return_residual=True), LinearResidual(6, 3)):
        assert_close(layer(x), (x @ layer.weight.T + layer.bias, x))


def test_swiglu_gates_its_second_argument():
    x, y = normal(5), normal(5)
    assert_close(swiglu(x, y), x * y / (1 + (-x).exp()))


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda x: cross_entropy_loss(x[None], LABELS), "logits"),
        (lambda x: cross_entropy_loss(x, LABELS[:1]), "labels"),
        (lambda x: CrossEntropyLoss(reduction="max"), "reduction"),
        (lambda x: layer_norm_fn(x, x[0], None, x[0]), "residual"),
        (lambda x: layer_norm_fn(x, x, None), "weight"),
        (lambda x: FusedMLP(12, activation="tanh"), "activation"),
        (lambda x: FusedDense(12, 3)(x, object()), "process_group"),
    ],
)
def test_bad_input_is_refused_by_name(call, word):
    with pytest.raises(rapt.Error, match=f"^{word} "):
        call(torch.ones(5, 12))


def test_norms_and_the_loss_compile_whole():
    norm, loss = layer_norm.DropoutAddLayerNorm(12).double(), CrossEntropyLoss(**ALL_TERMS)

    def model(x):
        y = rms_norm.dropout_add_rms_norm(norm(x), x, norm.weight, None, 0.0, 1e-5)
        return loss(y, LABELS)

    x = normal(5, 12)
    out = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(x)
    assert_same_with_gradients(out, model(x), [x, *norm.parameters()])
