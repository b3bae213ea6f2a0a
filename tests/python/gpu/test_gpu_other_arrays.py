"""CuPy's and JAX's arrays on a GPU, against the oracle. Each library's tests need it installed."""

import numpy as np
import pytest
import torch

import rapt
from support.accuracy import Expectation
from support.arrays import map_arrays, to_numpy, to_torch
from support.caches import in_cache
from support.calls import Result, dense_call, entry_point, packed_call
from support.gpu import raise_faults
from support.training import full_call


class CuPy:
    half = torch.float16  # Not every release has bfloat16.

    def __init__(self):
        self.module = pytest.importorskip("cupy")
        self.array_type = self.module.ndarray

    def send(self, tensor):
        return self.module.asarray(to_numpy(tensor))

    def fetch(self, array):
        return to_torch(array.get())


class Jax:
    half = torch.bfloat16

    def __init__(self):
        pytest.importorskip("jaxlib")  # Without JAX, "jax" would find the folder of tests.
        self.module = pytest.importorskip("jax")
        self.array_type = self.module.Array
        self._gpu = self.module.devices()[0]
        if self._gpu.platform != "gpu":
            pytest.skip("JAX has no CUDA plugin")

    def send(self, tensor):
        return self.module.device_put(to_numpy(tensor), self._gpu)

    def fetch(self, array):
        return to_torch(np.asarray(array))


@pytest.fixture
def cupy(device):
    return CuPy()


@pytest.fixture
def jax(device, monkeypatch):
    # JAX would take three quarters of the GPU's memory from the tests that follow.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return Jax()


@pytest.fixture(params=["cupy", "jax"])
def library(request):
    return request.getfixturevalue(request.param)


def run(library, call, **replaced):
    arrays = map_arrays(library.send, call) | replaced
    return fetched(library, entry_point(call)(**arrays, return_lse=True))


def fetched(library, results):
    for array in results:
        assert isinstance(array, library.array_type)
        assert tuple(array.__dlpack_device__()) == (2, 0)  # CUDA's first device.
    return Result(*map(library.fetch, results))


def plain_call(library, **options):
    return dense_call((2, 4, 150, 64), (2, 2, 200, 64), dtype=library.half, **options)


def test_a_call_is_answered_in_kind(library):
    call = plain_call(library, causal=True)
    Expectation(call).check(run(library, call))


@pytest.mark.parametrize("storage", ["dense", "packed"])
def test_every_option_means_what_it_does_on_the_cpu(library, storage):
    call = full_call(storage)
    Expectation(call).check(run(library, call))


def test_arrays_from_the_host_may_change_as_soon_as_the_call_returns(library):
    """Together the biases fill the pinned staging memory several times."""
    call = dense_call((1, 2, 600, 16), (1, 1, 2000, 16), alibi=[0.5, 0.25])
    arrays, bias = map_arrays(library.send, call), np.empty((600, 2000), np.float32)
    biases, results = torch.randn(8, *bias.shape), []
    rapt.attention(**arrays, bias=np.zeros_like(bias))  # It compiles the kernel, which waits.
    torch.cuda._sleep(10**9)  # The copies queue up behind this, on the default stream.
    for values in biases:
        bias[...] = values
        results.append(rapt.attention(**arrays, bias=bias, return_lse=True))
    bias[...] = np.nan
    for values, result in zip(biases, results, strict=True):
        Expectation(call | {"bias": values}).check(fetched(library, result))


@pytest.mark.parametrize("form", ["function", "block mask"])
def test_a_mask_reads_its_table(library, form):
    ids = torch.arange(200) // 70
    mask = rapt.masks.documents(library.send(ids))
    if form == "block mask":
        mask = rapt.block_mask(rapt.masks.documents(ids.numpy()), 200, 200)
    call = plain_call(library, mask=rapt.masks.documents(ids))
    Expectation(call).check(run(library, call, mask=mask))


def test_a_paged_cache_is_read(library):
    call = packed_call([1, 3], [1500, 7], dim=64, dtype=library.half, causal=True)
    arrays = map_arrays(library.send, in_cache(call, page_size=16))
    Expectation(call).check(fetched(library, rapt.attention_cached(**arrays, return_lse=True)))


def test_a_bad_offset_is_named_and_the_gpu_stays_usable(library):
    call = packed_call([3, 4], [5, 6])
    spoiled = library.send(torch.tensor([0, 5, 99], dtype=torch.int32))
    with pytest.raises(rapt.ArgumentError, match="cu_seqlens_k"):
        raise_faults(lambda: run(library, call, cu_seqlens_k=spoiled))
    Expectation(call).check(run(library, call))


def test_cupy_gets_its_result_in_out(cupy):
    call = plain_call(cupy)
    out = cupy.send(torch.zeros_like(call["q"]))
    assert rapt.attention(**map_arrays(cupy.send, call), out=out) is out
    Expectation(call).check_output(cupy.fetch(out))


def test_a_call_is_ordered_with_another_stream_of_cupys(cupy):
    call = plain_call(cupy)
    arrays, late = map_arrays(cupy.send, call), cupy.send(torch.zeros_like(call["q"]))
    rapt.attention(**arrays, return_lse=True)  # It compiles the kernel, which waits.
    torch.cuda.synchronize()
    with cupy.module.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(10**8)  # A call that did not wait would run meanwhile, on zeros.
        cupy.module.copyto(late, arrays["q"])
        results = fetched(cupy, rapt.attention(**arrays | {"q": late}, return_lse=True))
    Expectation(call).check(results)


def test_a_call_waits_for_what_jax_is_still_computing(jax):
    @jax.module.jit
    def slowly(q, zeros):
        product = jax.module.lax.fori_loop(0, 50, lambda _, x: x @ x, zeros)
        return q + product[0, 0].astype(q.dtype)

    call = plain_call(jax)
    arrays, zeros = map_arrays(jax.send, call), jax.send(torch.zeros(4096, 4096))
    rapt.attention(**arrays, return_lse=True)  # It compiles the kernel, which waits.
    results = rapt.attention(**arrays | {"q": slowly(arrays["q"], zeros)}, return_lse=True)
    Expectation(call).check(fetched(jax, results))
