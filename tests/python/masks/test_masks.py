"""`rapt.masks`: each one against its definition, written out pair by pair."""

import functools
import itertools
import pickle

import numpy as np
import pytest
import torch

import rapt
from rapt import masks
from support import accuracy
from support.calls import dense_call, run
from support.errors import assert_names

LENGTH = 77
GRID = (2, 2, LENGTH, LENGTH)
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(4, size=(2, LENGTH))
FLAGS = RANDOM.random((2, LENGTH)) < 0.1
PAIRS = RANDOM.random(GRID) < 0.5


@functools.cache
def box_around(p, grid, size):
    tokens = np.arange(np.prod(grid)).reshape(grid)
    if p >= tokens.size:
        return set()
    starts = np.clip(np.unravel_index(p, grid) - np.array(size) // 2, 0, np.subtract(grid, size))
    return set(tokens[tuple(map(slice, starts, starts + size))].flat)


def odd(b, h, p, j):
    return (p + j + h) % 2 == 1


# Each is made from arrays of one kind or another, and then defined on Python's integers.
CASES = {
    "causal": (lambda _: masks.causal(), lambda b, h, p, j: j <= p),
    "window": (lambda _: masks.window(3, 66), lambda b, h, p, j: p - 3 <= j <= p + 66),
    "open left": (lambda _: masks.window(None, 2), lambda b, h, p, j: j <= p + 2),
    "open right": (lambda _: masks.window(0, None), lambda b, h, p, j: j >= p),
    "open window": (lambda _: masks.window(None, None), lambda b, h, p, j: True),
    "huge window": (lambda _: masks.window(2**70, 2**63), lambda b, h, p, j: True),
    "prefix": (lambda _: masks.prefix(65), lambda b, h, p, j: j < 65),
    "prefixes": (lambda a: masks.prefix(a([0, 9])), lambda b, h, p, j: j < [0, 9][b]),
    "0-d prefix": (lambda a: masks.prefix(a(9)), lambda b, h, p, j: j < 9),
    "lengths": (lambda _: masks.padding([70, 3]), lambda b, h, p, j: j < [70, 3][b]),
    "shared length": (lambda a: masks.padding(a([5])), lambda b, h, p, j: j < 5),
    "key mask": (lambda a: masks.padding(a(FLAGS)), lambda b, h, p, j: FLAGS[b, j]),
    "0/1 keys": (lambda a: masks.padding(a(IDS % 2)), lambda b, h, p, j: IDS[b, j] % 2),
    "ids": (lambda a: masks.documents(a(IDS)), lambda b, h, p, j: IDS[b, p] == IDS[b, j]),
    "shared ids": (lambda a: masks.documents(a(IDS[1])), lambda b, h, p, j: IDS[1, p] == IDS[1, j]),
    "document lengths": (
        lambda a: masks.documents(lengths=a([15, 0, 62])),
        lambda b, h, p, j: (p < 15) == (j < 15),
    ),
    "chunks": (lambda _: masks.chunks(10), lambda b, h, p, j: p // 10 == j // 10),
    "block-causal": (lambda _: masks.chunks(8, left=None), lambda b, h, p, j: j // 8 <= p // 8),
    "nearby chunks": (
        lambda _: masks.chunks(8, left=2, right=1),
        lambda b, h, p, j: j // 8 - p // 8 in (-2, -1, 0, 1),
    ),
    "first tokens": (lambda _: masks.global_tokens(2), lambda b, h, p, j: p < 2 or j < 2),
    "flagged tokens": (
        lambda a: masks.global_tokens(a(FLAGS)),
        lambda b, h, p, j: FLAGS[b, p] or FLAGS[b, j],
    ),
    "neighbourhood": (
        lambda _: masks.neighbourhood((7, 11), 3),
        lambda b, h, p, j: j in box_around(p, (7, 11), (3, 3)),
    ),
    "even box in a smaller volume": (
        lambda _: masks.neighbourhood((3, 4, 6), (1, 4, 2)),
        lambda b, h, p, j: j in box_around(p, (3, 4, 6), (1, 4, 2)),
    ),
    "dense": (lambda a: masks.from_dense(a(PAIRS)), lambda b, h, p, j: PAIRS[b, h, p, j]),
    "dense row": (
        lambda a: masks.from_dense(a(PAIRS[:1, :, :1])),
        lambda b, h, p, j: PAIRS[0, h, 0, j],
    ),
    "blocks": (
        lambda a: masks.from_blocks(a(PAIRS[0, 0, :8, :3]), (10, 32)),
        lambda b, h, p, j: PAIRS[0, 0, p // 10, j // 32],
    ),
    "blocks by head": (
        lambda a: masks.from_blocks(a(PAIRS[:1, :, :5, :5]), 16),
        lambda b, h, p, j: PAIRS[0, h, p // 16, j // 16],
    ),
    "combination": (
        lambda _: ~(masks.window(9, 0) | masks.prefix(4)) & masks.causal() | masks.chunks(2),
        lambda b, h, p, j: 4 <= j < p - 9 or p // 2 == j // 2,
    ),
    "with functions": (
        lambda _: (odd & masks.causal()) | (lambda b, h, p, j: j == b),
        lambda b, h, p, j: (odd(b, h, p, j) and j <= p) or j == b,
    ),
    "with block masks": (
        lambda a: odd | ~rapt.block_mask(masks.documents(a(IDS)), LENGTH, LENGTH, batch=2),
        lambda b, h, p, j: odd(b, h, p, j) or IDS[b, p] != IDS[b, j],
    ),
}


def pairs_of(mask):
    return rapt.block_mask(mask, LENGTH, LENGTH, batch=2, heads=2).blocks(1) == 2


@pytest.mark.parametrize("name", CASES)
def test_a_mask_keeps_the_pairs_of_its_definition(name):
    make, keeps = CASES[name]
    pairs = itertools.product(*map(range, GRID))
    expected = np.array([keeps(*pair) for pair in pairs], bool).reshape(GRID)
    for kind in (np.array, torch.tensor):
        mask = make(kind)
        np.testing.assert_array_equal(pairs_of(mask), expected)
        np.testing.assert_array_equal(pairs_of(pickle.loads(pickle.dumps(mask))), expected)
        called = mask(*map(kind, np.ix_(*map(range, GRID))))
        np.testing.assert_array_equal(np.broadcast_to(called, GRID), expected)
        assert bool(mask(1, 1, 70, 9)) == expected[1, 1, 70, 9]


@pytest.mark.parametrize("lengths", [(5, 70), (70, 5)], ids=["fewer queries", "more queries"])
def test_the_masks_agree_with_the_options_of_attention(lengths):
    call = dense_call((2, 2, lengths[0], 8), (2, 2, lengths[1], 8))
    key_mask = torch.rand(2, lengths[1]) > 0.3
    for options, mask in [
        ({"causal": True}, masks.causal()),
        ({"window": (3, 2)}, masks.window(3, 2)),
        ({"key_mask": key_mask}, masks.padding(key_mask)),
    ]:
        accuracy.Expectation(call | options).check(run(call | {"mask": mask}))


@pytest.mark.parametrize(
    "mask",
    [
        masks.documents([0, 0, 1, 1]),
        masks.global_tokens([True, False, False, True]),
        masks.from_dense(PAIRS[0, 0, :4, :4]),
        masks.from_blocks(PAIRS[0, 0, :2, :2], 2),
    ],
    ids=repr,
)
def test_a_position_that_an_array_lacks_is_an_error_and_does_not_wrap(mask):
    call = dense_call((1, 1, 3, 4), (1, 1, 4, 4), mask=mask)
    run(call)
    for q_start in (-1, 2):
        with pytest.raises(rapt.TableIndexError):
            run(call | {"q_start": q_start})


def test_a_mask_reads_its_arrays_at_each_use():
    ids = np.zeros(LENGTH, int)
    mask = masks.documents(ids)
    assert pairs_of(mask).all()
    ids[:] = range(LENGTH)
    assert (pairs_of(mask) == np.eye(LENGTH)).all()


def test_thousands_of_masks_may_be_joined():
    mask = masks.prefix(0)
    for n in range(1200):
        mask |= masks.prefix(n % 7)
    assert (pairs_of(mask) == (np.arange(LENGTH) < 6)).all()


def test_a_mask_reads_as_it_was_written():
    mask = ~(masks.window(4, None) | odd) & masks.documents(IDS) & (lambda b, h, p, j: j > 0)
    assert repr(mask) == "~(window(4, None) | <odd>) & documents(<array (2, 77)>) & <lambda>"


VALUE, TYPE = rapt.ArgumentError, rapt.ArgumentTypeError
REFUSALS = {
    "negative side": (lambda: masks.window(-1, 0), VALUE, "left", -1, "None"),
    "float side": (lambda: masks.window(1, 2.0), TYPE, "right", "float"),
    "negative prefix": (lambda: masks.prefix(-2), VALUE, "length", -2),
    "negative prefixes": (lambda: masks.prefix(torch.tensor([1, -3])), VALUE, "length", -3),
    "float prefixes": (lambda: masks.prefix([1.5]), TYPE, "length", "float64"),
    "bool lengths": (lambda: masks.padding(FLAGS[0]), TYPE, "keys", "bool"),
    "token numbers for flags": (lambda: masks.padding(IDS), VALUE, "keys", "0 to 1"),
    "three axes of keys": (lambda: masks.padding(PAIRS[0]), VALUE, "keys", "(2, 77, 77)"),
    "no documents": (lambda: masks.documents(), TYPE, "ids", "lengths"),
    "ids and lengths": (lambda: masks.documents([0], lengths=[1]), TYPE, "ids", "lengths"),
    "float ids": (lambda: masks.documents(torch.zeros(3)), TYPE, "ids", "float32"),
    "ragged ids": (lambda: masks.documents([[0], [0, 1]]), VALUE, "ids"),
    "negative lengths": (lambda: masks.documents(lengths=[3, -1]), VALUE, "lengths", -1),
    "empty chunks": (lambda: masks.chunks(0), VALUE, "size", 0),
    "positions for flags": (lambda: masks.global_tokens([0, 5]), TYPE, "tokens", "bool"),
    "number for a grid": (lambda: masks.neighbourhood(8, 3), TYPE, "grid", "int"),
    "box past the grid": (lambda: masks.neighbourhood((8, 2), 3), VALUE, "size", "(8, 2)"),
    "box of other axes": (lambda: masks.neighbourhood((8, 8), (3,)), VALUE, "size", 2),
    "float pairs": (lambda: masks.from_dense(np.ones((2, 2))), TYPE, "array", "float64"),
    "three axes of pairs": (lambda: masks.from_dense(PAIRS[0]), VALUE, "array", "(2, 77, 77)"),
    "no array": (lambda: masks.from_dense(odd), TYPE, "array", "function"),
    "empty blocks": (lambda: masks.from_blocks(PAIRS, (4, 0)), VALUE, "size[1]", 0),
    "array on the right": (lambda: masks.causal() & PAIRS, TYPE, "from_dense"),
    "array on the left": (lambda: PAIRS | masks.causal(), TYPE, "from_dense"),
    "and for &": (lambda: masks.causal() and masks.prefix(1), TYPE, "&"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_argument_is_refused_at_once(name):
    make, error_type, *words = REFUSALS[name]
    with pytest.raises(error_type) as raised:
        make()
    assert_names(raised.value, *words)
