"""The CUDA routes without a GPU. `make test-cuda` runs these, and names the stand-in driver."""

import os

import pytest

import rapt
from rapt import _native

if "stand_in" not in os.environ.get("RAPT_CUDA_DRIVER", ""):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _nothing_is_proved():
    """The tests then meet the same choices whatever the record of hardware runs holds."""
    _native.use_proofs("")


@pytest.fixture(autouse=True)
def _no_fault_is_left():
    yield
    rapt.check()
