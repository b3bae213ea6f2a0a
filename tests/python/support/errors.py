"""What every refusal of bad input must do."""

import re

import pytest

from support.arrays import to_torch
from support.calls import entry_point

UNTOUCHED = 7.0


def assert_names(error, *words):
    """The message holds each word whole: "q" is not found in "q_start", nor "3" in "32"."""
    for word in words:
        found = re.search(rf"(?<!\w){re.escape(str(word))}(?!\w)", str(error))
        assert found, f"the message does not mention {word}: {error}"


def assert_refused(call, error_type, *words):
    """`call` raises `error_type`, mentions `words` and leaves `out`, full of UNTOUCHED, alone."""
    with pytest.raises(error_type) as raised:
        entry_point(call)(**call)
    assert_names(raised.value, *words)
    assert (to_torch(call["out"]) == UNTOUCHED).all()
