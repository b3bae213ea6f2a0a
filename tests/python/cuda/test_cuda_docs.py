"""The CUDA back ends take and refuse the types and head sizes that the manual says they do."""

import functools

import pytest
from stand_in import GpuArray

import rapt
from support.backend_table import CLAIMS, calls_on

# The plain calls on contiguous arrays, which are all that a GpuArray can be.
INPUTS = {
    entry: call.args
    for entry, call in calls_on("cpu").items()
    if isinstance(call, functools.partial) and not call.keywords
    if all(array.is_contiguous() for array in call.args)
}


@pytest.mark.parametrize("name", ["cuda-sm90", "cuda-sm80", "cuda-generic"])
def test_a_back_end_is_granted_where_the_table_says_yes(name):
    def claim_for(arrays):
        try:
            rapt.explain(*map(GpuArray, arrays), backend=name)
        except rapt.BackendError:
            return "no"
        return "yes"

    found = {entry: claim_for(arrays) for entry, arrays in INPUTS.items()}
    assert {"float64", "Head sizes up to 1,024"} <= set(found)
    assert found == {entry: CLAIMS[name][entry] for entry in INPUTS}
