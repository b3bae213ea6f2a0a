"""Another library's CUDA arrays, through the real launch code and kernels, on the emulator."""

import pickle

import numpy as np
import pytest
import torch
from stand_in import GpuArray, OrderedArray, count, fetched

import rapt
from rapt import _native
from rapt._arrays import view
from support.accuracy import Expectation, assert_same_bits
from support.arrays import map_arrays, to_numpy
from support.caches import in_cache, quantise, with_token_scales
from support.calls import dense_call, entry_point, packed_call
from support.errors import assert_names
from support.training import full_call


def run(call, kind=GpuArray, **on_host):
    return fetched(entry_point(call)(**map_arrays(kind, call) | on_host, return_lse=True))


def small_call(**options):
    return dense_call((2, 2, 9, 16), (2, 1, 12, 16), **options)


def test_the_back_ends_are_listed_fastest_first():
    assert rapt.backends()[:3] == ["cuda-sm90", "cuda-sm80", "cuda-generic"]


@pytest.mark.parametrize(
    ("dtype", "gpu", "backend"),
    [
        (torch.bfloat16, 0, "cuda-sm80"),
        (torch.float32, 0, "cuda-generic"),
        (torch.float16, 3, "cuda-generic"),  # Turing.
    ],
)
def test_a_call_is_answered_in_kind_on_its_gpu(dtype, gpu, backend):
    call = dense_call((1, 4, 70, 64), (1, 2, 90, 64), dtype=dtype, causal=True)
    arrays = map_arrays(lambda x: GpuArray(x, gpu), call)
    assert rapt.explain(**arrays).backend == backend
    results = rapt.attention(**arrays, return_lse=True)
    assert [(type(x), x.__dlpack_device__()) for x in results] == [(GpuArray, (2, gpu))] * 2
    Expectation(call).check(fetched(results))


@pytest.mark.parametrize("storage", ["dense", "packed"])
def test_every_option_means_what_it_does_on_the_cpu(storage):
    """The oracle has its dropout pattern from the CPU."""
    call = full_call(storage)
    Expectation(call).check(run(call))


def test_lists_and_numpy_arrays_are_brought_to_the_gpu():
    call = full_call("packed")
    listed = {name: call[name].tolist() for name in ("q_start", "cu_seqlens_q", "cu_seqlens_k")}
    arrays = {name: to_numpy(call[name]) for name in ("key_mask", "alibi", "sinks")}
    reversed_mask = to_numpy(call["mask"].flip(1))[:, ::-1]
    Expectation(call).check(run(call, **listed, **arrays, mask=reversed_mask))


def test_a_seed_may_lie_on_the_gpu():
    call = small_call(dropout=0.5, seed=-7)
    Expectation(call).check(run(call, seed=GpuArray(torch.tensor(-7))))


@pytest.mark.parametrize("place", [GpuArray, to_numpy, torch.clone], ids=["gpu", "numpy", "torch"])
def test_functions_read_tables_from_anywhere(place):
    ids, gains = torch.arange(12) // 5, torch.randn(2, 12)

    def functions(ids, gains, shift):
        return {
            "mask": rapt.masks.documents(ids),
            "score_mod": lambda s, b, h, p, j: s + rapt.table(gains)[h, j] * shift,
        }

    call, shift = small_call(), torch.tensor(0.5)
    results = run(call, **functions(place(ids), place(gains), shift))
    Expectation(call | functions(ids, gains, shift)).check(results)


def test_a_block_mask_is_built_from_the_gpus_tables_and_copied_there_once():
    ids = torch.arange(12) // 5
    mask = rapt.block_mask(rapt.masks.documents(GpuArray(ids)), 12, 12)
    assert pickle.dumps(mask) == pickle.dumps(rapt.block_mask(rapt.masks.documents(ids), 12, 12))
    call = small_call(mask=mask)
    Expectation(call).check(run(call))

    arrays, before = map_arrays(OrderedArray, call), count("synchronisations")
    results = rapt.attention(**arrays, return_lse=True)
    assert count("synchronisations") == before
    Expectation(call).check(fetched(results))


@pytest.mark.parametrize(("kind", "waits"), [(GpuArray, 1), (OrderedArray, 0)])
def test_a_call_waits_only_for_a_library_that_may_use_another_stream(kind, waits):
    call = small_call()
    arrays = map_arrays(kind, call | {"out": torch.zeros(2, 2, 9, 16)})
    rapt.attention(**arrays)
    before = count("synchronisations")
    assert rapt.attention(**arrays) is arrays["out"]
    assert count("synchronisations") - before == waits
    assert set(arrays["q"].streams) == {1}
    Expectation(call).check_output(arrays["out"].fetch())


def test_an_array_from_the_host_is_sent_without_a_wait_and_may_change_at_once():
    calls = [small_call(bias=torch.randn(9, 12), alibi=[0.5, 0.25]) for _ in range(3)]
    arrays, bias = [map_arrays(OrderedArray, call) for call in calls], np.empty((9, 12), np.float32)
    rapt.attention(**arrays[0])
    # The stand-in counts a copy from pageable memory as a wait, and makes none until a real wait.
    results, before = [], count("synchronisations")
    for call, on_gpu in zip(calls, arrays, strict=True):
        bias[...] = call["bias"]
        results.append(rapt.attention(**on_gpu | {"bias": bias}, return_lse=True))
    bias[...] = np.nan
    assert count("synchronisations") == before
    for call, result in zip(calls, results, strict=True):
        Expectation(call).check(fetched(result))


@pytest.mark.parametrize("keeps_up", [True, False])
def test_staging_memory_is_reused_only_once_its_copies_have_run(keeps_up):
    """Together the arrays fill both staging buffers twice, and some lie across the two."""
    sources = [
        np.random.default_rng(n).integers(256, size=5 << 20, dtype=np.uint8) for n in range(7)
    ]
    copies, waits = [], 0
    for source in sources:
        before = count("synchronisations")
        copies.append(
            OrderedArray.from_dlpack(_native.upload("x", view("x", source), 0).to_dlpack())
        )
        waits += count("synchronisations") - before
        if keeps_up:
            copies[-1].fetch()
    assert (waits == 0) == keeps_up
    for copy, source in zip(copies, sources, strict=True):
        assert np.array_equal(copy.fetch().numpy(), source)


def test_a_call_on_the_cpu_asks_nothing_of_the_gpu():
    before = [count(event) for event in ("launches", "allocations", "synchronisations")]
    rapt.attention(**small_call())
    assert [count(event) for event in ("launches", "allocations", "synchronisations")] == before


@pytest.mark.parametrize("place", [torch.clone, lambda x: GpuArray(x, 1)], ids=["cpu", "cuda:1"])
def test_an_array_on_another_device_is_named(place):
    with pytest.raises(rapt.ArgumentError) as raised:
        run(small_call(), bias=place(torch.zeros(9, 12)))
    assert_names(raised.value, "bias", "cuda:0")


def test_the_host_never_reads_the_gpus_memory():
    with pytest.raises(rapt.ArgumentError, match="mask"):
        rapt.attention(**small_call(), mask=rapt.masks.documents(GpuArray(torch.zeros(12).long())))


def test_a_bad_offset_is_raised_by_check_and_the_gpu_stays_usable():
    call = packed_call([3, 4], [5, 6])
    arrays = map_arrays(OrderedArray, call)
    rapt.attention_packed(**arrays)
    out = rapt.attention_packed(
        **arrays | {"cu_seqlens_k": OrderedArray(torch.tensor([0, 5, 99]).int())}
    )
    with pytest.raises(rapt.ArgumentError, match="cu_seqlens_k"):
        rapt.check()
    assert out.fetch().isnan().any()
    Expectation(call).check(run(call))


def test_a_stray_table_read_is_raised_by_check():
    short = OrderedArray(torch.zeros(5).long())
    run(small_call(), OrderedArray, mask=rapt.masks.documents(short))
    with pytest.raises(rapt.TableIndexError, match="mask"):
        rapt.check()


def test_a_paged_cache_is_read():
    call = packed_call([1, 3], [21, 7], causal=True)
    arrays = map_arrays(GpuArray, in_cache(call, page_size=4)) | {"kv_lengths": [21, 7]}
    Expectation(call).check(fetched(rapt.attention_cached(**arrays, return_lse=True)))


def test_a_write_quantises_as_on_the_cpu():
    k, v = torch.randn(2, 3, 2, 8)
    caches = [GpuArray(torch.zeros(2, 4, 2, 8, dtype=torch.int8)) for _ in "kv"]
    scales = {"k_scale": 0.125, "v_scale": np.array([0.25, 0.0625])}
    rapt.write_cache(*caches, GpuArray(k), GpuArray(v), [6, -1, 1], **scales)
    for cache, tokens, scale in zip(caches, (k, v), scales.values(), strict=True):
        expected = torch.zeros(8, 2, 8, dtype=torch.int8)
        expected[[6, 1]] = quantise(tokens[[0, 2]], torch.int8, scale)
        assert torch.equal(cache.fetch().flatten(0, 1), expected)


def test_token_scales_are_found_and_read():
    call = packed_call([2], [7], causal=True)
    narrow, exact = with_token_scales(call, torch.int8)
    blank = {
        name: GpuArray(torch.zeros_like(narrow[name][None])) for name in ("k_scale", "v_scale")
    }
    caches = [GpuArray(torch.zeros_like(narrow[name][None])) for name in "kv"]
    tokens = GpuArray(call["k"]), GpuArray(call["v"]), list(range(7))
    with pytest.raises(rapt.ArgumentTypeError, match="k_scale is a NumPy array"):
        rapt.write_cache(*caches, *tokens, **blank | {"k_scale": narrow["k_scale"][None].numpy()})
    rapt.write_cache(*caches, *tokens, **blank)
    assert torch.equal(blank["v_scale"].fetch()[0], narrow["v_scale"])
    result = rapt.attention_cached(
        GpuArray(call["q"]),
        *caches,
        [7],
        cu_seqlens_q=[0, 2],
        causal=True,
        return_lse=True,
        **blank,
    )
    Expectation(exact).check(fetched(result))


def test_partial_results_are_merged():
    call = small_call()
    halves = [
        call | {name: call[name][:, :, keys] for name in "kv"} for keys in (slice(5), slice(5, 12))
    ]
    parts = [rapt.attention(**map_arrays(GpuArray, half), return_lse=True) for half in halves]
    Expectation(call).check(fetched(rapt.merge(*zip(*parts, strict=True), layout="bhsd")))


def test_the_back_end_can_be_chosen_and_a_cpus_is_refused():
    call = dense_call((1, 2, 20, 64), dtype=torch.bfloat16)
    arrays = map_arrays(GpuArray, call)
    with rapt.use_backend("cuda-generic"):
        assert rapt.explain(**arrays).backend == "cuda-generic"
        assert_same_bits(run(call), run(call, backend="cuda-generic"))
    with pytest.raises(rapt.BackendError, match="cpu-generic"):
        run(call, backend="cpu-generic")
