"""Dropout keeps each pair by a fair, independent draw that follows (seed, b, h, p, j) alone."""

import itertools
import math

import pytest
import torch

import rapt
from support.accuracy import assert_same_bits, check, check_gradients
from support.arrays import map_arrays, to_numpy
from support.calls import dense_call, offsets_of, run
from support.dropout import kept_pairs
from support.gradients import normal_upstream, run_backward

DROPOUT = {"dropout": 0.3, "seed": 7}
GRID = (8, 8, 128, 128)
# The seeds are fixed, so no test is flaky; a fair generator strays this far once in 10^8 draws.
SIGMAS = 5.8


def identity_call(batch, heads, q_length, k_length, dtype=torch.float32, **options):
    """A call whose output is its weights after dropout."""
    call = dense_call((batch, heads, q_length, 4), (batch, 1, k_length, 4), dtype=dtype, **options)
    return call | {"v": torch.eye(k_length, dtype=dtype).expand(batch, 1, -1, -1)}


def standardised(dropout, seed, grid=GRID, **options):
    """The draws, moved to a mean of 0 and a variance of 1 if they are fair."""
    kept = kept_pairs(grid, dropout=dropout, seed=seed, **options)
    return (kept.double() - (1 - dropout)) / math.sqrt(dropout * (1 - dropout))


def assert_mean_is_zero(draws):
    assert abs(draws.sum()) < SIGMAS * math.sqrt(draws.numel())


def neighbours(draws, axis, distance=1):
    """The product of each draw with the one at `distance` along `axis`."""
    length = draws.shape[axis] - distance
    return draws.narrow(axis, 0, length) * draws.narrow(axis, distance, length)


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.3, 0.5, 0.9, 0.999])
def test_the_share_of_dropped_pairs_is_the_probability(dropout):
    assert_mean_is_zero(standardised(dropout, seed=1))


@pytest.mark.parametrize("axis", range(4), ids="bhpj".__getitem__)
def test_no_sequence_head_query_or_key_is_favoured(axis):
    for draws in standardised(0.1, seed=2).unbind(axis):
        assert_mean_is_zero(draws)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
@pytest.mark.parametrize("axis", range(4), ids="bhpj".__getitem__)
def test_draws_along_an_axis_are_uncorrelated_at_every_distance(dropout, axis):
    draws = standardised(dropout, seed=3)
    for distance in range(1, min(GRID[axis], 65)):
        assert_mean_is_zero(neighbours(draws, axis, distance))


@pytest.mark.parametrize("axes", list(itertools.combinations(range(4), 2)), ids=str)
def test_no_two_indices_are_merely_added_or_interchangeable(axes):
    draws, (first, second) = standardised(0.5, seed=4, q_start=0), axes
    side = min(GRID[first], GRID[second])
    square = draws.movedim(axes, (-2, -1))[..., :side, :side]
    above = torch.ones(side, side, dtype=torch.bool).triu(1)
    assert_mean_is_zero((square * square.mT)[..., above])
    assert_mean_is_zero(square[..., 1:, 1:] * square[..., :-1, :-1])
    assert_mean_is_zero(square[..., 1:, :-1] * square[..., :-1, 1:])
    # A hash that joins one word for each index by xor makes the corners of a rectangle cancel.
    assert_mean_is_zero(neighbours(neighbours(draws, first), second))


def test_no_two_rows_and_no_two_keys_share_their_draws():
    draws = standardised(0.5, seed=5, grid=(2, 2, 256, 1024)).flatten(0, 2).float()
    for lines in (draws, draws.T):
        overlap = (lines @ lines.T).fill_diagonal_(0)
        assert overlap.abs().max() < SIGMAS * math.sqrt(lines.shape[1])


@pytest.mark.parametrize("other", [1, 2, -1, 2**31, 2**32, 2**62, -(2**63)])
def test_seeds_are_independent(other):
    first, second = standardised(0.5, seed=0), standardised(0.5, seed=other)
    assert_mean_is_zero(first * second)
    for axis in range(4):  # Nor is one mask the other, moved by a step.
        for step in (-1, 1):
            assert_mean_is_zero(first * second.roll(step, axis))


@pytest.mark.parametrize("q_start", [-128, 2**16, 2**32, 2**40])
def test_distant_positions_have_draws_of_their_own(q_start):
    near, far = (standardised(0.5, seed=6, q_start=start) for start in (0, q_start))
    assert_mean_is_zero(near * far)


def test_every_back_end_and_type_drops_the_same_pairs(backend, dtype, queries):
    expected = kept_pairs((2, 3, queries, 150), **DROPOUT, backend="reference")
    call = identity_call(2, 3, queries, 150, dtype, scale=0.1, **DROPOUT)
    assert torch.equal(check(call, backend).out != 0, expected)


def test_the_backward_pass_replays_the_mask(backend, dtype, queries):
    call = dense_call((2, 3, queries, 4), (2, 3, 150, 4), value_dim=queries, dtype=dtype, scale=0.1)
    # With the identity as the gradient of the output, that of V is the weights after dropout.
    identity = torch.eye(queries, dtype=dtype).expand(2, 3, -1, -1)
    gradients = check_gradients(call | DROPOUT, backend, (identity, None))
    assert torch.equal(gradients["v"].mT != 0, kept_pairs((2, 3, queries, 150), **DROPOUT))


def test_a_smaller_call_draws_a_corner_of_the_same_mask(backend):
    options = {**DROPOUT, "q_start": 0, "backend": backend}
    whole = kept_pairs((3, 4, 200, 300), **options)
    assert torch.equal(kept_pairs((2, 3, 17, 131), **options), whole[:2, :3, :17, :131])


def test_several_batch_axes_number_their_sequences_in_order(backend):
    flat = kept_pairs((6, 2, 9, 40), **DROPOUT, backend=backend)
    assert torch.equal(kept_pairs((2, 3, 2, 9, 40), **DROPOUT, backend=backend).flatten(0, 1), flat)


def test_decoding_drops_what_the_prefill_drops(backend):
    prefill = kept_pairs((2, 4, 200, 200), **DROPOUT, backend=backend)
    for length, rows in [(1, 1), (64, 1), (65, 3), (130, 50), (200, 1)]:
        step = kept_pairs((2, 4, rows, length), **DROPOUT, backend=backend)
        assert torch.equal(step, prefill[:, :, length - rows : length, :length])


def test_a_long_decoding_step_drops_what_a_block_of_queries_drops(backend):
    block = kept_pairs((1, 1, 20, 5000), **DROPOUT)
    assert torch.equal(kept_pairs((1, 1, 1, 5000), **DROPOUT, backend=backend), block[:, :, -1:])


def test_packed_sequences_drop_what_a_dense_batch_drops(backend):
    lengths = [70, 0, 1, 33]
    offsets, dense = offsets_of(lengths, first=2), kept_pairs((4, 2, 70, 70), **DROPOUT)
    keys = torch.cat([torch.zeros(2, 70), *(torch.eye(70)[:length] for length in lengths)])[:, None]
    out = rapt.attention_packed(
        keys.expand(-1, 2, -1), keys, keys, offsets, offsets, **DROPOUT, backend=backend
    )
    for b, length in enumerate(lengths):
        own = out[offsets[b] : offsets[b + 1], :, :length].transpose(0, 1)
        assert torch.equal(own != 0, dense[b, :, :length, :length])


def test_hiding_a_pair_moves_no_other_draw(backend, queries):
    mask = torch.rand(2, 3, queries, 150) < 0.7
    mask[..., :64] = False
    out = run(identity_call(2, 3, queries, 150, mask=mask, **DROPOUT), backend).out
    assert torch.equal(out != 0, kept_pairs(mask.shape, **DROPOUT) & mask)


def test_the_thread_count_the_layout_and_the_kind_of_array_change_no_bit(backend):
    call = dense_call((2, 2, 300, 8), causal=True, **DROPOUT)
    expected = run(call, backend)
    swapped = call | {name: call[name].transpose(1, 2) for name in "qkv"} | {"layout": "bshd"}
    for threads in (1, 3):
        rapt.set_num_threads(threads)
        out, lse = run(map_arrays(to_numpy, swapped), backend)
        assert_same_bits((out.transpose(1, 2), lse), expected)


@pytest.mark.parametrize("dropout", [0.5, 1.0])
def test_the_lse_is_taken_before_dropout(backend, queries, dropout):
    call = dense_call((1, 2, queries, 8), (1, 1, 90, 8), sinks=torch.randn(2))
    assert_same_bits(
        run(call | {"dropout": dropout, "seed": 1}, backend).lse, run(call, backend).lse
    )


def test_a_probability_of_one_gives_zeros(backend, dtype, queries):
    call = dense_call((1, 2, queries, 8), (1, 1, 90, 8), dtype=dtype, dropout=1.0, seed=1)
    call |= {"bias": torch.randn(queries, 90), "sinks": torch.randn(2)}
    assert (check(call, backend).out == 0).all()
    gradients = run_backward(call, normal_upstream(call), backend)
    assert all((gradient == 0).all() for gradient in gradients.values())
    assert check_gradients(call, backend, normal_upstream(call, lse=True))["q"].any()


def test_a_tiny_probability_drops_nothing(backend):
    assert kept_pairs((1, 4, 256, 256), dropout=1e-12, seed=1, backend=backend).all()


@pytest.mark.parametrize("convert", [torch.Tensor.detach, to_numpy], ids=["torch", "numpy"])
def test_without_a_seed_each_call_draws_a_new_mask(convert):
    call = map_arrays(convert, identity_call(1, 1, 32, 32, dropout=0.5))
    assert not torch.equal(run(call).out, run(call).out)
