"""Mask functions, block masks and score functions in calls, against the oracle."""

import math

import numpy as np
import pytest
import torch

import rapt
from support import accuracy
from support.arrays import map_arrays, to_numpy
from support.calls import (
    CPU_BACKENDS,
    backend_or_torch,  # noqa: F401
    backends_for,
    dense_call,
    entry_point,
    packed_call,
    run,
)
from support.errors import UNTOUCHED, assert_names, assert_refused
from support.functions import ScoreMod
from support.gradients import normal_upstream, run_backward
from support.processes import needs_procfs, peak_growth_megabytes
from support.training import full_call, functions_for


def banded(b, h, p, j):
    """It uses every index, and has hidden, partial and full blocks."""
    return ((p - j < 70 + 30 * h) & (j <= p + 5 * b)) | (j % 97 == 3)


def relative(score, b, h, p, j, table, gain):
    return score * gain[h] + table[b, (p - j) % 16]


def learned(batch, heads):
    return ScoreMod(relative, torch.randn(batch, 16), torch.rand(heads) + 0.5)


def check_both_passes(call, backend=None):
    accuracy.check(call, backend)
    accuracy.check_gradients(call, backend, normal_upstream(call, lse=True))


def test_a_mask_function_and_a_learned_score_function_equal_the_oracle(backend, queries):
    call = dense_call((2, 4, queries, 8), (2, 2, 200, 8), mask=banded, score_mod=learned(2, 4))
    check_both_passes(call, backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_functions_serve_every_type(dtype):
    call = dense_call((2, 2, 70, 8), dtype=dtype, mask=banded, score_mod=learned(2, 2).to(dtype))
    check_both_passes(call, backends_for(dtype)[0])


@pytest.mark.parametrize("form", ["function", "block mask"])
@pytest.mark.parametrize("storage", ["dense", "packed"])
def test_functions_combine_with_every_other_option(backend, storage, form):
    check_both_passes(full_call(storage, **functions_for(form)), backend)


def on_a_grid(score, b, h, p, j, table):
    """Twenty neighbouring rows read neighbouring entries, up to the table's two ends."""
    return score + table[h, p // 20 - j // 20 + 3, p % 20 - j % 20 + 19]


def by_distance(score, b, h, p, j, table):
    """Under a causal mask, only hidden pairs leave their head's row of the table."""
    return score + table[h, p - j] * score.tanh()


def by_bucket(score, b, h, p, j, table):
    return score + table[((p - j).abs() // 9).clamp(max=5) + (j > p).long() * 6, h]


@pytest.mark.parametrize("kv_heads", [2, 1])
@pytest.mark.parametrize(
    ("function", "shape", "causal"),
    [(on_a_grid, (2, 7, 39), False), (by_distance, (2, 80), True), (by_bucket, (12, 2), False)],
    ids=["grid", "distance", "bucket"],
)
def test_tables_of_relative_positions_are_learned(backend, function, shape, causal, kv_heads):
    score_mod = ScoreMod(function, torch.randn(shape))
    call = dense_call((1, 2, 80, 8), (1, kv_heads, 80, 8), score_mod=score_mod, causal=causal)
    check_both_passes(call, backend)


def test_packed_sequences_count_from_their_own_starts(backend):
    call = packed_call([70, 0, 3, 9], [130, 4, 66, 2], mask=banded, score_mod=learned(4, 4))
    check_both_passes(call, backend)


def test_b_numbers_the_sequences_of_several_batch_axes():
    check_both_passes(dense_call((2, 3, 2, 9, 4), mask=banded, score_mod=learned(6, 2)))


def test_minus_infinity_from_a_score_function_hides(backend):
    def hiding(score, b, h, p, j):
        return torch.where((j <= p) & (p != 4), score, -math.inf)

    call = dense_call((1, 2, 70, 8), score_mod=hiding)
    check_both_passes(call, backend)
    out, lse = run(call, backend)
    accuracy.assert_empty_rows(out[:, :, 4], lse[:, :, 4])


def test_a_score_function_cannot_bring_back_a_hidden_key(backend):
    call = dense_call((1, 1, 70, 8), mask=banded, window=(9, 2))
    call["score_mod"] = ScoreMod(lambda s, b, h, p, j, table: table[j], torch.randn(70))
    check_both_passes(call, backend)


def test_every_form_of_one_mask_gives_the_same_bits(backend):
    call = dense_call((2, 2, 150, 8))
    upstream = normal_upstream(call)
    dense = banded(*torch.meshgrid(*map(torch.arange, (2, 2, 150, 150)), indexing="ij"))
    forms = [rapt.block_mask(banded, 150, 150, batch=2, heads=2), rapt.masks.from_dense(dense)]
    for mask in forms:
        for compute in (run, lambda call, backend: run_backward(call, upstream, backend)):
            expected = compute(call | {"mask": banded}, backend)
            accuracy.assert_same_bits(compute(call | {"mask": mask}, backend), expected)


def test_one_block_mask_serves_every_step_of_decoding():
    mask = rapt.block_mask(banded, 200, 200, batch=2, heads=2)
    for length in (1, 64, 65, 200):
        call = dense_call((2, 2, 1, 8), (2, 2, length, 8))
        accuracy.Expectation(call | {"mask": banded}).check(run(call | {"mask": mask}))


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_numpy_tables_serve_either_kind_of_call(arrays):
    ids, slopes = torch.arange(70) // 25, torch.rand(2)

    def functions(ids, slopes):
        return {
            "mask": lambda b, h, p, j: ids[p] == ids[j],
            "score_mod": lambda s, b, h, p, j: s + slopes[h] * (j - p),
        }

    call = dense_call((1, 2, 70, 8))
    given = map_arrays(to_numpy, call) if arrays == "numpy" else call
    given = given | functions(rapt.table(ids.numpy()), rapt.table(slopes.numpy()))
    accuracy.Expectation(call | functions(ids, slopes)).check(run(given))


def test_a_table_is_read_afresh_at_each_call():
    limit, shift = torch.tensor(3), torch.zeros(9)
    call = dense_call((1, 1, 9, 4), mask=lambda b, h, p, j: j < limit)
    call["score_mod"] = lambda s, b, h, p, j: s + shift[j]
    for _ in range(2):
        accuracy.check(call)
        limit += 4
        shift.normal_()


def test_only_indices_within_the_lengths_are_evaluated(backend):
    flags, values = torch.rand(130) > 0.3, torch.randn(130)
    score_mod = ScoreMod(lambda s, b, h, p, j, x: s + x[p] * x[j].detach(), values)

    def mask(b, h, p, j):
        return flags[p] & flags[j]

    call = dense_call((1, 2, 130, 8), mask=mask, score_mod=score_mod)
    check_both_passes(call, backend)
    built = call | {"mask": rapt.block_mask(mask, 130, 130)}
    accuracy.assert_same_bits(run(built, backend), run(call, backend))


def test_a_mask_that_reads_past_its_table_is_refused_before_anything_is_written():
    flags = torch.ones(100, dtype=torch.bool)
    call = dense_call((1, 1, 4, 8), (1, 1, 101, 8), mask=lambda b, h, p, j: flags[j])
    call["out"] = torch.full((1, 1, 4, 8), UNTOUCHED)
    assert_refused(call, rapt.TableIndexError, 100)


def test_a_mask_may_read_past_its_table_only_outside_the_band(backend):
    flags = torch.arange(100) % 3 != 1
    call = dense_call((1, 2, 300, 8), mask=lambda b, h, p, j: flags[p - j])
    safe = call | {"mask": lambda b, h, p, j: flags[(p - j).clamp(0, 99)]}
    within = {"window": (99, 0)}
    accuracy.Expectation(safe | within).check(run(call | within, backend))
    with pytest.raises(rapt.TableIndexError) as raised:
        run(call | {"window": (100, 0)}, backend)
    assert_names(raised.value, 100)


@pytest.mark.parametrize("queries", [1, 3])
def test_each_head_of_a_group_wider_than_a_strip_has_its_own_mask(queries, backend):
    def mask(b, h, p, j):
        return (j // 64 == h // 50) & ((h + p + j) % 5 != 0)

    check_both_passes(dense_call((1, 220, queries, 4), (1, 2, 300, 4), mask=mask), backend)


def test_a_score_function_may_read_past_its_table_only_for_hidden_pairs(backend):
    table = torch.randn(20)
    call = dense_call((1, 2, 70, 8), score_mod=lambda s, b, h, p, j: s + table[p - j])
    safe = call | {"score_mod": lambda s, b, h, p, j: s + table[(p - j).clamp(0, 19)]}
    within = {"window": (19, 0)}
    accuracy.Expectation(safe | within).check(run(call | within, backend))
    with pytest.raises(IndexError) as raised:
        run(call | {"window": (20, 0)}, backend)
    assert isinstance(raised.value, rapt.TableIndexError)
    assert_names(raised.value, 20)


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        (((2, 2, 41, 4), (2, 2, 50, 4)), {"q_start": 0}, (40, 41)),
        (((2, 2, 4, 4), (2, 2, 51, 4)), {"q_start": 0}, (50, 51)),
        (((2, 2, 4, 4), (2, 2, 47, 4)), {}, (40, 47)),
        (((2, 2, 9, 4), (2, 2, 2, 4)), {}, (-7,)),
        (((3, 2, 4, 4),), {}, (2, 3)),
        (((2, 5, 4, 4),), {}, (2, 5)),
    ],
    ids=["queries", "keys", "positions", "negative positions", "batch", "heads"],
)
def test_a_block_mask_that_does_not_cover_the_call_gives_both_sizes(shapes, options, words):
    mask = rapt.block_mask(banded, 40, 50, batch=2, heads=2)
    call = dense_call(*shapes, mask=mask, **options, out=torch.full(shapes[0], UNTOUCHED))
    assert_refused(call, rapt.ArgumentError, "mask", *words)


def test_a_block_mask_serves_any_batch_and_heads_that_its_function_ignores():
    call = dense_call((3, 5, 9, 4))
    built = call | {"mask": rapt.block_mask(rapt.masks.causal(), 9, 9)}
    accuracy.Expectation(call | {"causal": True}).check(run(built))


@pytest.mark.parametrize("shapes", [[(0, 2, 3, 4)], [(1, 2, 0, 4)], [(1, 2, 3, 4), (1, 2, 0, 4)]])
def test_a_call_without_pairs_gives_zeros(shapes):
    call = dense_call(*shapes, mask=banded, score_mod=learned(1, 2))
    assert not run(call).out.any()
    assert not any(x.any() for x in run_backward(call, normal_upstream(call)).values())


def test_explain_takes_functions_and_checks_them():
    call = dense_call((1, 2, 9, 4), score_mod=learned(1, 2))
    for mask in (banded, rapt.masks.causal(), rapt.block_mask(banded, 9, 9, heads=2)):
        assert rapt.explain(**call, mask=mask).backend == CPU_BACKENDS[0]
    with pytest.raises(rapt.ArgumentError, match="mask"):
        rapt.explain(**call, mask=rapt.block_mask(banded, 8, 9, heads=2))


def test_a_table_that_needs_a_gradient_is_refused_beside_numpy_arrays():
    x, table = np.ones((3, 1, 4), np.float32), torch.ones(3, requires_grad=True)
    with pytest.raises(rapt.UnsupportedError, match="table 0 of score_mod requires a gradient"):
        rapt.attention(x, x, x, score_mod=lambda s, b, h, p, j: s + table[j])
    # No gradient would flow through a mask.
    assert rapt.attention(x, x, x, mask=lambda b, h, p, j: table[j] > 0).all()


@needs_procfs
def test_a_new_closure_at_each_length_never_takes_quadratic_memory():
    def attend(length):
        ids, table = torch.arange(length) // 90, torch.zeros(length, requires_grad=True)
        call = dense_call((1, 1, length, 16), mask=lambda b, h, p, j: ids[p] == ids[j])
        out = entry_point(call)(**call, score_mod=lambda s, b, h, p, j: s + table[j])
        out.sum().backward()

    rapt.set_num_threads(2)
    for length in range(100, 1201, 100):
        attend(length)
    # One byte for each pair would be 64 MB.
    assert peak_growth_megabytes(lambda: attend(8192)) < 16
