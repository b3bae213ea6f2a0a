"""Each stated limit is refused before any work. Most of these calls could never have finished."""

import functools

import numpy as np
import pytest

import rapt
from support.errors import assert_names

ENDLESS = 2**40


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


def attend(dim=8, value_dim=8, batch=(), **options):
    q, k = ones(*batch, 64, 1, dim), ones(*batch, ENDLESS, 1, dim)
    return rapt.attention(q, k, ones(*batch, ENDLESS, 1, value_dim), **options)


def noise(b, h, p, j):
    return (p * j + h) % 1009 < 500


def endless_function(score, b, h, p, j):
    while True:
        score = score * 3 + 1


def many_tables(score, b, h, p, j):
    return functools.reduce(lambda s, _: s + rapt.table(np.ones(1))[h], range(1025), score)


def huge_table(b, h, p, j):
    return (
        rapt.table(np.lib.stride_tricks.as_strided(np.ones(2**20), (2**19,) * 2, (8, 8)))[p, j] > 0
    )


LIMITS = {
    "key channels": (lambda: attend(dim=1025), 1024),
    "value channels": (lambda: attend(value_dim=1025), 1024),
    "axes": (lambda: attend(batch=(1,) * 10), 12),
    "biases": (lambda: attend(bias=[ones(1, 1)] * 9), 8),
    "position": (lambda: attend(q_start=2**56 + 1), "2^56"),
    "softcap": (lambda: attend(softcap=2e30), "softcap"),
    "operations": (lambda: attend(score_mod=endless_function), 65536),
    "tables": (lambda: attend(score_mod=many_tables), 1024),
    "mask's length": (lambda: rapt.block_mask(noise, 2**36 + 1, 64), 2**36),
    "call's mask": (lambda: attend(mask=noise), 2**36),
    "mask's lines": (lambda: rapt.block_mask(noise, 2**20, 2**20, heads=1025), 2**25),
    "mask's table": (lambda: rapt.block_mask(huge_table, 2**19, 2**19), 2**36),
    "threads": (lambda: rapt.set_num_threads(4097), 4096),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_call_past_a_limit_is_refused_at_once(name):
    call, word = LIMITS[name]
    with pytest.raises(rapt.ArgumentError) as raised:
        call()
    assert_names(raised.value, word)


@pytest.mark.parametrize("entry", ["attention", "weights"])
def test_a_result_that_no_machine_could_hold_is_refused_at_once(entry):
    x = ones(2**50 if entry == "attention" else 2**27, 1, 8)
    with pytest.raises(rapt.OutOfMemoryError):
        rapt.attention(x, x, x) if entry == "attention" else rapt.weights(x, x)
