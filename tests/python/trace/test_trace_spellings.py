"""Score functions mean what they mean in PyTorch's own flex_attention, however they are spelled."""

import functools
import math  # noqa: F401 (spellings)

import numpy as np  # noqa: F401 (spellings)
import pytest
import torch
import torch.nn.functional as F  # noqa: F401 (spellings)
from torch.nn.attention import flex_attention as flex

import rapt
from rapt._trace import trace_score
from support.graphs import compiled
from support.processes import run_python
from support.tracing import assert_same_gradients, eager_values, traced_values

LENGTH = 6


@functools.singledispatch
def halved(x):
    return x


halved.register(torch.Tensor, lambda x: x // 2)


def clear(x, where):
    x *= ~where


# In these, x and y are the rows of `at` for the query and the key, m is a matrix, and d is i - j.
# The last statement gives what is added to the score.
TYPE_TESTS = """
i // 4 if isinstance(i, torch.Tensor) else j
i // 4 if torch.is_tensor(i) else j
j * isinstance(x + s, torch.Tensor)
j * isinstance(i, (int, float))
j * isinstance(i, np.ndarray)
j * isinstance(x.shape, torch.Size)
j * (i.dtype == torch.int64)
j * torch.is_floating_point(s)
j * s.is_complex()
j * (s.device.type == "cpu") * (not s.is_cuda)
j * (s.layout == torch.strided)
j * (d.type() == "torch.LongTensor")
j * torch.finfo(s.dtype).eps + j * s.element_size()
j * len(x) + j * x.shape.numel()
halved(j)
d.to(torch.result_type(d, 0.5)) / 2
""".strip().splitlines()
CONVERSIONS = """
d.type(torch.float32) / 3
d.type(torch.DoubleTensor) / 3
(3 * s).type("torch.LongTensor")
d.type(dtype=s.dtype) / 3
torch.as_tensor(d)
torch.as_tensor(d, dtype=torch.float64) / 3
torch.as_tensor(3 * s, dtype=torch.int32, device=s.device)
torch.as_tensor(0.5) * d
d.to(s, copy=True) / 3
s.new_empty(()).fill_(2) * j
""".strip().splitlines()
IN_PLACE = """
d.abs().clamp_(max=4)
d.float().mul_(0.5).add_(1).tanh_()
(s * 2).clip_(-1, 1).square_()
(s + 1).masked_fill_(i < j, -2.0)
(s + 1).abs_().neg_().exp_()
(x * y).abs_().cumsum_(0)
torch.relu_(s * 2)
F.relu(s * 2, inplace=True)
a = s * 2; F.leaky_relu(a, 0.1, inplace=True); a
a = s * 2; c = a; c += j; a
a = s * 2; c = a.clone(); c += j; a
a = s * 2; c = a + 0; a += j; c
a = s * 2; clear(a, i < j); a
a = d + 0; c = a.long(); c //= 2; a
a = d + 0; c = a.int(); c //= 2; a
a = d + 0; c = a.to(torch.int64, copy=True); c //= 2; a
a = d + 0; c = torch.as_tensor(a); c //= 2; a
a = d + 0; c = a.contiguous(); c //= 2; a
a = d + 0; c = a.detach(); c *= 2; a
a = d + 0; c = a[None]; c *= 2; a
a = d + 0; c = a.view(1, 1); a *= 2; c
a = d + 0; a.unsqueeze_(0); torch.cat([a, a * a])
a = i >= j; c = a; c &= j < 3; a.float()
a = i >= j; c = a; c |= j == 5; c ^= i == 0; a.float()
a = i >= j; a.logical_and_(j < 3); a.float()
a = x * y; a[0] = s; a
a = x * y; a[1:] *= 2; a
a = x * y; a[-1:].zero_(); a
a = x * y; c = a[:2]; a.neg_(); c
a = x * y; c = a.view(2, 2).T; c[0] += 1; a
a = x * y; a[1:3][1] += s; a[j % 4]
a = (x * y).detach(); p, q = a.chunk(2); p.mul_(q); a
a = (x * y).detach(); p, *_ = a.unbind(); p.exp_(); a
a = x * y; a.narrow(0, 1, 2).copy_(s); a
a = torch.outer(x, y); a.diagonal().zero_(); a
a = x * y; c = a[torch.tensor([0, 1])]; c += 1; a
a = x * y; a[torch.tensor([0, 2])] = 3.0; a
s += j; s
a = s; s *= 2; a
""".strip().splitlines()
ON_VECTORS = """
torch.einsum("d,d->", x, y)
torch.einsum("d,de,e->", x, m, y)
torch.einsum("i,j->ij", x, y)
torch.einsum("ii->i", m * s)
torch.einsum("...d,...d->...", m * x, m * y)
F.cosine_similarity(x, y, dim=0)
torch.cosine_similarity(x[None], y[None])
torch.nn.CosineSimilarity(dim=-1)(x, m * y)
torch.cdist(x[None], y[None])
torch.cdist(x[None], m * y, p=1)
torch.cdist(x[None], y[None], p=3)
torch.dist(x, y + 1)
F.pairwise_distance(x, y)
F.normalize(x, dim=0) @ F.normalize(y, dim=0)
F.normalize(x + y, p=1, dim=-1)
torch.softmax(x * y, 0)
(x * s).softmax(-1)[j % 4]
F.softmax(x - y, dim=0, dtype=torch.float64)
F.log_softmax(x * y, 0)
F.softmin(x * y, 0)
F.one_hot(j % 4, 4) * x
F.one_hot(d.abs(), 6)[2]
(x * y).cumsum(0)
torch.cumsum(x > y, -1)
(x * y).cumsum(0)[j % 4]
(x * y).cumprod(0)
x.roll(1) * y
torch.roll(x * y, -1, 0)[i % 4]
(m * y).roll((1, 2), (0, 1))
x.flip(0) * y
torch.flip(m * y, [0, 1])[i % 4]
(m * y).fliplr() + (m * x).flipud()
(m * y).rot90()
torch.isclose(x[0], y[0]).float()
torch.isclose(x, y, atol=0.5).sum()
d.isclose(torch.tensor(1)).float()
torch.outer(x, y).trace()
torch.inner(x, y)
torch.tensordot(x, y, 1)
torch.kron(x[:2], y[:2])
torch.linalg.cross(x[:3], y[:3])
torch.addmv(x, m, y)
torch.addmm(m, m * x, m * y, beta=0.5)
torch.bmm((m * x)[None], (m * y)[None])
(m * y).tril() + (m * x).triu(1)
torch.diag(x * y)
(m * y).diag()
(m * y).mT[0]
(m * y).movedim(0, 1)[1]
(x * y).unflatten(0, (2, 2))[1]
(x * y).unfold(0, 2, 1)
(x * y).split(3)[0]
(x * y).tensor_split(3)[1]
(x * y).repeat(2)
(x * y).tile(2, 1)
(x * y).repeat_interleave(2)
torch.diff(x * y)
torch.hstack([x, y])
torch.vstack([x, y])[1]
torch.atleast_1d(s)
torch.broadcast_tensors(s, y)[0]
F.pad(x * y, (1, 2), value=0.5)
F.pad(m * y, (-1, 1, 1, 0))
(x * y).var()
(m * y).std(0, correction=0)
torch.var_mean(x * y)[0]
(x * y).nansum()
torch.aminmax((x * y).detach()).max
(x - y + 1).norm(p=3)
torch.linalg.vector_norm(x * y, -math.inf)
torch.linalg.matrix_norm(m * y)
torch.norm(m * y, p=1)
F.layer_norm(x * y, (4,), m[0], m[1])
F.rms_norm(x * y, (4,), eps=1e-6)
F.glu(x * y)
F.mse_loss(x * y, x - y)
F.l1_loss(x, y + 1)
F.smooth_l1_loss(x * y, x - y)
(x * y).sort().values
(x * y).argsort(descending=True)
(x * y).topk(2).values
torch.take_along_dim(x * y, (j % 4)[None], 0)
(x * y).scatter(0, (j % 4)[None], 2.0)
(x * y).scatter_add(0, torch.stack([i, j]) % 4, y[:2])
(x * y).index_fill(0, torch.tensor([1]), 2.0)
torch.embedding(m, j % 4)
""".strip().splitlines()
ON_SCALARS = """
torch.rsub(s, j)
torch.float_power(s.abs() + 1, 1.5)
torch.ldexp(s, d)
torch.logaddexp2(s, x[0])
torch.special.ndtr(s)
torch.special.xlog1py(s, j)
torch.special.entr(s.abs())
F.prelu(s, m[0, :1])
F.hardtanh(s, -0.5, 0.25)
torch.isreal(s) * j
s.conj()
""".strip().splitlines()
SPELLINGS = TYPE_TESTS + CONVERSIONS + IN_PLACE + ON_VECTORS + ON_SCALARS


def score_function(source, at, m):
    *statements, last = source.split("; ")
    body = ["x, y, d = at[i], at[j], i - j", *statements, f"added = ({last}).reshape(-1)"]
    weighted = "s + (added * torch.linspace(0.5, 1.5, added.shape[0])).sum()"
    function = f"def score_mod(s, b, h, i, j): {'; '.join(body)}; return {weighted}"
    exec(f"def closure(at, m):\n    {function}\n    return score_mod", globals(), found := {})
    return found["closure"](at, m)


def draw_inputs():
    """q, k and v, then the tables `at` and `m`."""
    shapes = [*[(1, 1, LENGTH, 4)] * 3, (LENGTH, 4), (4, 4)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def on_rapt(q, k, v, score_mod):
    return rapt.attention(q, k, v, layout="bhsd", score_mod=score_mod)


def pair_by_pair(q, k, v, score_mod):
    scores, places, zero = (q @ k.mT)[0, 0] / 2, torch.arange(LENGTH), torch.tensor(0)
    changed = [score_mod(scores[i, j].clone(), zero, zero, i, j) for i in places for j in places]
    return torch.stack(changed).view(LENGTH, LENGTH).softmax(-1) @ v


def results(attend, inputs, score_mod):
    out = attend(*inputs[:3], score_mod)
    return out, torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True)


@pytest.mark.parametrize("source", SPELLINGS)
def test_a_spelling_has_the_values_and_gradients_that_it_has_on_tensors(source):
    inputs = draw_inputs()
    score_mod = score_function(source, *inputs[3:])
    torch.testing.assert_close(
        *(results(attend, inputs, score_mod) for attend in (on_rapt, pair_by_pair)),
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("source", SPELLINGS)
@torch.no_grad()
def test_a_spelling_hides_what_it_hides_in_pytorchs_flex(source):
    function = score_function(source, *(x.detach() for x in draw_inputs()[3:]))

    def mask(b, h, i, j):
        return function((i * 0.37 - j * 0.23).double(), b, h, i, j).mul(7.3).sin() > 0.01

    expected = flex.create_mask(mask, 1, 1, LENGTH, LENGTH, "cpu")[0, 0]
    zeros = torch.zeros(LENGTH, 1, 4)
    assert torch.equal(rapt.weights(zeros, zeros, mask=mask)[0] > 0, expected)


COMPILED = [
    "a = x * y; a[1:] *= 2; c = a; c += d.abs().clamp_(max=4); s *= 2; a * torch.is_tensor(i)",
    'torch.einsum("d,d->", x, y) + F.normalize(x, dim=0).roll(1)[j % 4] + (x * y).cumsum(0)[i % 4]',
    "(torch.tensor([i, j]) - torch.as_tensor([1, 2])).abs().amax()",
    "torch.as_tensor(d, dtype=s.dtype) * F.cosine_similarity(x, m, dim=-1).softmax(0)",
]


@pytest.mark.parametrize("source", COMPILED)
def test_spellings_in_a_graph(source):
    torch.compiler.reset()
    inputs = draw_inputs()
    score_mod = score_function(source, *inputs[3:])
    torch.testing.assert_close(
        *(results(attend, inputs, score_mod) for attend in (compiled(on_rapt), on_rapt))
    )


def test_a_decomposition_leaves_the_lengths_of_a_graph_free():
    def attend(x, at):
        def score_mod(s, b, h, i, j):
            return s + torch.einsum("d,d->", at[i].softmax(0), at[j].flip(0))

        return rapt.attention(x, x, x, score_mod=score_mod)

    torch.compiler.reset()
    fast = compiled(attend, dynamic=True)
    for step, length in enumerate((7, 11)):
        x, at = torch.randn(1, length, 2, 4), torch.randn(length, 3)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert torch.equal(fast(x, at), attend(x, at))


@pytest.mark.parametrize("strict", [True, False])
def test_a_decomposition_is_exported(strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, at, m):
            return on_rapt(q, k, v, lambda s, b, h, i, j: s + at[i].roll(1).cumsum(0)[j % 4])

    inputs = tuple(x.detach() for x in draw_inputs())
    exported = torch.export.export(Model(), inputs, strict=strict).module()
    assert torch.equal(exported(*inputs), Model()(*inputs))


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, functools.partial(torch.autocast, "cpu")], ids=["infer", "cast"]
)
def test_a_mode_changes_no_decomposition(mode):
    q, k, v, at, m = (x.detach() for x in draw_inputs())
    score_mod = score_function(COMPILED[1], at.float(), m)
    expected = on_rapt(q, k, v, score_mod)
    with mode():
        torch.testing.assert_close(on_rapt(q, k, v, score_mod), expected)


def test_a_decomposition_under_torch_func():
    def loss(attend, at):
        return attend(q, k, v, score_function(COMPILED[1], at, m)).square().sum()

    q, k, v, at, m = (x.detach() for x in draw_inputs())
    torch.testing.assert_close(
        torch.func.grad(functools.partial(loss, on_rapt))(at),
        torch.autograd.grad(loss(pair_by_pair, at.requires_grad_()), at)[0],
    )


def unseen_change(row):
    with torch.no_grad():
        row.clamp_(max=0.25)
    return row


def change_through_data(row):
    row.data[1] += 2
    return row


def sum_first_read_without_gradients(row):
    sums = (row * row[:, None]).sum(0)
    with torch.no_grad():
        first = sums[0].sin()
    return first * sums


def store_at_a_traced_place(row):
    row[row.argmax()] = row[0] * 3
    return row


def store_where_negative(row):
    row[row < 0] = 0.5
    return row


def times_a_list(row):
    return row[:3] * torch.tensor([[row[0], 0.5, 2]]) * torch.as_tensor((row[1] > 0, 2, 3))


def write_to_out(row):
    signs = torch.zeros_like(row[:2], dtype=torch.bool)
    torch.gt(row[:2], row[2:], out=signs)
    return row[:2] * signs


@pytest.mark.parametrize(
    "change",
    [
        unseen_change,
        change_through_data,
        sum_first_read_without_gradients,
        store_at_a_traced_place,
        store_where_negative,
        times_a_list,
        write_to_out,
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_what_vmap_or_autograd_does_not_follow(change):
    rows = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)

    def function(k):
        return change(rows[k] * 2).square()

    torch.testing.assert_close(traced_values(function, 5), eager_values(function, 5))
    assert_same_gradients(function, 5, [rows])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("a = torch.zeros(()); a += s; a", "not computed from one"),
        ("m[0, j % 4] = s; s", "not computed from one"),
        ("m.type_as(s).add_(s)", "not computed from one"),
        ("a = m * y; a.T.reshape(-1).zero_(); a", "may share memory"),
        ("a = m * y; c = a.T.contiguous(); a += 1; c", "may share memory"),
        ("s.expand(2).add_(1)", "share memory"),
        ("d.div_(2)", "written in place"),
        ("x[x > 0]", "length would vary"),
        ("x.nonzero()", "nonzero"),
        ("x.as_strided((2,), (2,))", "as_strided"),
        ("s.view(torch.int64)", "view"),
        ("torch.rand_like(s)", "random"),
        ("F.gumbel_softmax(x)", "random"),
        ("s * torch.equal(x, y)", "equal"),
        ("torch.fft.fft(x).abs()", "fft"),
        ("s if i > j else -s", "Python bool"),
        ("s * (1, 2)[h]", "Python integer"),
        ("s * s.item()", "Python number"),
        ("(torch.zeros(1).expand(10**6) * s).sum()", "65536 operations"),
    ],
)
def test_what_has_no_traced_meaning_is_unsupported(source, words):
    with pytest.raises(rapt.UnsupportedError, match=words):
        trace_score(score_function(source, *draw_inputs()[3:]), in_float64=True)


def test_changes_in_place_need_no_pytorch():
    run_python("""
        import sys, numpy as np, rapt

        def mask(b, h, i, j):
            keep = alias = i >= j
            alias &= j > 0
            np.logical_or(keep, i == 0, out=keep)
            return keep

        x = np.zeros((3, 1, 2), np.float32)
        seen = rapt.weights(x, x, mask=mask)[0] > 0
        assert seen.tolist() == [[1, 1, 1], [0, 1, 0], [0, 1, 1]], seen
        assert "torch" not in sys.modules
    """)
