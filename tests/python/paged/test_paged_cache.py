"""PagedCache against plain lists of tokens."""

import copy
import random
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rapt
from support import oracle
from support.arrays import to_numpy, to_torch
from support.caches import FLOAT8, dequantise, quantise, token_scales
from support.calls import offsets_of
from support.errors import assert_names
from support.graphs import compiled

LAYERS, PAGES, HEADS, SIZE = 2, 12, 2, 8
SCALES = [[0.03, 0.05], [0.04, 0.02]]
CACHES = {
    "float32": (torch.float32, {"page_size": 4}),
    "pages of 1": (torch.float16, {"page_size": 1, "value_size": 11}),
    "numpy bfloat16": (torch.bfloat16, {"page_size": 3, "dtype": ml_dtypes.bfloat16}),
    "int8": (torch.int8, {"page_size": 5, "k_scale": SCALES, "v_scale": SCALES}),
    "int8, token scales": (torch.int8, {"page_size": 5, "value_size": 11}),
    "numpy fp8, token scales, values in keys": (
        FLOAT8,
        {"dtype": ml_dtypes.float8_e4m3fn, "value_size": 6, "value_in_key": True},
    ),
    "numpy fp8, values in keys": (
        FLOAT8,
        {
            "page_size": 4,
            "dtype": ml_dtypes.float8_e4m3fn,
            "k_scale": SCALES,
            "value_size": 6,
            "value_in_key": True,
        },
    ),
}


def make_cache(**changes):
    sizes = {"layers": LAYERS, "pages": PAGES, "kv_heads": HEADS, "head_size": SIZE}
    return rapt.PagedCache(**sizes | {"dtype": torch.float32, "page_size": 4} | changes)


class Mirror:
    """A cache, and what it should hold: for each sequence, a list of (k, v) with every layer's."""

    def __init__(self, stored, settings, rng):
        self.cache = make_cache(**{"dtype": stored} | settings)
        self.stored, self.settings, self.rng = stored, settings, rng
        self.convert = to_numpy if "dtype" in settings else (lambda x: x)
        self.tokens = {}
        self.exhaustions = 0

    def pick(self):
        sequence = self.rng.choice(list(self.tokens))
        return sequence, self.rng.randint(0, len(self.tokens[sequence]))

    def add(self):
        self.tokens[self.cache.add()] = []

    def fork(self):
        parent, length = self.pick()
        length = self.rng.choice([length, None])
        self.tokens[self.cache.fork(parent, length)] = self.tokens[parent][:length]

    def truncate(self):
        sequence, length = self.pick()
        self.cache.truncate(sequence, length)
        del self.tokens[sequence][length:]

    def free(self):
        sequence, _ = self.pick()
        self.cache.free(sequence)
        del self.tokens[sequence]

    def new_token(self):
        k, value_size = torch.randn(LAYERS, HEADS, SIZE), self.settings.get("value_size", SIZE)
        is_inside = self.settings.get("value_in_key")
        return k, k[..., :value_size] if is_inside else torch.randn(LAYERS, HEADS, value_size)

    def step(self):
        chosen = self.rng.sample(list(self.tokens), self.rng.randint(1, len(self.tokens)))
        counts = {sequence: self.rng.choice([0, 1, 1, 2, 6]) for sequence in chosen}
        counts[chosen[0]] += 1
        free_pages = self.cache.free_pages
        try:
            step = self.cache.reserve(counts)
        except rapt.OutOfMemoryError:
            assert self.cache.free_pages == free_pages
            self.exhaustions += 1
            return
        before = {sequence: len(self.tokens[sequence]) for sequence in counts}
        assert step.positions.tolist() == [before[s] + i for s in counts for i in range(counts[s])]
        assert step.offsets.tolist() == offsets_of(counts.values()).tolist()
        for sequence, count in counts.items():
            self.tokens[sequence] += [self.new_token() for _ in range(count)]

        is_abandoned = self.rng.random() < 0.15
        for layer in self.rng.sample(range(LAYERS), 1 if is_abandoned else LAYERS):
            new = [token for s in counts for token in self.tokens[s][before[s] :]]
            step.write(layer, *(self.convert(x) for x in self.stack(new, layer)))
            self.attend(step, layer, counts)
        for sequence in counts if is_abandoned else ():
            self.cache.truncate(sequence, before[sequence])
            del self.tokens[sequence][before[sequence] :]

    @staticmethod
    def stack(tokens, layer):
        return [torch.stack(column)[:, layer] for column in zip(*tokens, strict=True)]

    def attend(self, step, layer, counts):
        k, v = self.stack([token for s in counts for token in self.tokens[s]], layer)
        scales = [SCALES[layer] if "k_scale" in self.settings else 1.0] * 2
        if self.stored.itemsize == 1 and "k_scale" not in self.settings:
            scales = [
                token_scales(x, self.stored)
                for x in (k, k if "value_in_key" in self.settings else v)
            ]
        k, v = (
            dequantise(quantise(x, self.stored, scale), scale)
            for x, scale in zip((k, v), scales, strict=True)
        )
        call = {
            "q": torch.randn(sum(counts.values()), 2 * HEADS, SIZE),
            "cu_seqlens_q": offsets_of(counts.values()),
            "cu_seqlens_k": offsets_of([len(self.tokens[sequence]) for sequence in counts]),
        }
        out = step.attend(layer, self.convert(call["q"]), causal=True)
        expected = oracle.evaluate(call | {"k": k, "v": v, "causal": True}).out
        assert_close(to_torch(out), expected.float())


@pytest.mark.parametrize("name", CACHES)
def test_any_history_leaves_what_lists_of_tokens_would_hold(name):
    rng = random.Random(name)
    mirror = Mirror(*CACHES[name], rng)
    actions = [mirror.add, mirror.fork, mirror.truncate, mirror.free, mirror.step]
    for _ in range(250):
        weights = [0.5, 2, 1, 0.5 * len(mirror.tokens), 6]
        (rng.choices(actions, weights)[0] if mirror.tokens else mirror.add)()
        assert all(mirror.cache.length(s) == len(own) for s, own in mirror.tokens.items())
    assert mirror.exhaustions > 0
    while mirror.tokens:
        mirror.free()
    assert mirror.cache.free_pages == PAGES


def fill(cache, counts):
    """A finished step in which every number is its token's position."""
    step = cache.reserve(counts)
    x = step.positions.float()[:, None, None].expand(-1, HEADS, SIZE)
    for layer in range(LAYERS):
        step.write(layer, x, x)
    return step


def mean_position(step):
    return step.attend(1, torch.zeros(len(step.positions), HEADS, SIZE))[:, 0, 0].tolist()


def test_forks_share_pages_and_copy_only_a_last_one_that_they_add_to():
    cache = make_cache(pages=4)
    parent = cache.add()
    fill(cache, {parent: 6})
    children = [cache.fork(parent), cache.fork(parent, 5)]
    assert cache.free_pages == 2
    step = fill(cache, {parent: 1, children[0]: 2, children[1]: 1})
    assert cache.free_pages == 0  # One of the three kept the page.
    assert mean_position(step) == pytest.approx([3, 3.5, 3.5, 2.5])


def test_an_exhausted_pool_changes_nothing():
    cache = make_cache(pages=3)
    first, second = cache.add(), cache.add()
    step = fill(cache, {first: 3, second: 4})
    for count in (5, 2**70):
        with pytest.raises(rapt.OutOfMemoryError, match="1 are free"):
            cache.reserve({first: 1, second: count})
    assert (cache.length(first), cache.length(second), cache.free_pages) == (3, 4, 1)
    assert mean_position(step) == pytest.approx([1] * 3 + [1.5] * 4)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_equal_counts_may_come_as_a_batch(layout):
    cache = make_cache()
    step = cache.reserve({cache.add(): 5, cache.add(): 5})
    q, k, v = torch.randn((3, 2, HEADS, 5, SIZE) if layout == "bhsd" else (3, 2, 5, HEADS, SIZE))
    options = {"layout": layout, "causal": True, "window": (2, 0), "return_lse": True}
    step.write(0, k, v, layout=layout)
    assert_close(step.attend(0, q, **options), rapt.attention(q, k, v, **options))


def test_slots_that_a_layer_has_not_written_cannot_be_read_forked_or_built_on():
    cache, x = make_cache(), torch.ones(2, HEADS, SIZE)
    sequence = cache.add()
    fill(cache, {sequence: 3})
    step = cache.reserve({sequence: 2})
    step.write(0, x, x)
    with pytest.raises(rapt.ArgumentError, match="v"):
        step.write(1, x, x[..., 1:])
    with pytest.raises(rapt.ArgumentError, match="layer 1 has not been written"):
        step.attend(1, x)
    with pytest.raises(rapt.ArgumentError, match="layer 0 has been written"):
        step.write(0, x, x)
    for action in (lambda: cache.fork(sequence), lambda: cache.reserve({sequence: 1})):
        with pytest.raises(rapt.ArgumentError, match=r"truncate\(0, 3\)"):
            action()
    assert cache.length(cache.fork(sequence, 3)) == 3
    step.write(1, x, x)
    assert mean_position(step) == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda cache: cache.reserve({1: 1}), "sequence 1 has been reserved again"),
        (lambda cache: cache.truncate(1, 1), "sequence 1 has been truncated"),
        (lambda cache: cache.free(1), "sequence 1 has been freed"),
    ],
)
def test_a_step_is_stale_once_one_of_its_own_sequences_changes(change, words):
    cache = make_cache()
    step, other = fill(cache, {cache.add(): 1, cache.add(): 2}), fill(cache, {cache.add(): 3})
    change(cache)
    x = torch.ones(3, HEADS, SIZE)
    for action in (lambda: step.write(0, x, x), lambda: step.attend(0, x)):
        with pytest.raises(rapt.ArgumentError, match=f"stale, since {words}"):
            action()
    assert mean_position(other) == pytest.approx([1] * 3)


X = torch.ones(3, HEADS, SIZE)
MISUSES = {
    "a freed sequence": (lambda cache, _: cache.reserve({0: 1, 1: 1}), ValueError, "freed"),
    "a second free": (lambda cache, _: cache.free(1), ValueError, "freed"),
    "an unknown sequence": (lambda cache, _: cache.fork(2), ValueError, "sequence"),
    "a negative count": (lambda cache, _: cache.reserve({0: -1}), ValueError, "tokens"),
    "a fractional count": (lambda cache, _: cache.reserve({0: 1.5}), TypeError, "tokens"),
    "a list": (lambda cache, _: cache.reserve([0]), TypeError, "tokens"),
    "a sequence twice": (
        lambda cache, _: cache.reserve({0: 1, torch.tensor(0): 1}),
        ValueError,
        "twice",
    ),
    "a long fork": (lambda cache, _: cache.fork(0, 4), ValueError, "length"),
    "a negative length": (lambda cache, _: cache.truncate(0, -1), ValueError, "length"),
    "a layer of -1": (lambda _, step: step.attend(-1, X), ValueError, "layer"),
    "too many queries": (lambda _, step: step.attend(0, X.repeat(2, 1, 1)), ValueError, "q"),
    "another kind": (lambda _, step: step.attend(0, X.numpy()), TypeError, "q"),
}


@pytest.mark.parametrize(("misuse", "error_type", "word"), MISUSES.values(), ids=MISUSES)
def test_misuse_is_refused_and_changes_nothing(misuse, error_type, word):
    cache = make_cache()
    step = fill(cache, {cache.add(): 3})
    cache.free(cache.add())
    with pytest.raises(error_type) as raised:
        misuse(cache, step)
    assert isinstance(raised.value, rapt.Error)
    assert_names(raised.value, word)
    assert (cache.length(0), cache.free_pages, cache.add()) == (3, PAGES - 1, 2)
    assert mean_position(step) == pytest.approx([1] * 3)


@pytest.mark.parametrize(
    ("settings", "error_type", "word"),
    [
        ({"page_size": 0}, ValueError, "page_size"),
        ({"dtype": torch.int32}, TypeError, "dtype"),
        ({"dtype": None}, TypeError, "dtype"),
        ({"dtype": np.int8, "value_in_key": True, "v_scale": 1}, ValueError, "v_scale"),
        ({"k_scale": [1, 1, 1]}, ValueError, "k_scale"),
        ({"v_scale": [[1], [-1]]}, ValueError, "v_scale"),
        ({"value_size": 9, "value_in_key": True}, ValueError, "value_size"),
        ({"value_in_key": True, "k_scale": 1, "v_scale": 2}, ValueError, "v_scale"),
        ({"head_size": 1025}, ValueError, "head size"),
        ({"pages": 2**60}, MemoryError, "pages"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_at_once(settings, error_type, word):
    with pytest.raises(error_type) as raised:
        make_cache(**settings)
    assert isinstance(raised.value, rapt.Error)
    assert_names(raised.value, word)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way_in_or_out_of_inference_mode(duplicate):
    with torch.inference_mode():
        cache = make_cache()
        fill(cache, {cache.add(): 3})
    twin = duplicate(cache)
    assert mean_position(fill(cache, {cache.fork(0, 1): 1})) == pytest.approx([0.5])
    assert mean_position(fill(twin, {twin.fork(0): 1})) == pytest.approx([1.5])
    assert (cache.length(1), twin.length(1)) == (2, 4)


@pytest.mark.parametrize(
    ("compiler", "stored"),
    [("aot_eager", torch.float32), ("aot_eager", FLOAT8), ("inductor", torch.int8)],
    ids=str,
)
def test_one_graph_serves_each_step_and_keeps_its_books(compiler, stored):
    def model(step, x):
        for layer in range(LAYERS):
            step.write(layer, x, -x)
            x = step.attend(layer, x, causal=True)
        return x

    torch.compiler.reset()
    function = compiled(model, compiler)
    ours, theirs = make_cache(dtype=stored), make_cache(dtype=stored)
    for cache in (ours, theirs):
        fill(cache, {cache.add(): 5, cache.add(): 1})
    for count in range(2):
        x, step = torch.randn(2, HEADS, SIZE), ours.reserve({0: 1, 1: 1})
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            assert torch.equal(function(step, x), model(theirs.reserve({0: 1, 1: 1}), x))
    with pytest.raises(rapt.ArgumentError, match="layer 0 has been written"):
        function(step, x)
    ours.free(1)
    with pytest.raises(rapt.ArgumentError, match="stale"):
        compiled(lambda x: step.attend(0, x), compiler)(x)


def test_a_dropped_cache_gives_its_memory_back_at_once():
    cache = make_cache()
    fill(cache, {cache.add(): 3})
    storage = weakref.ref(cache._storage)
    del cache
    assert storage() is None
