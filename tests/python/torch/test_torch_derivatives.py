"""Tangents and second derivatives, by each way that PyTorch has of asking for them."""

import functools
import random
from collections import Counter

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, jvp
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import rapt
from support import derivatives, dropout, oracle
from support.arrays import map_arrays, scatter
from support.calls import FP64_BACKENDS, entry_point, run
from support.derivatives import (
    BEYOND,
    FOR_PYTORCH,
    MAIN_WAYS,
    WAYS,
    dual_tangent,
    gradient_penalty,
    tangent,
)
from support.functions import ScoreMod
from support.gradients import differentiable_inputs, normal_upstream, with_inputs
from support.graphs import Recorder, compiled
from support.random_calls import describe, draw_call, draw_dropout, draw_wanted
from support.training import as_function, assert_identical, full_call, functions_for, leaves

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
SEEDS = 60
KERNELS = [name for name in FP64_BACKENDS if name != "reference"]


def point(*shape):
    return torch.randn(shape or (1, 3, 2, 2), dtype=torch.float64)


def by_rapt(call):
    return entry_point(call)(**call, return_lse=True)


def by_oracle(call):
    return oracle.evaluate(call)[:2]


def flat(results):
    """One tensor, in which the lse of an empty row is 0."""
    return torch.cat([x.masked_fill(x == -torch.inf, 0).flatten() for x in results])


def layer(attend, **options):
    """Every input depends on x, and each in its own way."""

    def function(x):
        learned = {"bias": x[0, :, :1, 0] * x[0, :, 0, 1], "sinks": x[0, 0, 0]}
        call = {"q": x, "k": x.sin()[:, :, :1], "v": x.square()[:, :, 1:], "causal": True}
        return flat(attend(call | learned | options))

    return function


def with_table(attend):
    """The table is captured, and the function does some work on it."""

    def function(x):
        table, gain = x[0, :, 0, 0], x.mean()

        def score_mod(score, b, h, p, j):
            return (score * gain).sin() + table.exp()[p] * table[j] * score

        return flat(attend({"q": x, "k": x.cos(), "v": x, "score_mod": score_mod}))

    return function


def two_layers(attend):
    return lambda x: layer(attend)(attend({"q": x, "k": x.sin(), "v": x})[0] + x)


MODELS = {"one layer": layer, "a score function": with_table, "two layers": two_layers}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", MODELS)
def test_each_way_matches_the_oracle(model, way):
    x = point()
    expected = WAYS[FOR_PYTORCH.get(way, way)](MODELS[model](by_oracle), x)
    assert_close(WAYS[way](MODELS[model](by_rapt), x), expected, **TIGHT)


@pytest.mark.parametrize("way", BEYOND)
def test_a_derivative_that_rapt_lacks_is_refused_and_not_zero(way):
    with pytest.raises(rapt.UnsupportedError, match="no third derivative"):
        BEYOND[way](layer(by_rapt), point())


def test_a_third_order_of_something_else_is_not_refused():
    """The weight comes after attention, which is therefore differentiated only twice."""
    x = point()

    def by_weight(attend):
        y, weight = leaves([x, torch.tensor(0.7).double()])
        first = derivatives.gradient(layer(attend)(y), y)
        return derivatives.gradient(derivatives.gradient(first * weight, y), weight)

    assert_close(by_weight(by_rapt), by_weight(by_oracle), **TIGHT)


def test_forward_mode_twice_is_served_if_only_the_tangent_moves():
    x = point()

    def twice(attend):
        return tangent(lambda t: jvp(layer(attend), (x,), (t.sin(),))[1], x)

    assert_close(twice(by_rapt), twice(by_oracle), **TIGHT)


@pytest.mark.parametrize("storage", ["dense", "packed"])
@pytest.mark.parametrize("form", ["function", "block mask"])
def test_every_option_at_once_passes_gradcheck(storage, form):
    call = full_call(storage, torch.float64, **functions_for(form, torch.float64))
    attend, inputs = as_function(call)
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(
        attend, leaves(inputs), check_forward_ad=True, check_batched_forward_grad=True, **checks
    )
    assert torch.autograd.gradgradcheck(attend, leaves(inputs), check_fwd_over_rev=True, **checks)


@pytest.mark.parametrize("backend", FP64_BACKENDS)
@pytest.mark.parametrize(
    "formula",
    [
        pytest.param(lambda s, t: s + (1 + s * s) ** t, id="exponent"),
        pytest.param(lambda s, t: s * torch.logaddexp(t, -t), id="logaddexp"),
        pytest.param(lambda s, t: s * torch.sinc(t), id="sinc"),
    ],
)
def test_a_table_of_zeros_has_the_curvature_of_a_smooth_function(formula, backend):
    """Tables often start as zeros, where each of these formulas takes a branch of its own."""
    q, k, v = (torch.randn(1, 3, 1, 2, dtype=torch.float64) for _ in range(3))

    def attend(q, table):
        def score_mod(s, b, h, p, j):
            return formula(s, table[j])

        return rapt.attention(q, k, v, score_mod=score_mod, backend=backend)

    inputs = leaves([q, torch.zeros(3, dtype=torch.float64)])
    assert torch.autograd.gradgradcheck(attend, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    "spread",
    [
        pytest.param(lambda x: x.std(), id="std"),
        pytest.param(lambda x: x.std(0, unbiased=False), id="biased"),
        pytest.param(lambda x: sum(torch.std_mean(x)), id="std_mean"),
        pytest.param(lambda x: torch.dist(x, x.flip(0)), id="dist"),
        pytest.param(lambda x: torch.nn.functional.normalize(x, dim=0, eps=1)[0], id="normalize"),
    ],
)
def test_a_spread_of_zero_has_pytorchs_gradient(spread):
    q, k, v = (torch.randn(3, 1, 2, dtype=torch.float64) for _ in range(3))
    table = torch.tensor([[0.0, 0.0], [1.0, 1.0], [1.0, 3.0]], dtype=torch.float64).requires_grad_()
    ours = rapt.attention(q, k, v, score_mod=lambda s, b, h, p, j: s + spread(table[j]))
    theirs = rapt.attention(q, k, v, bias=torch.stack([spread(row) for row in table])[None])
    torch.testing.assert_close(*[torch.autograd.grad(x.sum(), table) for x in (ours, theirs)])


def draw_float64_call(seed, rng):
    call = map_arrays(lambda x: x.double() if x.is_floating_point() else x, draw_call(seed))
    if rng.random() < 0.3:
        call |= draw_dropout(rng)
    if rng.random() < 0.3:
        call["score_mod"] = ScoreMod(
            lambda s, b, h, p, j, gain, shift: s + gain * s.tanh() + shift[(p - j) % 7].square(),
            torch.tensor(0.5).double(),
            point(7),
        )
    return call


def tangents_and_curvature(attend, call, tangents, upstream):
    """J t, and H t by a backward pass through that."""
    inputs = {name: differentiable_inputs(call)[name].clone().requires_grad_() for name in tangents}
    _, pushed = jvp(lambda own: tuple(attend(with_inputs(call, own))), (inputs,), (tangents,))
    total = sum((dot * g).sum() for dot, g in zip(pushed, upstream, strict=True))
    if not total.requires_grad:  # The results are linear in v.
        return [*pushed, *map(torch.zeros_like, inputs.values())]
    return [*pushed, *torch.autograd.grad(total, list(inputs.values()), materialize_grads=True)]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_calls_match_the_oracle(seed):
    rng = random.Random(seed)
    call = draw_float64_call(seed, rng)
    inputs, upstream = differentiable_inputs(call), normal_upstream(call, lse=True)
    tangents = {name: torch.randn_like(inputs[name]) for name in draw_wanted(call, rng)}
    tangents = {name: scatter(x, rng, as_numpy=False).array for name, x in tangents.items()}
    # The reference would take most of the time. The C++ tests hold the kernels against it.
    attend = functools.partial(run, backend=rng.choice(KERNELS))
    actual = tangents_and_curvature(attend, call, tangents, upstream)
    expected = tangents_and_curvature(by_oracle, dropout.for_oracle(call), tangents, upstream)
    # Scores reach a few hundred, and each result is a sum of terms as large as the largest.
    size = max([1.0, *(float(x.detach().abs().max()) for x in expected if x.numel())])
    assert_close(actual, expected, rtol=0, atol=1e-10 * size, msg=lambda m: m + describe(call))


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_dropout_with_a_drawn_seed_is_replayed(way):
    x = point()

    def attend(call):
        torch.manual_seed(3)
        return by_rapt(call)

    torch.manual_seed(3)
    seed = int(torch.randint(2**63 - 1, ()))
    kept = dropout.kept_pairs((1, 2, 3, 3), dropout=0.4, seed=seed)
    expected = WAYS[way](layer(by_oracle, dropout=0.4, kept=kept), x)
    assert_close(WAYS[way](layer(attend, dropout=0.4), x), expected, **TIGHT)


class TestTensorScale:
    @staticmethod
    def model(attend, value):
        return lambda x: layer(attend, scale=value + (x - x.detach()).mean())(x)

    @pytest.mark.parametrize("value", [0.6, -2.0, 0.0])
    @pytest.mark.parametrize("way", MAIN_WAYS)
    def test_it_has_every_derivative(self, way, value):
        x = point()
        assert_close(*(WAYS[way](self.model(f, value), x) for f in (by_rapt, by_oracle)), **TIGHT)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("value", [0.3, 0.0])
    def test_it_changes_no_bit(self, dtype, value):
        x, scale = torch.randn(2, 9, 2, 8, dtype=dtype), torch.tensor(value, requires_grad=True)
        expected = rapt.attention(x, x, x, scale=scale.item())
        assert_identical(rapt.attention(x, x, x, scale=scale), expected)

    def test_it_is_mapped_and_compiled(self):
        x, scales = point(), point(2)

        def by_scale(attend):
            return torch.vmap(grad(lambda scale: layer(attend, scale=scale)(x).sin().sum()))

        expected = by_scale(by_oracle)(scales)
        assert_close(by_scale(by_rapt)(scales), expected, **TIGHT)
        assert_close(compiled(by_scale(by_rapt))(scales), expected, **TIGHT)

    def test_a_bad_one_is_named(self):
        x = point()
        for scale in (torch.ones(2), torch.tensor(torch.nan)):
            with pytest.raises(rapt.Error, match="scale"):
                rapt.attention(x, x, x, scale=scale.requires_grad_())


@pytest.mark.parametrize("way", [*MAIN_WAYS, "functional hvp"])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_merged_parts_have_the_derivatives_of_the_whole(layout, way):
    """The first row sees nothing in either part, and the second nothing in the later one."""
    axis = 1 if layout == "bshd" else 2
    options = {"causal": True, "layout": layout}

    def whole(x):
        return flat(by_oracle({"q": x, "k": x.sin(), "v": x, "q_start": -1, **options}))

    def merged(x):
        parts = [
            by_rapt({"q": x, "k": part.sin(), "v": part, "q_start": -1 - first, **options})
            for first, part in zip((0, 1), x.split([1, 2], axis), strict=True)
        ]
        return flat(rapt.merge(*zip(*parts, strict=True), layout=layout))

    x = point(1, 3, 3, 2)
    assert_close(WAYS[way](merged, x), WAYS[way](whole, x), **TIGHT)


class Tanh(torch.autograd.Function):
    """Its forward has no slope, and its backward reads the output."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.detach().tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_a_custom_backward_in_a_score_function_is_differentiated(way):
    x = point()
    expected = WAYS[way](layer(by_oracle, score_mod=lambda s, *_: s.tanh()), x)
    actual = WAYS[way](layer(by_rapt, score_mod=lambda s, *_: Tanh.apply(s)), x)
    assert_close(actual, expected, **TIGHT)


class Passes(TorchDispatchMode):
    """Counts the later passes, and keeps the flags of the inputs that had a tangent."""

    def __init__(self):
        super().__init__()
        self.counts, self.moving = Counter(), None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "rapt" and operator is not torch.ops.rapt.forward.default:
            self.counts[operator.__name__.removesuffix(".default")] += 1
            self.moving = kwargs.get("_moving", self.moving)
        return operator(*args, **kwargs or {})


def penalty_of_sum(f, x):
    (first,) = torch.autograd.grad(f(x.requires_grad_()).sum(), x, create_graph=True)
    first.square().sum().backward()


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        (dual_tangent, {"tangent": 1}),
        (penalty_of_sum, {"backward": 1, "tangent": 1, "backward_tangent": 1}),
        (gradient_penalty, {"backward": 2, "tangent": 1, "backward_tangent": 1}),
        (WAYS["loss on a dual tensor"], {"tangent": 1, "backward_tangent": 1}),
        (WAYS["functional jvp"], {"backward": 1, "tangent": 1}),
    ],
    ids=["jvp", "penalty of a sum", "penalty", "loss on a jvp", "functional jvp"],
)
def test_no_pass_runs_that_is_not_needed(way, expected):
    k, v = point(2, 1, 3, 2, 2)
    with Passes() as passes:
        way(lambda q: rapt.attention(q, k, v), point())
    assert passes.counts == expected
    assert passes.moving == [True, False, False]


def test_the_flops_of_a_tangent_pass_are_counted():
    with FlopCounterMode(display=False) as counter:
        dual_tangent(lambda x: rapt.attention(x, x, x), point())
    assert counter.get_total_flops() == (2 + 5) * 2 * (2 * 3 * 3) * 2


class TestCheckpoints:
    @staticmethod
    def seeded(function, *arguments):
        torch.manual_seed(1)
        return function(*arguments)

    def test_a_gradient_penalty_passes_through_one(self):
        x, plain = point(), layer(by_rapt, dropout=0.3)
        saving = functools.partial(checkpoint, plain, use_reentrant=False)
        assert_identical(*(self.seeded(gradient_penalty, f, x) for f in (saving, plain)))

    # PyTorch turns dual tensors off inside a reentrant one.
    @pytest.mark.parametrize(
        ("push", "reentrant"), [(tangent, True), (tangent, False), (dual_tangent, False)]
    )
    def test_one_may_hold_a_jvp(self, push, reentrant):
        def saving(f, x):
            return checkpoint(push, f, x, use_reentrant=reentrant)

        x, plain = point(), layer(by_rapt, dropout=0.3)
        assert_identical(*(self.seeded(derivatives.loss_on, f, plain, x) for f in (saving, push)))


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_autocast_gives_what_casting_the_inputs_does(way):
    def automatic(x):
        with torch.autocast("cpu", torch.bfloat16):
            return rapt.attention(x, x.sin(), x.cos()).float()

    def by_hand(x):
        return rapt.attention(*(y.bfloat16() for y in (x, x.sin(), x.cos()))).float()

    x = torch.randn(1, 9, 2, 8)
    assert_close(WAYS[way](automatic, x), WAYS[way](by_hand, x))


@pytest.mark.parametrize("way", ["jvp", "jvp of grad", "grad of jvp"])
def test_vmap_maps_the_point(way):
    xs = point(2, 1, 3, 2, 2)
    expected = torch.stack([WAYS[way](with_table(by_oracle), x) for x in xs])
    assert_close(torch.vmap(lambda x: WAYS[way](with_table(by_rapt), x))(xs), expected, **TIGHT)


@pytest.mark.parametrize(
    ("way", "model", "backend", "mode"),
    [
        ("jvp", "a score function", "aot_eager", torch.no_grad),
        ("dual tensors", "one layer", "eager", torch.no_grad),
        ("jvp of grad", "one layer", "aot_eager", torch.enable_grad),
    ],
)
def test_a_graph_keeps_the_tangents(way, model, backend, mode):
    torch.compiler.reset()
    x, ours, differentiate = point(), MODELS[model](by_rapt), WAYS[way]
    with mode():
        actual = compiled(lambda x: differentiate(ours, x), backend)(x)
    assert_close(actual, differentiate(MODELS[model](by_oracle), x), **TIGHT)


@pytest.mark.parametrize("way", ["jvp", "dual tensors"])
def test_a_compiled_function_takes_a_tangent_from_outside(way):
    torch.compiler.reset()
    x, ours = point(), torch.compile(layer(by_rapt), backend="aot_eager")
    assert_close(WAYS[way](ours, x), WAYS[way](layer(by_oracle), x), **TIGHT)


def test_a_compiled_jvp_is_trained():
    torch.compiler.reset()
    x, ours, t = point(), layer(by_rapt), point()

    def step(f):
        return lambda weight: jvp(lambda x: f(x * weight), (x,), (t,))[1]

    def trained(function):
        return derivatives.loss_on(lambda _, weight: function(weight), None, x.cos())

    assert_close(trained(compiled(step(ours))), trained(step(layer(by_oracle))), **TIGHT)


def test_a_graph_refuses_a_tangent_through_a_cache():
    torch.compiler.reset()
    x = point()

    def push(x):
        return dual_tangent(lambda q: rapt.attention_cached(q, x, x, [3]), x)

    with torch.no_grad(), pytest.raises(rapt.UnsupportedError, match="tangent"):
        torch.compile(push, backend="eager")(x)


def test_the_tangent_operators_describe_their_results():
    with Recorder() as recorder:
        gradient_penalty(layer(by_rapt), point())
    for operator in (torch.ops.rapt.tangent.default, torch.ops.rapt.backward_tangent.default):
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, recorder.arguments[operator])
        torch.library.opcheck(operator, *arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_changed_tangent_is_noticed():
    x, t = point().requires_grad_(), point()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, t)
        dot = forward_ad.unpack_dual(rapt.attention(dual, dual, dual)).tangent
    t.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        dot.sum().backward()


def test_meta_tensors_give_the_shapes():
    x = torch.empty(1, 3, 2, 2, device="meta")
    product = functional.vhp(lambda x: rapt.attention(x, x, x).square().sum(), x, x)[1]
    assert (product.shape, product.device) == (x.shape, x.device)
