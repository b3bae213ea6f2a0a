"""Runs the tests in `isolated`, and checks that nothing else needs JAX."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import DEADLINE_SECONDS, run_python

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="JAX needs Python 3.11")


def test_the_isolated_tests_pass():
    folder = Path(__file__).with_name("isolated")
    # Without the outer conftest.py, PyTorch is not imported.
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "--confcutdir", folder]
    finished = subprocess.run(
        [*command, folder], capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_jax_is_imported_on_first_use_and_starts_at_the_first_call():
    run_python(
        """
        import os, sys, warnings
        import rapt

        assert "jax" not in sys.modules
        rapt.jax.attention
        assert "jax" in sys.modules and "flax" not in sys.modules and "torch" not in sys.modules
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if os.fork() == 0:
                os._exit(0)
        assert not [each for each in caught if "JAX" in str(each.message)]
        """
    )
