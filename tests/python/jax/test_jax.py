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


def test_jax_starts_at_the_first_call_and_its_programs_finish_before_the_process():
    printed = run_python(
        """
        import atexit, os, sys, time, warnings
        import rapt

        assert "jax" not in sys.modules
        rapt.jax.attention
        assert "jax" in sys.modules and "flax" not in sys.modules and "torch" not in sys.modules
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if os.fork() == 0:
                os._exit(0)
        assert not [each for each in caught if "JAX" in str(each.message)]
        """,
        """
        import jax, numpy as np

        finished = []
        rapt.jax._buffers.attend = lambda *_: finished.append(time.sleep(0.1))
        atexit.register(lambda: print(len(finished)))
        jax.set_mesh(jax.make_mesh((2,), ("devices",), (jax.sharding.AxisType.Auto,)))
        x = jax.device_put(np.ones((1024, 1, 1024), np.float32))
        before, attention = jax.jit(lambda x: x[:, 0] @ x[:, 0]), jax.jit(rapt.jax.attention)
        attention(x, x, x, bias=before(x)).block_until_ready()
        for _ in range(2):  # These wait for the bias in XLA's threads. Their results are dropped.
            attention(x, x, x, bias=before(x))
        """,
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="2",
    )
    assert printed == "6"  # Three programs on each device.
