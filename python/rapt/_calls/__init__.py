"""Rapt's operations, and their calls, for arrays of any library.

A call is a dict of the arguments that were given. C++ reads it in one step, and comes back to its
operation only for a value that is not plain, such as a list or a function.
"""

from rapt._calls.operation import Operation
from rapt._calls.operations import (
    ATTEND,
    ATTEND_CACHED,
    DIFFERENTIATE,
    MERGE,
    WEIGH,
    WEIGH_KEYS,
    WRITE_CACHE,
)
from rapt._calls.parameters import Call

__all__ = [
    "ATTEND",
    "ATTEND_CACHED",
    "DIFFERENTIATE",
    "MERGE",
    "WEIGH",
    "WEIGH_KEYS",
    "WRITE_CACHE",
    "Call",
    "Operation",
]
