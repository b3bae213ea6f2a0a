"""A call copies no input, expands no broadcast, and needs memory only linear in the length.

Each test is sized so that the fault it looks for would take at least 64 MB.
"""

import pytest
import torch

import rapt
from support.arrays import map_arrays, to_numpy
from support.calls import dense_call, entry_point, packed_call
from support.gradients import differentiable_inputs, normal_upstream, run_backward
from support.processes import needs_procfs, peak_growth_megabytes

pytestmark = needs_procfs

ALLOWED_MEGABYTES = 16


def assert_needs_little_memory(call, backend=None):
    rapt.set_num_threads(2)  # Each thread has some scratch memory of its own.
    growth = peak_growth_megabytes(lambda: entry_point(call)(**call, backend=backend))
    assert growth < ALLOWED_MEGABYTES


def assert_training_needs_little_memory(call, backend=None):
    """The output and the gradients count too, so the call keeps them small."""
    rapt.set_num_threads(2)
    upstream = normal_upstream(call, lse=True)
    tiny = dense_call((1, 1, 2, 4))
    run_backward(tiny, normal_upstream(tiny), backend)  # Autograd loads code at its first use.
    assert sum(x.nbytes for x in differentiable_inputs(call).values()) < 2**23
    growth = peak_growth_megabytes(lambda: run_backward(call, upstream, backend))
    assert growth < ALLOWED_MEGABYTES


def test_the_measurement_sees_a_passing_allocation():
    assert peak_growth_megabytes(lambda: torch.ones(2**24)) > 3 * ALLOWED_MEGABYTES


@pytest.mark.parametrize("convert", [torch.Tensor.detach, to_numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("q_length", [1, 40])
def test_keys_and_values_are_neither_copied_nor_widened(convert, q_length):
    cache = torch.zeros(1, 8, 65, 2**16, dtype=torch.bfloat16)[:, :, :64].mT
    call = {"q": torch.zeros(1, 8, q_length, 64), "k": cache, "v": cache, "layout": "bhsd"}
    assert_needs_little_memory(map_arrays(convert, call))


@pytest.mark.parametrize("convert", [torch.Tensor.detach, to_numpy], ids=["torch", "numpy"])
def test_queries_are_not_copied_and_out_is_written_in_place(convert):
    q, out = (torch.zeros(8, 2**15, 64).transpose(0, 1) for _ in range(2))
    kv = torch.zeros(2, 8, 64)
    assert_needs_little_memory(map_arrays(convert, {"q": q, "k": kv, "v": kv, "out": out}))


def test_shared_keys_and_values_are_not_expanded(backend):
    call = dense_call((32, 4, 1, 64), (1, 1, 2**13, 64))
    call |= {name: call[name].expand(32, -1, -1, -1) for name in "kv"}
    assert_needs_little_memory(call, backend)


@pytest.mark.parametrize("storage", ["dense", "packed"])
def test_no_option_needs_quadratic_memory(storage):
    length = 2**13
    options = {
        "causal": True,
        "key_mask": torch.rand(1, length) < 0.9,
        "mask": (torch.rand(length) < 0.9).expand(length, length),
        "bias": [torch.randn(1, 1, 1, length), torch.randn(length, 1).half().expand(-1, length)],
        "softcap": 30.0,
        "alibi": [0.01],
        "sinks": [0.0],
    }
    if storage == "dense":
        assert_needs_little_memory(dense_call((1, 1, length, 4), **options))
    else:
        assert_needs_little_memory(packed_call([length], [length], heads=(1, 1), dim=4, **options))


def test_no_back_end_stores_the_scores(backend):
    assert_needs_little_memory(dense_call((1, 1, 2**12, 4), causal=True), backend)


def test_one_head_of_65536_tokens():
    call = dense_call((1, 1, 2**16, 64), window=(1024, 0))
    assert_needs_little_memory(call | {"out": torch.zeros_like(call["q"])})


def test_triangle_attention_needs_no_cubic_memory():
    n = 256
    biases = [torch.randn(1, n, 1, 1, n), torch.randn(1, 1, 2, n, n)]
    assert_needs_little_memory(dense_call((1, n, 2, n, 4), bias=biases))


def test_no_back_end_stores_the_scores_or_the_dropout_mask_for_its_backward_pass(backend):
    # The mask alone would be 64 MB, at a byte a pair. The window keeps the reference quick.
    call = dense_call((1, 1, 2**13, 4), window=(256, 0), dropout=0.1, seed=1)
    assert_training_needs_little_memory(call, backend)


@pytest.mark.parametrize("storage", ["dense", "packed"])
def test_the_gradient_of_a_broadcast_bias_needs_no_quadratic_memory(storage):
    length = 2**13
    options = {
        "bias": [torch.randn(1, 1, 1, length), torch.randn(length, 1).half()],
        "softcap": 30.0,
        "sinks": torch.zeros(1),
    }
    if storage == "dense":
        call = dense_call((1, 1, length, 4), **options)
    else:
        call = packed_call([length], [length], heads=(1, 1), dim=4, **options)
    assert_training_needs_little_memory(call)


def test_the_gradient_of_a_small_shared_bias_is_not_kept_for_each_sequence():
    assert_training_needs_little_memory(dense_call((4096, 1, 64, 1), bias=torch.randn(64, 64)))


def test_training_triangle_attention_needs_no_cubic_memory():
    n = 384  # Too large for the shared gradient to get the fixed number of copies of a small one.
    biases = [torch.randn(1, n, 1, 1, n), torch.randn(1, 1, 2, n, n)]
    assert_training_needs_little_memory(dense_call((1, n, 2, n, 1), bias=biases))
