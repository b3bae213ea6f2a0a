"""rapt.jax's callback on a GPU. JAX cannot use the stand-in, so the test takes XLA's part."""

import sys
from types import SimpleNamespace

import pytest
import torch
from stand_in import GpuArray, count, side_stream

import rapt
from support.accuracy import assert_same_bits
from support.calls import dense_call


@pytest.mark.skipif(sys.version_info < (3, 11), reason="JAX needs Python 3.11")
def test_a_pass_is_queued_on_the_stream_of_xla():
    import jax

    from rapt.jax import _buffers
    from rapt.jax._operands import Operands, split

    call = dense_call((2, 2, 9, 16), (2, 1, 12, 16), causal=True, dropout=0.3)
    call |= {key: GpuArray(call[key]) for key in "qkv"}
    expected = rapt.attention(**call, seed=5).fetch()
    settings, inputs = split(call | {"_seed_array": GpuArray(torch.tensor(5, dtype=torch.uint32))})
    results = [GpuArray(torch.zeros(size)) for size in (expected.shape, (2, 2, 9), (2, 2, 9, 2))]
    buffers, tree = jax.tree.flatten(Operands(inputs))

    with side_stream() as stream:
        waits = count("synchronisations")
        launch = _buffers.Launch(_buffers.attend, settings, ())
        launch._run(tree, SimpleNamespace(stream=stream), results, *buffers)
        assert count("synchronisations") == waits
        assert not results[0].fetch().any()  # That waits for the default stream alone.
    assert_same_bits(results[0].fetch(), expected)
