"""`rapt.transformers.Cache` on its own, against the `DynamicCache` that it stands in for."""

import copy
import itertools
import pickle
import random

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, Qwen2Config

import rapt
from rapt._arrays.torch import internals
from rapt.transformers import Cache

WINDOW, HEADS, KEY_SIZE, VALUE_SIZE = 6, 3, 8, 4
FULL, SLIDING = 0, 1
CONFIG = Qwen2Config(
    num_hidden_layers=4,
    use_sliding_window=True,
    sliding_window=WINDOW,
    layer_types=["full_attention", "sliding_attention"] * 2,
)


def states(tokens, batch=2, **settings):
    """Keys and values with the strides that a model's have."""
    return tuple(
        torch.randn(batch, tokens, HEADS, size, **settings).transpose(1, 2)
        for size in (KEY_SIZE, VALUE_SIZE)
    )


def step(cache, new):
    return [cache.update(*new, index) for index in range(len(cache))]


def filled(tokens):
    ours, theirs, new = Cache(CONFIG), DynamicCache(config=CONFIG), states(tokens)
    step(ours, new), step(theirs, new)
    return ours, theirs


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def assert_holds_the_same(ours, theirs):
    assert_same([x[:2] for x in ours], [x[:2] for x in theirs])
    for index in range(len(theirs)):
        assert ours.get_seq_length(index) == theirs.get_seq_length(index)
        assert ours.get_mask_sizes(2, index) == theirs.get_mask_sizes(2, index)


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def slots_of(tensor):
    batch, heads, _, channels = tensor.shape
    return tensor.untyped_storage().nbytes() // (batch * heads * channels * tensor.itemsize)


@pytest.mark.parametrize("records", [False, True], ids=["forgets", "records"])
@pytest.mark.parametrize("seed", range(6))
def test_any_history_matches_the_default_cache_and_changes_nothing_handed_out(seed, records):
    choose = random.Random(seed)
    ours, theirs = caches = filled(1)
    handed_out, batch = [], 2
    for cache in caches if records else ():
        cache.activate_past_recording()
    for _ in range(120):
        action = choose.choice(["append"] * 5 + ["reorder", "select", "repeat", "copy", "assign"])
        if action == "append":
            count = choose.choice([1, 1, 1, 2, 5, 40])
            new = states(count, batch)
            with torch.inference_mode(choose.random() < 0.1):
                actual, expected = step(ours, new), step(theirs, new)
            assert_same(actual, expected)
            if choose.random() < 0.3:
                handed_out.append((actual, expected))
            del actual
            removed = choose.randint(0, count)
            for cache in caches if records else ():
                cache.crop(-removed)
        elif action == "copy":
            ours = choose.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(ours)
            caches = ours, theirs
        elif action == "assign":
            for layer in (*ours.layers, *theirs.layers):
                layer.keys = layer.keys * 0.5
        elif action == "repeat" and batch < 4:
            batch *= 2
            for cache in caches:
                cache.batch_repeat_interleave(2)
        else:
            rows = torch.randint(batch, (choose.randint(1, 3),))
            batch = len(rows)
            for cache in caches:
                (cache.reorder_cache if action == "reorder" else cache.batch_select_indices)(rows)
        assert_holds_the_same(ours, theirs)
    assert handed_out
    for actual, expected in handed_out:
        assert_same(actual, expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("between", ["nothing", "crop", "reorder"])
def test_a_token_is_appended_in_place(between, mode):
    with mode():
        cache, _ = filled(100)
        cache.activate_past_recording()
        for _ in range(5):
            if between == "reorder":
                cache.reorder_cache(torch.tensor([1, 1]))
            before = [address(x) for layer in cache for x in layer[:2]]
            step(cache, states(2))
            assert [address(x) for layer in cache for x in layer[:2]] == before
            if between == "crop":
                cache.crop(-1)


def test_a_long_text_moves_rarely_and_keeps_little_spare_memory():
    cache, _ = filled(1)
    new, moves = states(1), [0, 0]
    for _ in range(1000):
        for index in (FULL, SLIDING):
            layer = cache.layers[index]
            before = address(layer.keys)
            cache.update(*new, index)
            moves[index] += address(layer.keys) != before
            assert slots_of(layer.keys) <= 1.25 * layer.keys.shape[2] + 18
    assert moves[FULL] < 16
    assert moves[SLIDING] < 1000 / 15


def test_memory_is_given_back_after_a_long_prompt_and_after_a_crop():
    cache, _ = filled(1000)
    assert slots_of(cache.layers[SLIDING].values) < 4 * WINDOW
    cache.activate_past_recording()
    step(cache, states(5000))
    cache.crop(-5000)
    assert slots_of(cache.layers[SLIDING].values) < 4 * WINDOW
    assert slots_of(cache.layers[FULL].values) < 1300


def test_copies_that_share_tensors_go_their_own_ways():
    first, first_expected = filled(20)
    second, second_expected = copy.copy(first), copy.deepcopy(first_expected)
    second.layers = [copy.copy(layer) for layer in first.layers]
    for _ in range(2):
        for pair in ((first, first_expected), (second, second_expected)):
            new = states(1)
            step(pair[0], new), step(pair[1], new)
    assert_holds_the_same(first, first_expected)
    assert_holds_the_same(second, second_expected)


def test_two_threads_that_append_to_one_tensor_do_not_both_take_its_room(monkeypatch):
    first, first_expected = filled(20)
    second, second_expected = Cache(CONFIG), copy.deepcopy(first_expected)
    second.layers = [copy.copy(layer) for layer in first.layers]
    owners_of, new, other = internals.owners_of, states(1), states(1)

    def count_and_switch_threads(tensor):
        owners = owners_of(tensor)
        monkeypatch.undo()
        step(second, other)
        return owners

    monkeypatch.setattr(internals, "owners_of", count_and_switch_threads)
    step(first, new)

    step(first_expected, new), step(second_expected, other)
    assert_holds_the_same(first, first_expected)
    assert_holds_the_same(second, second_expected)


@pytest.mark.parametrize("owner", ["torch", "numpy"])
def test_the_rest_of_a_callers_array_is_not_taken_for_room(owner):
    cache, _ = filled(3)
    whole = torch.ones(2, HEADS, 9, KEY_SIZE)
    whole = whole if owner == "torch" else whole.numpy().copy()
    cache.layers[FULL].keys = torch.as_tensor(whole)[:, :, :3].data
    step(cache, states(1))
    assert (whole == 1).all()


def test_a_pickle_holds_no_stale_memory():
    torch.full((2, HEADS, 141, KEY_SIZE), 7.0)  # The allocator is likely to reuse this.
    cache, _ = filled(100)
    keys = cache.layers[FULL].keys
    assert torch.tensor([]).set_(keys.untyped_storage()).count_nonzero() == keys.count_nonzero()


def test_gradients_reach_every_step_that_asked_for_them():
    tracked = [False, False, True, False, True, False]
    news = [states(3, requires_grad=flag) for flag in tracked]
    weight = torch.randn((), requires_grad=True)

    def gradients(cache):
        returned = (x for new in news for pair in step(cache, new) for x in pair)
        loss = sum((x * weight).square().sum() for x in returned)
        with torch.no_grad():
            step(cache, news[0]), step(cache, news[0])
        return torch.autograd.grad(loss, [weight, *news[2], *news[4]])

    assert_close(gradients(Cache(CONFIG)), gradients(DynamicCache(config=CONFIG)))


@pytest.mark.parametrize("held", [0, 3, 50])
def test_running_out_of_memory_in_any_layer_leaves_the_cache_as_it_was(held, monkeypatch):
    new, new_empty = states(200), torch.Tensor.new_empty
    for failing in range(10):  # Each layer moves two tensors, and a sliding one then trims both.
        ours, theirs = filled(held) if held else (Cache(CONFIG), DynamicCache(config=CONFIG))
        sizes = itertools.chain([None] * failing, itertools.repeat((2**60,)))
        with monkeypatch.context() as patch:
            patch.setattr(
                torch.Tensor, "new_empty", lambda x, shape, s=sizes: new_empty(x, next(s) or shape)
            )
            with pytest.raises(RuntimeError, match="alloc"):
                step(ours, new)
        assert_holds_the_same(ours, theirs)
        smaller = states(2, batch=2 if held else 1)
        assert_same(step(ours, smaller), step(theirs, smaller))


def test_states_that_do_not_fit_are_refused_and_wider_ones_promote():
    ours, theirs = filled(3)
    keys, _ = states(1)
    for bad in (states(1, batch=1), (keys, keys), (keys[:, :1], keys[..., :VALUE_SIZE])):
        with pytest.raises(RuntimeError, match="must match"):
            step(ours, bad)
    new = states(1, dtype=torch.float64)
    assert_same(step(ours, new), step(theirs, new))


def test_a_configuration_is_required():
    with pytest.raises(rapt.ArgumentTypeError, match="config is of type NoneType"):
        Cache(None)
