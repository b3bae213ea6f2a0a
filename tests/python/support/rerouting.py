"""Counting the calls that the drop-ins serve, and those that are left to PyTorch."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.testing import assert_close

from rapt.compat import _count, install


@contextmanager
def serving(calls):
    """Asserts that exactly so many calls are served within the block."""
    before = sum(_count.counts().values())
    yield
    assert sum(_count.counts().values()) - before == calls


@contextmanager
def leaving(words, calls=1):
    """Asserts that exactly so many calls are left to PyTorch, for a reason with these words."""
    before = Counter(_count.counts_left())
    yield
    left = Counter(_count.counts_left()) - before
    assert left.total() == calls, left
    assert all(words in reason for reason in left), left


def assert_unharmed(program, *, served=0, left=("", 0)):
    """The program gives the same when rerouted as on PyTorch alone, with its calls so divided."""
    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    with install(), serving(served), leaving(*left):
        actual = program()
    assert_close(actual, expected)
