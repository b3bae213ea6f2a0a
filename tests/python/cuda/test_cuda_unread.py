"""The tensor code that stands in for the host's checks on a GPU. It runs on any device."""

from types import SimpleNamespace

import torch

from rapt.compat.flex import _blocks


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
