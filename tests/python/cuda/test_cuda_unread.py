"""The tensor code that stands in for the host's checks on a GPU. It runs on any device."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rapt.compat.flash_attn._places import Arguments, Places
from rapt.compat.flex import _blocks

TABLE = torch.tensor([[7, 1, -1], [0, 5, 2], [3, -1, -1]])
SOUND = {
    "dense": {},
    "rows": {"cache_batch_idx": torch.tensor([4, 0, 2])},
    "pages": {"block_table": TABLE},
    "pages and rows": {"block_table": TABLE.flip(0), "cache_batch_idx": torch.tensor([2, 1, 0])},
}
# In each, sequence 1 is at fault.
FAULTY = {
    "a negative length": {"cache_seqlens": torch.tensor([4, -1, 0])},
    "no room": {"cache_seqlens": torch.tensor([4, 11, 0]), "rotary_cos": torch.empty(20, 2)},
    "a stray row": {"cache_batch_idx": torch.tensor([4, 8, 2])},
    "too much padding": {"cache_leftpad": torch.tensor([2, 13, 0])},
    "too few angles": {"rotary_cos": torch.empty(11, 2)},
}


def arguments(**changes):
    cache = torch.empty(8, 4 if "block_table" in changes else 12, 1, 4)
    given = {
        "q": torch.empty(3, 2, 1, 4),
        "k": torch.empty(3, 2, 1, 4),
        "k_cache": cache,
        "cache_seqlens": torch.tensor([4, 10, 0], dtype=torch.int32),
        "cache_leftpad": torch.tensor([2, 9, 0]),
        "rotary_cos": torch.empty(12, 2),
    }
    return Arguments(**dict.fromkeys(Arguments._fields) | given | changes)


def answers(places):
    return (
        places.table,
        places.key_mask(),
        places.rotary_rows(2, True),
        places.lengths(),
        places.slots(),
    )


@pytest.mark.parametrize("case", SOUND)
def test_a_kvcache_call_goes_where_it_does_on_the_cpu(case):
    call = arguments(**SOUND[case])
    pairs = zip(answers(Places(call, False)), answers(Places(call, True)), strict=True)
    for actual, expected in pairs:
        np.testing.assert_array_equal(actual.numpy(), np.asarray(expected))


@pytest.mark.parametrize("case", FAULTY)
def test_a_faulty_sequence_gets_a_bad_length_and_nothing_is_appended(case):
    call = arguments(**FAULTY[case])
    table, _, rows, lengths, slots = answers(Places(call, False))
    assert ((lengths < 0) | (lengths > 12)).tolist() == [False, True, False]
    assert (slots == -1).all()
    assert table.max() < len(call.k_cache)
    assert 0 <= rows.min() <= rows.max() < len(call.rotary_cos)


def test_nothing_is_appended_beside_a_stray_page():
    call = arguments(block_table=TABLE.masked_fill(TABLE == 5, 8))
    assert (answers(Places(call, False))[-1] == -1).all()


def test_only_the_wrong_rows_of_flexs_lists_are_marked():
    mask = SimpleNamespace(
        kv_num_blocks=torch.tensor([1, 3, 1, 0]),
        kv_indices=torch.tensor([[1, 99], [0, 1], [-4, 0], [0, 0]]),
        full_kv_num_blocks=torch.tensor([1, 0, 0, 1]),
        full_kv_indices=torch.tensor([[0, 0], [0, 0], [0, 0], [2, 0]]),
        seq_lengths=(16, 8),
        BLOCK_SIZE=(4, 4),
    )
    expected = [[_blocks.FULL, _blocks.PARTIAL], *[[_blocks.FAULTY] * 2] * 3]
    assert _blocks.of_unread_lists(mask).tolist() == [[expected]]
