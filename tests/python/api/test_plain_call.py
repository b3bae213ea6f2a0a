"""A call with few options takes a shorter way to C++, which must not show."""

import inspect
import math

import pytest
import torch

import rapt
from rapt._torch import route

Q, K, V = torch.randn(3, 2, 5, 5, 8, generator=torch.Generator().manual_seed(0))


def outcome(**options):
    try:
        return rapt.attention(Q, K, V, **options).tolist()
    except rapt.Error as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "bhsd", "causal": True},
        {"causal": True, "q_start": -2, "scale": 0.5},
        {"causal": 1, "scale": 2},
        {"causal": True, "q_start": [1, 2]},
        {"causal": True, "q_start": True},
        {"q_start": 2**62},
        {"q_start": -(2**70)},
        {"scale": math.nan},
        {"layout": "sbhd"},
        {"dropout": False},
    ],
    ids=str,
)
def test_it_gives_what_the_general_way_gives(monkeypatch, options):
    short = outcome(**options)
    monkeypatch.setattr(route, "attend_plainly", lambda *_: None)
    assert short == outcome(**options)


def test_no_other_option_takes_it(monkeypatch):
    monkeypatch.setattr(route, "attend_plainly", lambda *_: "short")
    assert rapt.attention(Q, K, V) == "short"
    others = set(inspect.signature(rapt.attention).parameters)
    others -= {"q", "k", "v", "layout", "causal", "q_start", "scale"}
    for name in others:
        with pytest.raises(rapt.Error):
            rapt.attention(Q, K, V, **{name: object()})
