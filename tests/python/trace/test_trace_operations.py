"""Each operation that can be traced gives PyTorch's values, type, shape and gradients."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import rapt
from support.tracing import assert_same_gradients, eager_values, traced_values

NAMES = {"torch": torch, "F": F, "np": np, "math": math}
EDGES = [-math.inf, -30, -6, -3, -2.5, -1, -0.5, -1e-4, 0, 1e-4, 0.3, 0.5, 1, 1.5, 3, 6, 25]
FLOATS = [*EDGES, math.inf, math.nan]
INTEGERS = [-128, -65, -7, -3, -2, 1, 2, 3, 5, 64, 127]
TYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


def each(template, names):
    return [template.format(name) for name in names.split()]


SMOOTH = [
    *each("torch.{}(x)", "exp exp2 expm1 tanh sigmoid erf erfc sin cos tan atan sinh cosh asinh"),
    *each("x.{}()", "abs neg square sign floor ceil trunc round frac relu deg2rad rad2deg sinc"),
    *each("F.{}(x)", "gelu silu relu relu6 softplus logsigmoid elu selu celu leaky_relu mish"),
    *each("F.{}(x)", "hardtanh hardsigmoid hardswish softsign tanhshrink softshrink hardshrink"),
    "F.gelu(x, approximate='tanh')",
    "F.softplus(x, 2, 5)",
    "F.elu(x, alpha=0.3)",
    "F.leaky_relu(x, 0.2)",
    "F.threshold(x, 0.5, -2.0)",
    "F.dropout(x, 0.5, training=False)",
    "torch.nn.SiLU()(x)",
    "torch.special.expit(x)",
    "torch.ops.aten.tanh(x)",
    "torch.ops.aten.mul.Tensor(x, 3)",
    # The gradient at a limit itself differs between PyTorch's versions.
    "x.clamp(-0.9, 1.25)",
    "x.clamp(min=0.1)",
    "torch.clamp_max(x, 0.75)",
    "x.maximum(torch.zeros_like(x))",
    "x.clip(2, 1.25)",
    "x.nan_to_num(1.0, 2.0, -2.0)",
    "x.detach() * x",
    "x.masked_fill(x > 1, -2)",
    "x.where(x > 0, 2 * x)",
    "x ** 2 + x ** 3 - x ** 1 + x ** 0",
    "2 ** x",
    "+x - abs(-x)",
]
ON_POSITIVES = [
    *each("torch.{}(x)", "log log2 log10 log1p sqrt rsqrt reciprocal asin acos atanh logit"),
    "torch.acosh(1 + x)",
    "x.logit(0.25)",
    "x ** 0.5",
    "x ** -1.5",
]
PREDICATES = [
    *each("x.{}()", "isnan isinf isfinite isposinf isneginf signbit logical_not nan_to_num"),
    *each("x.{}()", "bool half bfloat16 float double"),
    "x.round(decimals=1)",
]
OF_TWO_FLOATS = [
    *each("x {} y", "+ - * / // %"),
    *each("torch.{}(x, y)", "minimum maximum min max fmin fmax fmod atan2 hypot logaddexp"),
    "torch.div(x, y, rounding_mode='trunc')",
    "torch.add(x, y, alpha=2)",
    "torch.sub(input=x, other=y, alpha=2)",
    "torch.clamp(x, min=y)",
    "torch.where(x > y, x, -1.0)",
    "torch.copysign(x, y)",
    "torch.xlogy(x, y.abs())",
    "(x.abs() + 1) ** y",
]
OF_TWO_INTEGERS = [
    *each("x {} y", "+ - * / // % & | ^ << >> < <= > >= == !="),
    *each("-7 {} y", "+ - * / // % & | ^ << >> < >="),
    *each("torch.{}(x, y)", "minimum maximum fmod logical_and logical_or logical_xor heaviside"),
    *each("x.{}()", "abs neg sign square floor bitwise_not exp byte char short int long"),
    "torch.div(x, y, rounding_mode='trunc')",
    "torch.div(x, y, rounding_mode='floor')",
    "x ** (y % 5)",
    "x ** 3",
    "x * 0.5",
    "x.clamp(-3, 2.5)",
    "x.clamp(y, y + 3)",
    "(x > 0) == (y > 0)",
    "(x > 0) + (y > 0)",
    "(x > 0) * y",
    "~(x > 0) ^ True",
    "torch.where(x > y, 1, 0)",
    "torch.where(x > y, 0.0, -math.inf)",
    "torch.where(x > y, x > 0, False)",
    "x.to(torch.float16).to('cpu').type_as(y)",
    "x.to(device=y.device, dtype=torch.int16)",
    "x.new_ones(()) + x.new_zeros((), dtype=torch.bool) + torch.full_like(y, 3)",
]
# m is a captured matrix, x a vector that depends on the position, and i an index from -3 to 2.
ON_VECTORS = [
    *each("x.{}()", "sum prod mean amax amin max min argmax argmin norm"),
    *each("(x > 0).{}(dim=-1)", "any all sum count_nonzero"),
    *each("x[{}]", "0 -1 i 1: ::2 None ...,None torch.tensor([2,0])"),
    *each("m[{}]", "i i,0 1,i i,i :,i ...,i i,1:3 i,None i%2+torch.arange(2)"),
    "m[i][i]",
    "(m * x)[[2, 0]]",
    "m[i, [3, -1]]",
    "m[i, 1:][i]",
    "(m[i] * x)[i]",
    "(m[i] + m)[i, i]",
    "(m * x)[None][:, torch.tensor([0, 1]), None, torch.tensor([3, 1])]",
    "(m * x)[torch.tensor([[0], [1]]), torch.tensor([3, 1])]",
    "torch.dot(x, m[i])",
    "m @ x",
    "x[:3] @ m",
    "(m * x) @ m.T",
    "F.linear(x, m, m[:, 0])",
    "F.embedding(i % 3, m, padding_idx=1)",
    "(m * x).sum(0, keepdim=True)",
    "(m * x).mean(dim=(0, 1))",
    "(m * x).max(dim=1).values",
    "(m * x).min(0)[1]",
    "torch.stack([x[0], x[0], x[1]]).amax()",
    "x.logsumexp(0)",
    "torch.linalg.norm(x - x)",
    "torch.linalg.vector_norm(x, 1)",
    "(m[i] == x[0].unsqueeze(-1)).any(dim=-1)",
    "torch.stack([x, m[0]], 1)",
    "torch.stack([x[0], x[2], x[1]])[i]",
    "torch.cat([x, m[i, :2]])",
    "x.view(2, 2).T.reshape(-1)[i]",
    "(m * x).transpose(0, 1).flatten()",
    "(m * x)[None].permute(2, 0, 1).squeeze()",
    "x[None].expand(3, -1)[i]",
    "x.unbind()[1] + sum(x) + x.size(0)",
    "m.index_select(0, i[None] % 3).select(1, 2)",
    "x.gather(0, i[None] % 3)",
    "torch.take(m, i)",
    "torch.lerp(x, m[0], 0.25)",
    "x.new_tensor([1, 2, 3, 4]) * x",
    "torch.isin(i, torch.tensor([-2, 1]))",
    "torch.bucketize(i, torch.tensor([-2, 0, 0, 1, 7]))",
    "torch.searchsorted(torch.tensor([-2, 0, 0, 1]), i, right=True)",
]
IN_NUMPY = [
    *each("np.{}(x)", "abs negative exp tanh floor sign square rint arctan isfinite logical_not"),
    *each("np.{}(x, y)", "minimum maximum mod fmod floor_divide equal greater hypot logical_and"),
    *each("np.{}(row)", "sum max min mean argmax any"),
    "np.where(x > y, x, -np.inf)",
    "np.clip(x, -1, 2)",
    "np.float64(2) * x + np.int32(3)",
    "np.arange(3.0) @ row",
    "np.dot(row, row)",
    "np.stack([x, y], axis=0).sum(axis=0)",
    "np.expand_dims(row, 0).transpose(1, 0)[2, 0]",
    "x.astype(np.int32)",
    "np.isin(y, [2, 5])",
    "np.isin(y, [])",
    "np.isin(1, row)",
    "np.isin([1, 2], row, invert=True).all()",
    "x * np.size(row)",
    "divmod(x, y)[1]",
]


def reading(source, **tables):
    """The function of k that evaluates `source` on entry k of each table."""
    code = compile(source, source, "eval")
    return lambda k: eval(code, NAMES | {name: table[k] for name, table in tables.items()})


def assert_agrees(source, **tables):
    count = len(next(iter(tables.values())))
    # Whole tables promote as their entries do, and are far quicker for PyTorch.
    expected = eval(source, NAMES | tables)
    actual = traced_values(reading(source, **tables), count)
    torch.testing.assert_close(actual, expected.expand(count), equal_nan=True)


def pairs(values, first, second=None):
    x, y = torch.cartesian_prod(torch.tensor(values), torch.tensor(values)).T
    return {"x": x.to(first), "y": y.to(second or first)}


@pytest.mark.parametrize("source", SMOOTH + ON_POSITIVES + PREDICATES)
def test_a_function_of_a_float(source):
    # PyTorch's own answers at infinity vary with the processor for these.
    values = EDGES[1:] if any(name in source for name in ("gelu", "sinc", "mish")) else FLOATS
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        assert_agrees(source, x=torch.tensor(values, dtype=dtype))


@pytest.mark.parametrize("source", SMOOTH + ON_POSITIVES)
def test_the_gradient_of_a_function_of_a_float(source):
    values = [0.1, 0.3, 0.6, 0.9] if source in ON_POSITIVES else [-2.2, -1, -0.5, 0, 0.5, 1, 1.5]
    x = torch.tensor(values, dtype=torch.float64, requires_grad=True)
    assert_same_gradients(reading(source, x=x), len(x), [x])


@pytest.mark.parametrize("source", OF_TWO_FLOATS)
def test_a_function_of_two_floats(source):
    assert_agrees(source, **pairs(FLOATS, torch.float32))
    if "//" not in source:  # PyTorch has no derivative for it.
        tables = pairs([-1.75, 0.5, 1.25], torch.float64)
        tables["y"] = tables["y"] + 0.125
        leaves = [table.requires_grad_() for table in tables.values()]
        assert_same_gradients(reading(source, **tables), 9, leaves)


@pytest.mark.parametrize("source", OF_TWO_INTEGERS)
def test_a_function_of_integers(source):
    for dtype in (torch.int8, torch.int32, torch.int64):
        assert_agrees(source, **pairs(INTEGERS, dtype))


@pytest.mark.parametrize("source", ON_VECTORS)
def test_an_operation_on_small_vectors(source):
    rows, m = (torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (6, 3))

    def function(k):
        return eval(source, NAMES, {"x": rows[k], "m": m, "i": k - 3})

    expected = eager_values(function, 6)
    torch.testing.assert_close(traced_values(function, 6), expected)
    if expected.requires_grad:
        assert_same_gradients(function, 6, [rows, m])


@pytest.mark.parametrize("source", IN_NUMPY)
def test_a_numpy_function(source):
    rows = np.random.default_rng(0).normal(size=(5, 3))
    arrays = {"x": np.array([-2.5, -1, 0, 0.5, 7]), "y": np.array([2.0, -1, 3, 5, -2]), "row": rows}
    expected = [reading(source, **arrays)(k) for k in range(5)]
    tables = {name: rapt.table(array) for name, array in arrays.items()}
    np.testing.assert_allclose(traced_values(reading(source, **tables), 5), expected, rtol=1e-14)


def test_types_promote_as_in_pytorch():
    for first, second in itertools.product(TYPES, TYPES):
        x, y = torch.tensor([[3, 100]]).to(first), torch.tensor([[7, 2]]).to(second)
        for source in ("x[0] + y[0]", "x * y[0]", "x[1] / y[1]", "x * 2", "x + 0.5", "True * x"):
            function = reading(source, x=x, y=y)
            torch.testing.assert_close(traced_values(function, 1), eager_values(function, 1))


def test_the_default_type_is_pytorchs():
    torch.set_default_dtype(torch.float64)
    try:
        assert_agrees("x / 3 + 0.1", x=torch.arange(5))
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_augmented_assignment_keeps_the_type():
    narrow = torch.tensor([100, -100], dtype=torch.int8)

    def function(k):
        total = narrow[k].clone()
        total += k + 100
        return total

    torch.testing.assert_close(traced_values(function, 2), eager_values(function, 2))
