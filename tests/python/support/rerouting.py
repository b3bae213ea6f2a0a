"""Counting the calls that the drop-ins serve."""

from contextlib import contextmanager

from rapt.compat import _count


@contextmanager
def serving(calls):
    """Asserts that exactly so many calls are served within the block."""
    before = sum(_count.counts().values())
    yield
    assert sum(_count.counts().values()) - before == calls
