"""Random Python expressions, traced and evaluated, give the same bits as in eager PyTorch.

They use the operations that are exact or correctly rounded, so no tolerance can hide a fault.
"""

import math
import random
import re

import pytest
import torch

from support.tracing import traced_values

POINTS = 64
INTEGER_TYPES = ["uint8", "int8", "int16", "int32", "int64"]
FLOAT_TYPES = ["float16", "bfloat16", "float32", "float64"]
SMALL = ["0", "1", "2", "3", "7", "100"]


def draw_tables(rng):
    tables = {"bool": torch.tensor([rng.random() < 0.5 for _ in range(POINTS)])}
    for name in INTEGER_TYPES:
        limits = torch.iinfo(getattr(torch, name))
        low, high = limits.min, limits.max
        ranges = [(low, low + 1), (high - 1, high), (low, high), *[(max(low, -9), 9)] * 3]
        values = [rng.randint(*rng.choice(ranges)) for _ in range(POINTS)]
        tables[name] = torch.tensor(values, dtype=getattr(torch, name))
    for name in FLOAT_TYPES:
        rare = [0.0, 0.5, -2.5, 6e4, math.inf, -math.inf, math.nan]
        values = [
            rng.choice(rare) if rng.random() < 0.2 else rng.gauss(0, 9) for _ in range(POINTS)
        ]
        tables[name] = torch.tensor(values, dtype=getattr(torch, name))
    return tables


def divisor(x):
    """PyTorch raises for 0, and its process dies on the lowest integer over -1."""
    return torch.where((x == 0) | (x + 1 == 0), 3, x)


def in_range(x):
    """C++ leaves the conversion of any other float to an integer undefined."""
    return x.nan_to_num(0.0, 1.0, 2.0).clamp(-100, 100)


# In these, B, I and F stand for a bool, an integer and a float, N for either number, and c for a
# small Python integer.
FORMS = {
    "B": [
        *(f"(N {op} N)" for op in ("<", "<=", ">", ">=", "==", "!=")),
        *(f"(B {op} B)" for op in ("&", "|", "^", "==", "*", "+")),
        *("(~B)", "(N > c)", "N.bool()", "torch.logical_or(N, B)", "torch.where(B, B, False)"),
    ],
    "I": [
        *(f"(I {op} I)" for op in ("+", "-", "*", "&", "|", "^")),
        *(f"(I {op} divisor(I))" for op in ("//", "%")),
        *(f"(I {op} (I % 70))" for op in ("<<", ">>")),
        *(f"(I {op} c)" for op in ("+", "-", "*", "&")),
        *("(c - I)", "(-I)", "(~I)", "abs(I)", "(I ** 3)", "(I * B)", "I.sign()", "(I // 7)"),
        *("(I.long() * -3037000500)", "(I.long() % -5)", "I.clamp(c, 50)", "torch.where(B, I, I)"),
        *("torch.minimum(I, I)", "torch.maximum(I, I)", "torch.fmod(I, divisor(I))"),
        "torch.div(I, divisor(I), rounding_mode='trunc')",
        *(f"{x}.to(torch.{name})" for name in INTEGER_TYPES for x in ("I", "B")),
        "in_range(F).int()",
        f"int32[I.long() % {2 * POINTS} - {POINTS}]",
    ],
    "F": [
        *(f"(F {op} N)" for op in ("+", "-", "*", "/")),
        *("(I / I)", "(I * 0.1)", "(F * 0.3)", "(F / 7)", "(F + 0.5)", "(c - F)", "(-F)", "abs(F)"),
        *("F.floor()", "F.ceil()", "F.round()", "F.trunc()", "F.relu()", "F.clamp(-2, c)"),
        *("torch.minimum(F, N)", "torch.maximum(N, F)", "torch.where(B, F, N)"),
        *("torch.where(B, F, -0.1)", "(in_range(F).double() // 0.75)", "(in_range(F) % -1.5)"),
        *(f"N.to(torch.{name})" for name in FLOAT_TYPES),
        f"float16[I.long() % {POINTS}]",
    ],
}
LEAVES = {
    "B": ["bool[k]"],
    "I": ["k", "(k - 40)", *(f"{name}[k]" for name in INTEGER_TYPES)],
    "F": [f"{name}[k]" for name in FLOAT_TYPES],
}


def draw_source(rng, kind, depth):
    if kind == "c":
        return rng.choice(SMALL)
    kind = rng.choice("IF") if kind == "N" else kind
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(LEAVES[kind])
    form = rng.choice(FORMS[kind])
    return re.sub(r"\b[BIFNc]\b", lambda slot: draw_source(rng, slot[0], depth - 1), form)


@pytest.mark.parametrize("seed", range(20))
def test_random_expressions_agree_with_pytorch(seed):
    rng = random.Random(seed)
    names = {"torch": torch, "divisor": divisor, "in_range": in_range, **draw_tables(rng)}
    for _ in range(50):
        source = draw_source(rng, rng.choice("BIF"), rng.randint(1, 4))
        function = eval(f"lambda k: {source}", names)
        torch.testing.assert_close(
            traced_values(function, POINTS),
            function(torch.arange(POINTS)),
            rtol=0,
            atol=0,
            equal_nan=True,
            msg=lambda message, source=source: f"{source}\n{message}",
        )
