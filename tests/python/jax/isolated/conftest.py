"""Run these alone, with --confcutdir set to this folder, as ../test_jax.py does."""

import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
# The programs are tiny, so compiling them is nearly all of the time.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def in_32_bits():
    """JAX's default, where the other tests have float64."""
    with jax.enable_x64(False):
        yield
