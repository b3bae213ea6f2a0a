"""Pickles of a PagedCache and its steps: those that Rapt 0.1.0 made, and today's.

Each fixture has a cache of 8 pages of 4 slots, whose sequences hold TOKENS. Sequence 1 has been
freed, which ended the step "stale", and 2 and 3 are forks of 0. The step "open" has written the
first of the two layers of sequence 4.
"""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import rapt

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = ["numpy.pickle", "numpy.pt", "torch.pickle", "torch.pt"]
TOKENS = {0: [*range(6)], 2: [*range(5)], 3: [*range(6), 20], 4: [30, 31, 32]}


def load(name):
    path = FIXTURES / f"paged_cache_{name}"
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


def keys_and_values(tokens, layer):
    """They are exact in each fixture's type, under its scales."""
    x = np.add.outer(np.array(tokens) + layer / 2, np.arange(8)).reshape(-1, 2, 4)
    return [np.float32(np.round(32 * wave(x)) / 32) for wave in (np.sin, np.cos)]


def check_whole(saved, name):
    wrap = torch.from_numpy if name.startswith("torch") else np.asarray
    cache, step = saved["cache"], saved["open"]
    assert cache.free_pages == 4
    assert {sequence: cache.length(sequence) for sequence in TOKENS} == {0: 6, 2: 5, 3: 7, 4: 3}
    with pytest.raises(rapt.ArgumentError, match="freed"):
        cache.length(1)
    with pytest.raises(rapt.ArgumentError, match="stale"):
        saved["stale"].attend(0, wrap(np.ones((5, 2, 4), np.float32)))
    assert saved["stale"].positions.tolist() == [*range(5)]
    with pytest.raises(rapt.ArgumentError, match="layer 0 has been written"):
        step.write(0, *map(wrap, keys_and_values(TOKENS[4], 0)))
    step.write(1, *map(wrap, keys_and_values(TOKENS[4], 1)))

    step = cache.reserve(dict.fromkeys(TOKENS, 1))
    q = np.random.default_rng(0).standard_normal((len(TOKENS), 2, 4), np.float32)
    for layer in range(2):
        step.write(layer, *map(wrap, keys_and_values([40 + s for s in TOKENS], layer)))
        out = step.attend(layer, wrap(q))
        for n, (sequence, tokens) in enumerate(TOKENS.items()):
            k, v = keys_and_values([*tokens, 40 + sequence], layer)
            weights = np.exp(np.einsum("hd,jhd->jh", q[n], k, dtype=np.float64) / 2)
            expected = np.einsum("jh,jhd->hd", weights / weights.sum(0), v)
            np.testing.assert_allclose(out[n].tolist(), expected, atol=1e-6)
    assert cache.add() == 5
    for sequence in TOKENS:
        cache.free(sequence)
    assert cache.free_pages == 8


class PublicNamesOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("rapt."), (module, name)
        return super().find_class(module, name)


def through_pickle(value):
    return PublicNamesOnly(io.BytesIO(pickle.dumps(value))).load()


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", NAMES)
def test_a_released_pickle_loads_whole(name):
    check_whole(load(name), name)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("duplicate", [through_pickle, through_torch, copy.deepcopy])
def test_a_new_pickle_loads_whole_and_apart_from_its_original(name, duplicate):
    saved = load(name)
    check_whole(duplicate(saved), name)
    check_whole(saved, name)


@pytest.mark.parametrize("duplicate", [through_pickle, through_torch, copy.deepcopy])
@pytest.mark.parametrize("more", [{}, {"k_scale": 0.03}, {"value_in_key": True}], ids=str)
def test_token_scales_are_saved_with_their_pages(duplicate, more):
    cache = rapt.PagedCache(layers=2, pages=3, kv_heads=2, head_size=4, dtype=torch.int8, **more)
    x = torch.randn(21, 2, 4)

    def extend(cache, tokens):
        step = cache.reserve({0: len(tokens)})
        for layer in range(2):
            step.write(layer, tokens, tokens)
        return step.attend(1, tokens)

    cache.add()
    extend(cache, x[:20])
    assert torch.equal(extend(duplicate(cache), x[20:]), extend(cache, x[20:]))


def test_a_float8_cache_that_was_saved_without_scales_goes_on_without_them():
    """Its one sequence has a token of threes."""
    saved = load("float8.pickle")
    for cache in (through_pickle(saved), saved):
        step, q = cache.reserve({0: 1}), torch.zeros(1, 1, 2)
        with pytest.raises(rapt.ArgumentError, match="448"):
            step.write(0, q, q + 1000)
        step.write(0, q, q + 17)
        assert step.attend(0, q).tolist() == [[[(3 + 16) / 2] * 2]]


def test_a_step_may_be_an_attribute_of_its_cache():
    saved = load("numpy.pickle")
    saved["cache"].saved = saved
    check_whole(through_pickle(saved["cache"]).saved, "numpy")


@pytest.mark.parametrize("layers_meanwhile", [1, 2])
def test_a_layer_written_after_the_cache_was_saved_is_unwritten_in_the_copy(layers_meanwhile):
    cache = rapt.PagedCache(layers=2, pages=1, kv_heads=1, head_size=2, dtype=np.float32)
    step = cache.reserve({cache.add(): 1})
    token = np.full((1, 1, 2), 7, np.float32)

    class OtherThread:
        def __reduce__(self):
            for layer in range(layers_meanwhile):
                step.write(layer, token, token)
            return int, ()

    _, _, loaded = pickle.loads(pickle.dumps((cache, OtherThread(), step)))
    with pytest.raises(rapt.ArgumentError, match="has not been written"):
        loaded.attend(0, token)
    loaded.write(0, token, token + 1)
    assert loaded.attend(0, token).tolist() == [[[8, 8]]]


def test_a_pickle_holds_only_the_pages_in_use():
    cache = rapt.PagedCache(layers=1, pages=4096, kv_heads=1, head_size=64, dtype=np.float32)
    cache.reserve({cache.add(): 1})
    assert len(pickle.dumps(cache)) < 3 * 16 * 64 * 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "version 3"),
        ({"sequences": {0: ([8], 1, 1)}}, "damaged"),
        ({"sequences": {0: ([0], 5, 5)}}, "damaged"),
        ({"next_sequence": 2}, "damaged"),
    ],
)
def test_a_state_that_cannot_be_trusted_is_refused(change, words):
    state = load("numpy.pickle")["cache"].__getstate__() | change
    with pytest.raises(rapt.ArgumentError, match=words):
        object.__new__(rapt.PagedCache).__setstate__(state)
