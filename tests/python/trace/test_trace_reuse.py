"""A trace is reused where that is safe, and never where the function's answer may have changed."""

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import math
import operator
import random
import textwrap
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

import rapt
from rapt._trace import eager, trace, trace_mask, trace_score
from support.processes import run_python

PLACES = torch.arange(4)
LIBRARIES = (collections, dataclasses, functools, itertools, math, operator, types, torch, rapt)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(trace, "_cache", {})
    monkeypatch.setattr(trace, "_cached_bytes", 0)


def program(source):
    """The globals of a program in which `t`, `u` and `a` are arrays."""
    space = {x.__name__: x for x in LIBRARIES} | {"np": np, "flex": flex, "masks": rapt.masks}
    space |= {"t": torch.tensor([1, 0, 3, 2]), "u": torch.tensor([2, 2, 0, 1]), "a": np.arange(4)}
    exec(textwrap.dedent(source), space)
    return space


def answers(function):
    """What a function of `j` gives for each place, by its trace."""
    traced = trace_score(lambda s, b, h, p, j: function(j))
    return traced(0.0, 0, 0, 0, PLACES.numpy()).tolist()


def meaning(function):
    return [float(function(j)) for j in PLACES.clone()]


def is_reused(function):
    answers(function)
    with mock.patch.object(eager, "trace", wraps=eager.trace) as tracing:
        answers(function)
    return not tracing.called


def assert_is_fresh(traced, function, is_mask, in_float64=False):
    fresh = eager.trace(function, "", is_mask, in_float64, None)
    assert traced.text == fresh.text
    for ours, theirs in zip(traced.tables, fresh.tables, strict=True):
        assert ours.dtype == theirs.dtype
        assert ours is theirs or ours.tolist() == theirs.tolist()


HOLDER = "class C:\n n = 1\n def m(self, j): return j + self.n\n __call__ = m\nc = C()\n"
CLOSURE = "def make(n): return lambda j: j * n\n"
# Each case defines `f`, and then changes its answers.
REUSED = [
    ("n = 1; f = lambda j: j + n", "n = 2"),
    ("n = 2**24 + 1; f = lambda j: (j + n) % 2", "n = float(n)"),
    ("n = 1; f = lambda j: (j > 0) + n + 0", "n = True"),
    ("n = 0.0; f = lambda j: (j + 1) / n", "n = -0.0"),
    ("n = np.float32(0); f = lambda j: (j + 1) / n", "n = -n"),
    ("n = None; f = lambda j: j if n is None else j + n", "n = 3"),
    ("n = 'a'; f = lambda j: j if n == 'a' else -j", "n = 'b'"),
    ("n = range(2); f = lambda j: sum(j * x for x in n)", "n = range(3)"),
    ("n = torch.int64; f = lambda j: (j / 2).to(n)", "n = torch.float32"),
    ("n = np.int64; f = lambda j: j + n(1.5)", "n = np.float32"),
    (CLOSURE + "f = make(1)", "f = make(2)"),
    (CLOSURE + "f = make(1)", "f.__closure__[0].cell_contents = 2"),
    ("f = lambda j, n=1: j + n", "f.__defaults__ = (2,)"),
    ("f = lambda j, *, n=1: j + n", "f.__kwdefaults__['n'] = 2"),
    ("f = lambda j: j + 1", "f.__code__ = (lambda j: j + 2).__code__"),
    ("n = 1; f = lambda j: j + n", "f = types.FunctionType(f.__code__, {'n': 2})"),
    ("f = lambda j: abs(j - 2)", "abs = lambda x: x"),
    ("g = torch.floor; f = lambda j: g(j / 2)", "g = torch.ceil"),
    ("f = lambda j: torch.floor(j / 2)", "torch = types.SimpleNamespace(floor=torch.ceil)"),
    ("n = 1; g = lambda j: j + n; f = lambda j: g(g(j))", "n = 2"),
    ("n = 1; f = lambda j: (lambda x: [x + n for _ in range(1)][0])(j)", "n = 2"),
    ("n = 1; f = lambda j, d=2: f(j + n, d - 1) if d else j", "n = 2"),
    ("f = lambda j: j + f.n; f.n = 1", "f.n = 2"),
    ("n = [1, [2]]; f = lambda j: j + n[1][-1]", "n[1].append(3)"),
    ("n = {'x': 1}; f = lambda j: j + n.get('y', 0)", "n['y'] = 2"),
    ("n = collections.namedtuple('N', 'x')(1); f = lambda j: j + n.x", "n = n._replace(x=2)"),
    ("m = types.ModuleType('m'); m.n = 1; f = lambda j: j + m.n", "m.n = 2"),
    ("f = functools.partial(lambda j, n: j + n, n=1)", "f.keywords['n'] = 2"),
    (HOLDER + "f = c", "c.n = 2"),
    (HOLDER + "f = c", "C.n = 2"),
    (HOLDER + "f = c", "C.__call__ = lambda self, j: -j"),
    (HOLDER + "f = c", "c.__class__ = type('D', (C,), {'n': 2})"),
    (HOLDER + "f = c.m", "c.n = 2"),
    (HOLDER + "f = lambda j: c.m(j)", "c.m = lambda j: -j"),
    (HOLDER + "f = lambda j: j + C.n", "C.n = 2"),
    (HOLDER + "f = lambda j: j + c.n", "C.n = property(lambda self: 5)"),
    (HOLDER + "f = lambda j: j if c else -j", "C.__bool__ = lambda self: False"),
    (HOLDER + "d = C(); f = lambda j: j if c == d else -j", "d = c"),
    (HOLDER + "c.d = C(); f = lambda j: j + c.d.n", "c.d.n = 2"),
    ("m = torch.nn.Module(); m.register_buffer('t', t); f = lambda j: m.t[j]", "m.t = u"),
    ("f = lambda j: t[j]", "t = u"),
    ("f = lambda j: t[j]", "t.data = u"),
    ("f = lambda j: t[j]", "t += 1"),
    ("f = lambda j: t[j] // 2 * 200", "t = t.to(torch.uint8) * 2"),
    ("f = lambda j: j + t.shape[0] + len(u)", "t.resize_(2)"),
    ("f = lambda j: t[j] - 2 * u[j]", "t, u = u, t"),
    ("f = lambda j: t[j] - 2 * u[j]", "u = t"),
    ("v = t; f = lambda j: t[j] - 2 * v[j]", "v = u"),
    ("n = torch.tensor(1); f = lambda j: j + n", "n.fill_(2)"),
    ("f = lambda j: rapt.table(a)[j]", "a = a[::-1]"),
    ("w = rapt.table(a); f = lambda j: w[j]", "a += 1"),
    ("m = masks.prefix(1); f = lambda j: 1 * m(0, 0, 0, j)", "m = masks.prefix(2)"),
    ("m = masks.prefix(1); f = lambda j: 1 * m(0, 0, 0, j)", "m = ~m"),
    (
        "n = 1; m = masks.causal() | (lambda b, h, p, j: j < n); f = lambda j: 1 * m(0, 0, 0, j)",
        "n = 3",
    ),
    (
        "n = 1; m = flex.and_masks(lambda b, h, p, j: j < n); f = lambda j: 1 * m(j, j, j, j)",
        "n = 3",
    ),
]
NOT_REUSED = [
    *[
        (f"n = torch.tensor(1); f = lambda j: {body}", "n.data.fill_(3)")
        for body in (
            "j + n.item()",
            "j + int(n)",
            "j if n == 1 else -j",
            "j + n * 2",
            "j + n.clone()",
            "j + math.floor(n)",
            "j + [0, 1, 2, 3][n]",
            "sum(j for _ in range(n))",
            "j + t[n]",
            "(t + j)[:n].sum()",
            "t[None][j * 0, :n].sum()",
            "j + float(np.asarray(n))",
        )
    ],
    *[
        (f"w = rapt.table(a); f = lambda j: {body}", "a += 1")
        for body in (
            "j + a[1]",
            "j + int(a.sum())",
            "j + w[1]",
            "j + int(np.sum(w))",
            "j + int(w.array[1])",
            "j + rapt.table(a)[1]",
            "j + int(sum(w))",
            "j + int(sum(a))",
            "j + int((len if a is None else sum)(a))",
            "j + len('%s' % (w,)) * int(w[0])",
            "rapt.table(a * 2)[j]",
        )
    ],
    ("c = a[:]; d = a[:]; f = lambda j: rapt.table(c)[j] - rapt.table(d)[j]", "d = a[::-1]"),
    ("n = [1, 2, 3, 4]; f = lambda j: rapt.table(n)[j]", "n[0] = 5"),
    ("m = masks.prefix(a[1:2]); f = lambda j: 1 * m(0, 0, 0, j)", "a += 1"),
    ("m = masks.documents(lengths=t); f = lambda j: 1 * m(0, 0, 0, j)", "t[0] = 2"),
    ("t.n = 1; f = lambda j: j + t.n", "t.n = 2"),
    ("t.max = 1; f = lambda j: j + t.max", "t.max = 2"),
    ("g = lambda: 0; g.size = 1; f = lambda j: j + [g][0].size", "g.size = 2"),
    ("m = (1, 2); n = m; f = lambda j: j if m is n else -j", "n = tuple([1, 2])"),
    ("m = (1, 2); n = m; f = lambda j: j if m is (n if m else None) else -j", "n = tuple([1, 2])"),
    ("class L(list):\n def __call__(self, j): return j + self[0]\nf = L([1])", "f[0] = 2"),
    ("n = 1; f = lambda j: j + globals()['n']", "n = 2"),
    ("n = 1; f = lambda j: j + eval('n')", "n = 2"),
    ("def f(j):\n try: return j + n\n except NameError: return j", "n = 2"),
    (HOLDER + "f = lambda j: j + getattr(c, 'n')", "c.n = 2"),
    (HOLDER + "f = lambda j: j + [c][0].n", "c.n = 2"),
    (HOLDER + "f = lambda j: (C if c is None else c).n + j + 0", "c.n = 2"),
    (HOLDER + "c.size = 1; f = lambda j: j + [c][0].size", "c.size = 2"),
    (HOLDER + "C.__len__ = lambda self: self.n; f = lambda j: j + len(c)", "c.n = 2"),
    (HOLDER + "C.__getattr__ = lambda self, _: self.n; f = lambda j: j + c.x", "c.n = 2"),
    (HOLDER + "f = lambda j: j + operator.attrgetter('n')(c)", "c.n = 2"),
    ("f = torch.nn.Identity()", "f.register_forward_hook(lambda m, x, y: -y)"),
    (
        "n = 1; f = functools.wraps(torch.abs)(lambda j: j + eval('n'))",
        "n = 2",
    ),
]


@pytest.mark.parametrize(("source", "change"), REUSED + NOT_REUSED)
def test_a_change_reaches_the_next_trace(source, change):
    space = program(source)
    assert is_reused(space["f"]) == ((source, change) in REUSED)
    before = answers(space["f"])
    assert before == meaning(space["f"])
    exec(change, space)
    for _ in range(2):
        assert before != answers(space["f"]) == meaning(space["f"])


@pytest.mark.parametrize(
    "source",
    [
        "n = 0\ndef f(j):\n global n; n += 1; return j + n",
        "def make(n):\n def f(j):\n  nonlocal n; n += 1; return j + n\n return f\nf = make(0)",
        "n = [0]\ndef f(j): n[0] += 1; return j + n[0]",
        "n = []\ndef f(j): n.append(0); return j + len(n)",
        "def f(j, n=[]): n += [0]; return j + len(n)",
        "def f(j): f.n += 1; return j + f.n\nf.n = 0",
        "n = itertools.count(1); f = lambda j: j + next(n)",
        "n = iter(range(1, 9)); f = lambda j: j + [*zip([0], n)][0][1]",
        "n = torch.tensor(0); f = lambda j: j + n.add_(1)",
        "n = np.array(0)\ndef f(j): m = n; m += 1; return j + n",
        "n = itertools.count(1)\nclass C: x = property(lambda _: next(n))\n"
        "c = C(); f = lambda j: j + c.x",
    ],
)
def test_a_function_with_a_side_effect_runs_once_at_each_call(source):
    function = program(source)["f"]
    assert [answers(function)[0] for _ in range(4)] == [1, 2, 3, 4]


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = [
    contextlib.nullcontext,
    torch.no_grad,
    torch.enable_grad,
    torch.inference_mode,
    functools.partial(torch.autocast, "cpu"),
    functools.partial(torch.device, "cpu"),
    functools.partial(default_dtype, torch.float64),
]


def test_a_trace_follows_pytorchs_modes():
    rows = torch.randn(4, 2, requires_grad=True)

    def score(s, b, h, p, j):
        return s + (rows[p] @ rows[j]).detach() * rows[j, 0] + j / 3

    for outer, inner, in_float64 in itertools.product(MODES, MODES, [False, True]):
        with outer(), inner():
            assert_is_fresh(trace_score(score, in_float64=in_float64), score, False, in_float64)


def test_functions_without_a_proof_do_not_keep_others_from_reuse():
    for source, change in NOT_REUSED + REUSED:
        space = program(source)
        assert is_reused(space["f"]) == ((source, change) in REUSED), source
        exec(change, space)
        answers(space["f"])


def test_a_reused_trace_has_the_same_string_and_the_new_tables():
    def make(ids):
        return lambda b, h, p, j: sum(ids[p] == ids[j + n] for n in range(100)) > 0

    tables = [torch.zeros(4), torch.ones(4)]
    first, second = (trace_mask(make(ids)) for ids in tables)
    assert first.text is second.text
    assert second.tables[0] is tables[1]


def test_a_trace_follows_the_device_and_the_kind_of_function():
    def function(*at):
        return at[0] > 0 if at[0].is_cuda else at[-1] > 0

    assert trace_mask(function).text != trace_mask(function, device=torch.device("cuda:0")).text
    with pytest.raises(rapt.ArgumentTypeError, match="expected a number"):
        trace_score(function)


def test_a_reused_trace_gives_each_tensor_its_gradient():
    q = torch.randn(1, 3, 2, 4)
    for needs_gradient in (False, True, True):
        slopes = torch.randn(2, requires_grad=needs_gradient)
        out = rapt.attention(q, q, q, score_mod=lambda s, b, h, p, j, x=slopes: s + x[h] * j)
        expected = rapt.attention(q, q, q, bias=slopes[None, :, None, None] * torch.arange(3))
        torch.testing.assert_close(out, expected)
        if needs_gradient:
            torch.testing.assert_close(
                *(torch.autograd.grad(x.sum(), slopes) for x in (out, expected))
            )


def test_the_cache_keeps_nothing_of_the_users_alive():
    space = program(HOLDER + "C.u = u; f = lambda j: c(j) + t[j] + c.u[j] + rapt.table(a)[j]")
    assert is_reused(space["f"])
    references = [weakref.ref(space[name]) for name in "tuacCf"]
    del space
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(trace, "_MOST_BYTES", 1 << 16)
    for n in range(200):
        assert answers(lambda j, n=n: j + n)[0] == n
    entries = [traces or {} for guards in trace._cache.values() for _, traces in guards]
    assert sum(map(len, entries)) <= 16


def test_threads_share_the_cache():
    def first(n):
        tensor = torch.full((4,), n // 5)
        return answers(lambda j: 5 * tensor[j] + n % 5)[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(first, [*range(20)] * 10)) == [*range(20)] * 10


TERMS = [
    "j",
    "n",
    "m",
    "t[j]",
    "u[j]",
    "w[j]",
    "c.n",
    "c(j)",
    "g(j)",
    "len(t)",
    "x[-1]",
    "t[0]",
    "int(u[1])",
    "(t*2)[j]",
    "a[1]",
]
CHANGES = [
    *[f"{name} = number" for name in ("n", "m", "c.n", "C.n", "x[0]")],
    *["t = u", "u = t.flip(0)", "t = t.float()", "u.data += 1", "a += 1", "x.append(number)"],
    *["t = torch.cat([t, t[:1]])", "w = rapt.table(a + 1)", "w = u", "c = C()", "m = t[1]"],
    *["g = lambda j, n=number: j * n", "g = c.m", "g = torch.neg"],
]


@pytest.mark.parametrize("seed", range(20))
def test_every_trace_of_a_changing_program_equals_a_fresh_one(seed):
    draw = random.Random(seed)

    def expression(depth):
        if depth == 0:
            return draw.choice(TERMS)
        form = draw.choice(
            ["({} + {})", "({} * {})", "({} if n else {})", "torch.where(j > {}, j, {})"]
        )
        return form.format(expression(depth - 1), expression(draw.randrange(depth)))

    space = program(HOLDER + "n = m = 1; x = [1]; w = rapt.table(a); g = abs")
    functions = [eval(f"lambda s, b, h, p, j: s + {expression(2)}", space) for _ in range(4)]
    for _ in range(25):
        space["number"] = draw.choice([0, 1, 2, 0.0, -0.0, 1.0, True, np.int64(1)])
        exec(draw.choice(CHANGES), space)
        with draw.choice(MODES)():
            for function in functions:
                assert_is_fresh(trace_score(function), function, False)


def test_a_trace_from_before_pytorch_was_imported():
    run_python("""
        from rapt._trace import trace_mask
        mask = lambda b, h, p, j: j < (1 if j.dtype == "int64" else 2)
        assert not trace_mask(mask)(0, 0, 0, 1)
        import torch
        assert trace_mask(mask)(0, 0, 0, 1)
    """)
