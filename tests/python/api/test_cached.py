"""attention_cached against the oracle, which sees the same keys laid end to end."""

import math

import numpy as np
import pytest
import torch

import rapt
from support.accuracy import Expectation, assert_same_bits
from support.arrays import fenced, map_arrays, to_numpy
from support.caches import FLOAT8, bits, dequantise, in_cache, quantise, run_cached
from support.calls import (
    CPU_BACKENDS,
    Result,
    backend_or_torch,  # noqa: F401
    offsets_of,
    packed_call,
)
from support.errors import UNTOUCHED, assert_names

# Single tokens, a chunk of a prompt, a whole prompt, an idle sequence and an empty one.
QUERIES, KEYS = [1, 1, 3, 40, 70, 0, 1], [1, 300, 67, 130, 70, 9, 0]
STORAGES = {
    "dense": {},
    "pages of 1": {"page_size": 1},
    "pages of 7": {"page_size": 7},
    "head-major pages of 16": {"page_size": 16, "heads_first": True},
    "pages of 256": {"page_size": 256},
}


def ragged_call(**options):
    return packed_call(QUERIES, KEYS, causal=True, **options)


def test_every_storage_gives_the_oracles_answer_with_the_same_bits(backend, dtype):
    call = ragged_call(dtype=dtype)
    first, *others = [run_cached(in_cache(call, **way), backend) for way in STORAGES.values()]
    Expectation(call).check(first)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_a_batch_of_queries_in_either_layout(layout, queries):
    call = packed_call([queries] * 3, [80, 200, 71], causal=True)
    arguments = in_cache(call, 16)
    del arguments["cu_seqlens_q"]
    arguments["q"] = call["q"].unflatten(0, (3, queries))
    swap = (lambda x: x.transpose(1, 2)) if layout == "bhsd" else (lambda x: x)
    arguments |= {name: swap(arguments[name]) for name in ("q", "k_cache", "v_cache")}
    out, lse = run_cached(arguments | {"layout": layout})
    assert out.is_contiguous()
    Expectation(call).check(Result(swap(out).flatten(0, 1), lse.transpose(0, 1).flatten(1)))


def options():
    slopes = torch.tensor([0.1, 0.05, 0.02, 0.01])
    return {
        "window": {"window": (20, 0)},
        "q_start": {"q_start": torch.tensor([0, 150, 5, 0, 3, 0, 0])},
        "key_mask": {"key_mask": torch.rand(7, 320) < 0.7},
        "mask and bias": {"mask": torch.rand(7, 1, 70, 310) < 0.7, "bias": torch.randn(70, 300)},
        "mask function": {"mask": lambda b, h, p, j: (j + b + h) % 3 != p % 3},
        "scores": {"scale": 0.4, "softcap": 2.0, "alibi": slopes, "sinks": torch.randn(4)},
        "score_mod": {"score_mod": lambda score, b, h, p, j: score + slopes[h] * (j - p + b)},
        "dropout": {"dropout": 0.3, "seed": 5},
    }


@pytest.mark.parametrize("name", list(options()))
def test_options_count_keys_within_each_sequence(name):
    call = ragged_call(**options()[name])
    Expectation(call).check(run_cached(in_cache(call, 7)))


def test_a_block_mask_serves_every_step():
    rule = rapt.masks.window(30, 0) | (lambda b, h, p, j: j < 4)
    arguments = in_cache(packed_call([1, 2, 50], [300, 90, 50], causal=True), 16)
    blocks = rapt.block_mask(rule, 300, 300)
    assert_same_bits(*(run_cached(arguments | {"mask": mask}) for mask in (blocks, rule)))


@pytest.mark.parametrize("new", [5, 70])
def test_the_mask_of_new_tokens_hides_no_earlier_key(backend, new):
    lengths = [new, new + 1, 200]
    tree = torch.rand(3, 4, new, new) < 0.5
    whole = torch.ones(3, 4, new, 200, dtype=torch.bool)
    for b, length in enumerate(lengths):
        whole[b, ..., length - new : length] = tree[b]
    call = packed_call([new] * 3, lengths)
    result = run_cached(in_cache(call, 16) | {"new_token_mask": tree}, backend)
    Expectation(call | {"mask": whole}).check(result)


@pytest.mark.parametrize("stored", [torch.int8, FLOAT8], ids=["int8", "fp8"])
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_eight_bit_values_are_stored_times_their_scale(backend, stored):
    call = ragged_call()
    scales = {"k": torch.tensor([0.03, 0.05]), "v": 0.04}
    narrow = {name: quantise(call[name], stored, scale) for name, scale in scales.items()}
    exact = {name: dequantise(narrow[name], scale) for name, scale in scales.items()}
    arguments = in_cache(call | narrow, 16) | {"k_scale": scales["k"], "v_scale": scales["v"]}
    result = run_cached(arguments, backend)
    Expectation(call | exact).check(result)
    assert_same_bits(run_cached(map_arrays(to_numpy, arguments), backend), result)


def test_numpy_arrays_and_lists_give_what_tensors_do(dtype):
    arguments = in_cache(ragged_call(dtype=dtype), 7)
    lists = {
        name: arguments[name].tolist() for name in ("kv_lengths", "page_table", "cu_seqlens_q")
    }
    as_numpy = map_arrays(to_numpy, arguments) | lists
    assert isinstance(rapt.attention_cached(**as_numpy), np.ndarray)
    assert_same_bits(run_cached(as_numpy), run_cached(arguments))


def test_values_may_be_a_slice_of_the_keys(backend):
    call = packed_call([1, 2], [100, 37], heads=(16, 1), dim=576, dtype=torch.bfloat16, causal=True)
    call["v"] = call["k"][..., :512]
    arguments = in_cache(call, 16)
    arguments["v_cache"] = arguments["k_cache"][..., :512]
    Expectation(call).check(run_cached(arguments, backend))


@pytest.mark.parametrize("dim", [1, 33])
def test_one_token_at_a_time_equals_one_causal_call_and_stays_in_bounds(backend, dim):
    call = packed_call([300], [300], heads=(2, 1), dim=dim, causal=True)
    q, k, v = call["q"][None], *(fenced(call[name][None], "end") for name in "kv")
    steps = []
    for length in range(1, 301):
        # Each prefix is moved up to the fence, and is a slice of the larger buffer.
        k_cache, v_cache = (
            x[:, -length:].copy_(call[name][:length]) for x, name in ((k, "k"), (v, "v"))
        )
        token = q[:, length - 1 : length]
        steps.append(rapt.attention_cached(token, k_cache, v_cache, [length], backend=backend))
        assert_same_bits(rapt.attention(token, k_cache, v_cache, backend=backend), steps[-1])
    Expectation(call).check_output(torch.cat(steps, 1)[0])


def test_nan_past_a_length_does_not_reach_the_output(backend):
    cache = torch.full((2, 3, 1, 64), 0.5, dtype=torch.float16)
    cache[0, 1:] = math.nan
    q = torch.full((2, 1, 1, 64), 0.5, dtype=torch.float16)
    assert (rapt.attention_cached(q, cache, cache, [1, 3], backend=backend) == 0.5).all()


def test_fewer_keys_than_one_page_under_a_mask_function(backend):
    call = packed_call([1], [64], heads=(1, 1), dtype=torch.bfloat16, mask=rapt.masks.causal())
    Expectation(call).check(run_cached(in_cache(call, 128), backend))


def test_the_result_may_go_to_an_array_of_another_type():
    call = ragged_call(dtype=torch.bfloat16)
    out = torch.empty(call["q"].shape)
    assert rapt.attention_cached(**in_cache(call, 16), out=out) is out
    Expectation(call).check_output(out)


def small_arguments():
    return {
        "q": torch.randn(2, 1, 2, 8),
        "k_cache": torch.randn(4, 4, 2, 8),
        "v_cache": torch.randn(4, 4, 2, 8),
        "kv_lengths": [3, 8],
        "page_table": [[2, -1], [0, 3]],
    }


INT8 = torch.ones(4, 4, 2, 8, dtype=torch.int8)
LEARNED = torch.ones(2, requires_grad=True)
REFUSALS = {
    "a length past the table": ({"kv_lengths": [3, 9]}, ValueError, "kv_lengths"),
    "a length past a dense row": ({"page_table": None}, ValueError, "kv_lengths"),
    "a negative length": ({"kv_lengths": [-1, 8]}, ValueError, "kv_lengths"),
    "too few lengths": ({"kv_lengths": [3]}, ValueError, "kv_lengths"),
    "fractional lengths": ({"kv_lengths": [3.0, 8.0]}, TypeError, "kv_lengths"),
    "no lengths": ({"kv_lengths": None}, TypeError, "kv_lengths"),
    "a reached page of -1": ({"kv_lengths": [5, 8]}, ValueError, "page_table"),
    "a page past the pool": ({"page_table": [[2, -1], [0, 4]]}, ValueError, "page_table"),
    "a flattened table": ({"page_table": [2, -1, 0, 3]}, ValueError, "page_table"),
    "a ragged table": ({"page_table": [[2], [0, 3]]}, ValueError, "page_table"),
    "int8 without a scale": ({"k_cache": INT8, "v_cache": INT8}, ValueError, "k_scale"),
    "a scale of 0": ({"k_scale": 0}, ValueError, "k_scale"),
    "a scale for too many heads": ({"v_scale": [1, 1, 1]}, ValueError, "v_scale"),
    "a scale that is text": ({"v_scale": "1"}, TypeError, "v_scale"),
    "caches of two types": ({"v_cache": INT8, "v_scale": 1}, TypeError, "v_cache"),
    "caches of two kinds": ({"v_cache": np.ones((4, 4, 2, 8), "f")}, TypeError, "v_cache"),
    "a mask of floats": ({"new_token_mask": torch.ones(1, 1)}, TypeError, "new_token_mask"),
    "a learned q": ({"q": LEARNED.expand(2, 1, 8, 2).mT}, rapt.UnsupportedError, "q"),
    "a learned cache": (
        {"k_cache": LEARNED.expand(4, 4, 8, 2).mT},
        rapt.UnsupportedError,
        "k_cache",
    ),
    "learned sinks": ({"sinks": LEARNED}, rapt.UnsupportedError, "sinks"),
    "a learned scale": ({"k_scale": LEARNED}, rapt.UnsupportedError, "k_scale"),
}


@pytest.mark.parametrize(("change", "error_type", "word"), REFUSALS.values(), ids=REFUSALS)
def test_bad_input_is_refused_by_name_before_anything_is_written(change, error_type, word):
    out = torch.full((2, 1, 2, 8), UNTOUCHED)
    with pytest.raises(error_type) as raised:
        rapt.attention_cached(**small_arguments() | change, out=out)
    assert isinstance(raised.value, rapt.Error)
    assert_names(raised.value, word)
    assert (out == UNTOUCHED).all()


def test_a_packed_page_table_gives_the_bits_of_a_padded_one():
    arguments = small_arguments()
    packed = rapt.attention_cached(**arguments | {"page_table": [2, 0, 3]})
    assert_same_bits(packed, rapt.attention_cached(**arguments))


def test_learned_tensors_are_welcome_without_grad_mode():
    arguments = small_arguments()
    expected = rapt.attention_cached(**arguments, sinks=LEARNED.detach())
    with torch.no_grad():
        assert_same_bits(rapt.attention_cached(**arguments, sinks=LEARNED), expected)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, FLOAT8])
def test_autocast_brings_q_to_the_cache_and_never_the_cache_to_q(stored):
    arguments = in_cache(packed_call([1], [9]), 4) | {"cu_seqlens_q": offsets_of([1])}
    arguments |= {name: arguments[name].to(stored) for name in ("k_cache", "v_cache")}
    before = bits(arguments["k_cache"])
    q = arguments.pop("q").half()
    with torch.autocast("cpu", torch.bfloat16):
        out = rapt.attention_cached(q, **arguments)
    cast = q.to(torch.bfloat16 if stored == FLOAT8 else stored)
    assert_same_bits(out, rapt.attention_cached(cast, **arguments))
    assert torch.equal(bits(arguments["k_cache"]), before)
