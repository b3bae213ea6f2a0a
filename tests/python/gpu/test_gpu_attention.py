"""The native API on CUDA tensors, against the oracle."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rapt
from support.accuracy import Expectation, GradientExpectation, assert_same_bits
from support.arrays import to_numpy
from support.caches import dequantise, in_cache, quantise, run_cached
from support.calls import Result, dense_call, packed_call, run
from support.devices import on, on_host
from support.gpu import check_both_passes, raise_faults
from support.gradients import differentiate, normal_upstream
from support.training import as_function, assert_identical, full_call, functions_for, train

BF16 = torch.bfloat16


def plain_call(dtype=BF16, **options):
    return dense_call((2, 4, 150, 64), (2, 2, 200, 64), dtype=dtype, **options)


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [(BF16, None), (torch.float16, None), (BF16, "cuda-generic"), (torch.float64, None)],
)
def test_both_passes(device, dtype, backend):
    check_both_passes(device, plain_call(dtype, causal=True), backend)


def test_the_tensor_cores_are_chosen_where_there_are_any(device):
    has_them = torch.cuda.get_device_capability(device) >= (8, 0)
    call = on(device, plain_call()) | {"alibi": [0.5] * 4}
    assert rapt.explain(**call).backend.startswith("cuda-sm" if has_them else "cuda-generic")


@pytest.mark.parametrize("storage", ["dense", "packed"])
def test_every_option_means_what_it_does_on_the_cpu(device, storage):
    """The oracle has its dropout pattern from the CPU."""
    check_both_passes(device, full_call(storage))


@pytest.mark.parametrize("form", ["function", "block mask"])
def test_functions_and_their_gradients(device, form):
    """The mask's table stays on the CPU."""
    check_both_passes(device, full_call("dense") | functions_for(form))


def test_lists_and_numpy_arrays_are_brought_to_the_gpu(device):
    call = full_call("packed")
    listed = {name: call[name].tolist() for name in ("q_start", "cu_seqlens_q", "cu_seqlens_k")}
    arrays = {name: to_numpy(call[name]) for name in ("key_mask", "mask", "alibi")}
    check_both_passes(device, call, **listed, **arrays)


def test_a_table_on_the_cpu_gets_its_gradient_there(device):
    call = full_call("dense") | functions_for("function")
    check_both_passes(device, call, score_mod=call["score_mod"])


def test_a_block_mask_is_the_same_value_on_every_device(device):
    ids = torch.arange(200) // 70
    mask = rapt.block_mask(rapt.masks.documents(ids), 200, 200)
    moved = mask.pin_memory().to(device, non_blocking=True)
    assert moved.device == copy.copy(moved).device == str(device)
    assert rapt.block_mask(rapt.masks.documents(ids.to(device)), 200, 200) == mask
    assert pickle.dumps(moved) == pickle.dumps(mask)
    assert (moved.blocks() == mask.blocks()).all()
    check_both_passes(device, plain_call(mask=mask), mask=moved)


def test_dropout_draws_from_the_gpus_generator(device):
    call, state = on(device, plain_call(dropout=0.5)), torch.get_rng_state()
    first, second = run(call).out, run(call).out
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(run(call).out, first)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_gives_the_plain_gradients(device, reentrant):
    attend, inputs = as_function(on(device, full_call("dense", seed=None)))
    torch.manual_seed(0)
    expected = train(attend, inputs)
    torch.manual_seed(0)
    actual = train(lambda *x: checkpoint(attend, *x, use_reentrant=reentrant), inputs)
    assert_identical(actual, expected)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_fixes_the_bits_of_shared_gradients(device):
    def attend(x, bias, table):
        return rapt.attention(x, x, x, bias=bias, score_mod=lambda s, b, h, p, j: s + table[j % 8])

    inputs = [torch.randn(shape, device=device) for shape in [(8, 512, 4, 16), (1, 512), (8,)]]
    expected = train(attend, inputs)
    for _ in range(10):
        assert_identical(train(attend, inputs), expected)


def test_the_backward_pass_keeps_the_back_end_through_saved_tensor_hooks(device):
    inputs = [on(device, plain_call())[name] for name in "qkv"]

    def attend(*qkv):
        with rapt.use_backend("cuda-generic"), torch.autograd.graph.save_on_cpu():
            return rapt.attention(*qkv, layout="bhsd", causal=True)

    def named(*qkv):
        return rapt.attention(*qkv, layout="bhsd", causal=True, backend="cuda-generic")

    assert_identical(train(attend, inputs), train(named, inputs))


def test_autocast(device):
    call = on(device, plain_call(torch.float32, causal=True))
    with torch.autocast(device.type, BF16):
        actual = run(call)
    assert_same_bits(actual, run(call | {name: call[name].to(BF16) for name in "qkv"}))


def test_vmap_of_grad(device):
    attend, inputs = as_function(on(device, full_call("dense")))
    gradient = torch.func.grad(lambda q: attend(q, *inputs[1:])[0].square().sum())
    queries = torch.stack([inputs[0], -inputs[0]])
    assert_identical(torch.vmap(gradient)(queries), torch.stack([gradient(q) for q in queries]))


@pytest.mark.parametrize(("dtype", "scale"), [(BF16, None), (torch.int8, 1 / 32)])
def test_a_paged_cache_is_read(device, dtype, scale):
    call = packed_call([1, 3, 40], [1500, 7, 90], dim=64, dtype=BF16, causal=True)
    stored = {name: quantise(call[name], dtype, scale or 1) for name in "kv"}
    call |= {name: dequantise(stored[name], scale or 1).to(BF16) for name in "kv"}
    arguments = in_cache(call | stored, page_size=16) | {"k_scale": scale, "v_scale": scale}
    Expectation(call).check(on_host(run_cached(on(device, arguments))))


def test_a_paged_cache_forks_and_copies_on_the_gpu(device):
    sizes = {"layers": 2, "pages": 8, "kv_heads": 2, "head_size": 64, "page_size": 4}
    cache = rapt.PagedCache(**sizes, dtype=BF16, device=device)
    call = packed_call([1], [7], dim=64, dtype=BF16, causal=True)
    q, k, v = (call[name].to(device) for name in "qkv")
    parent = cache.add()
    step = cache.reserve({parent: 6})
    for layer in range(2):
        step.write(layer, k[:6], v[:6])
    cache = copy.deepcopy(cache)
    step = cache.reserve({cache.fork(parent): 1})
    step.write(1, k[6:], v[6:])
    assert step.positions.device == device
    Expectation(call).check_output(step.attend(1, q, causal=True).cpu())


def test_merge_and_its_gradients(device):
    def in_halves(call):
        halves = zip(call["k"].chunk(2, 2), call["v"].chunk(2, 2), strict=True)
        parts = [run(call | {"k": k, "v": v}) for k, v in halves]
        return Result(*rapt.merge(*zip(*parts, strict=True), layout="bhsd"))

    call = plain_call(torch.float32)
    upstream = normal_upstream(call, lse=True)
    Expectation(call).check(on_host(in_halves(on(device, call))))
    flowing = Result(*(x.to(device) for x in upstream))
    gradients = differentiate(in_halves, on(device, call), flowing)
    GradientExpectation(call, upstream).check(on_host(gradients))


def test_a_tensor_on_the_cpu_is_named(device):
    with pytest.raises(rapt.ArgumentError, match="bias is on cpu"):
        run(on(device, plain_call()) | {"bias": torch.zeros(150, 200)})


def test_a_result_that_does_not_fit_raises_both_libraries_errors(device):
    x = torch.zeros(1, 1, 1, 64, dtype=BF16, device=device)
    with pytest.raises(rapt.OutOfMemoryError) as raised:
        rapt.attention(x.expand(1, 2**20, 2**14, 64), x, x)
    assert isinstance(raised.value, torch.OutOfMemoryError)


@pytest.mark.parametrize("name", ["cu_seqlens_k", "kv_lengths", "page_table"])
def test_a_bad_index_is_named_and_the_gpu_stays_usable(device, name):
    call = packed_call([3, 4], [5, 6], dim=64, dtype=BF16, causal=True)
    attend, arguments = (run, call) if name in call else (run_cached, in_cache(call, 16))
    spoiled = arguments[name].clone()
    spoiled[-1] = 10**6
    with pytest.raises(rapt.ArgumentError, match=name):
        raise_faults(lambda: attend(on(device, arguments | {name: spoiled})))
    Expectation(call).check(on_host(attend(on(device, arguments))))


def test_a_faulty_write_stores_nothing(device):
    k_cache, v_cache = torch.zeros(2, 2, 4, 2, 64, dtype=BF16, device=device)
    new = torch.ones(2, 2, 64, dtype=BF16, device=device)
    with pytest.raises(rapt.ArgumentError, match="slots"):
        raise_faults(lambda: rapt.write_cache(k_cache, v_cache, new, new, [1, 8]))
    assert not k_cache.any()


def test_a_stray_table_read_is_raised(device):
    mask = rapt.masks.documents(torch.zeros(100, dtype=torch.int64, device=device))
    with pytest.raises(rapt.TableIndexError, match="mask"):
        raise_faults(lambda: run(on(device, plain_call(mask=mask))))
