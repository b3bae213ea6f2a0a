"""Lets JAX's programs finish before Python does.

JAX returns before a program has run. A callback that begins while the interpreter is shutting down
can never have the GIL, and the process then aborts or hangs.
"""

import atexit
import contextlib
import functools
import os

import jax
import numpy as np


@functools.cache
def wait_at_exit() -> None:
    """Exit handlers run last to first, so this one comes before JAX's own."""
    atexit.register(_wait)
    # A child has none of the threads that run the programs.
    os.register_at_fork(after_in_child=lambda: atexit.unregister(_wait))


def _wait() -> None:
    # These follow any programs whose results were dropped. XLA keeps one order for a thread's
    # programs on each device, and another for those that span devices.
    devices = jax.local_devices()
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, "devices"), jax.P())
    with jax.set_mesh(None):
        last = [-jax.device_put(np.float32(0), where) for where in (*devices, everywhere)]
    for array in (*last, *jax.live_arrays()):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            array.block_until_ready()
