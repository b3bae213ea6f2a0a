"""Choosing a back end: what can run, who has the last word, and how far an override reaches."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rapt
from support.accuracy import assert_same_bits, check
from support.calls import CPU_BACKENDS, dense_call, packed_call, run
from support.errors import UNTOUCHED, assert_names, assert_refused
from support.processes import DEADLINE_SECONDS, run_python

FASTEST_FIRST = ("cpu-amx", "cpu-avx512", "cpu-avx2", "cpu-neon", "cpu-generic")
# No processor has both instruction sets.
ABSENT = "cpu-avx2" if "cpu-neon" in rapt.backends() else "cpu-neon"
UNUSABLE = ["flash", ABSENT]


def small_call(dtype=torch.float32):
    return dense_call((1, 2, 20, 16), dtype=dtype)


def chosen(**options):
    return rapt.explain(**small_call(), **options).backend


@pytest.fixture
def automatic():
    return chosen()


def test_the_portable_back_ends_are_always_there():
    assert {"reference", "cpu-generic"} <= set(rapt.backends())
    assert len(set(rapt.backends())) == len(rapt.backends())


def test_every_instruction_set_that_pytorch_finds_is_offered():
    offered = {"AVX512": {"cpu-avx512", "cpu-avx2"}, "AVX2": {"cpu-avx2"}}
    assert offered.get(torch.backends.cpu.get_cpu_capability(), set()) <= set(rapt.backends())


def test_the_fastest_back_end_is_chosen_and_the_others_are_explained():
    explanation = rapt.explain(**small_call())
    assert explanation.backend == next(name for name in FASTEST_FIRST if name in rapt.backends())
    assert explanation.reason
    assert explanation.backend not in explanation.passed_over
    assert {explanation.backend, *explanation.passed_over} >= {*rapt.backends(), ABSENT}
    assert all(explanation.passed_over.values())


def test_fp64_goes_to_the_fastest_back_end(automatic):
    assert rapt.explain(**small_call(torch.float64)).backend == automatic


@pytest.mark.parametrize("name", CPU_BACKENDS)
def test_every_cpu_back_end_takes_fp64(name):
    check(small_call(torch.float64), name)


def test_the_reference_is_not_a_fallback_for_a_head_size_that_nothing_else_takes():
    call = dense_call((1, 1, 2, 1025), out=torch.full((1, 1, 2, 1025), UNTOUCHED))
    assert_refused(call, rapt.Error, 1025, 1024)


def test_explain_validates_but_writes_nothing():
    out = torch.full((1, 2, 20, 16), UNTOUCHED)
    rapt.explain(**small_call(), out=out, causal=True, return_lse=True)
    assert (out == UNTOUCHED).all()
    with pytest.raises(rapt.ArgumentError, match="softcap"):
        rapt.explain(**small_call(), softcap=-1.0)


@pytest.mark.parametrize(
    ("k_length", "causal"),
    [(50, True), (50, False), (77, False)],
    ids=["decoder", "encoder", "cross"],
)
def test_each_way_of_choosing_runs_the_chosen_back_end(backend, monkeypatch, k_length, causal):
    for call in (
        dense_call((2, 4, 50, 32), (2, 4, k_length, 32), causal=causal),
        packed_call([50, 50], [k_length] * 2, causal=causal),
    ):
        expected = check(call, backend)
        with rapt.use_backend(backend):
            assert_same_bits(run(call), expected)
        with monkeypatch.context() as patch:
            patch.setenv("RAPT_BACKEND", backend)
            assert_same_bits(run(call), expected)


def test_the_call_runs_on_the_back_end_that_explain_names(automatic):
    call = small_call()
    assert_same_bits(run(call), run(call, automatic))
    assert not torch.equal(run(call).out, run(call, "reference").out)


def test_the_argument_beats_the_scope_which_beats_the_variable(monkeypatch):
    monkeypatch.setenv("RAPT_BACKEND", "reference")
    assert chosen() == "reference"
    assert "RAPT_BACKEND" in rapt.explain(**small_call()).reason
    with rapt.use_backend("cpu-generic"):
        assert chosen() == "cpu-generic"
        assert "use_backend" in rapt.explain(**small_call()).reason
        assert chosen(backend="reference") == "reference"


def test_the_variable_is_read_at_each_choice(monkeypatch, automatic):
    for name in CPU_BACKENDS:
        monkeypatch.setenv("RAPT_BACKEND", name)
        assert chosen() == name
    monkeypatch.setenv("RAPT_BACKEND", "")
    assert chosen() == automatic
    monkeypatch.delenv("RAPT_BACKEND")
    assert chosen() == automatic


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_back_end_is_an_error_that_says_where_it_was_set(monkeypatch, name):
    call = small_call() | {"out": torch.full((1, 2, 20, 16), UNTOUCHED)}
    assert_refused(call | {"backend": name}, rapt.BackendError, "backend", name, *CPU_BACKENDS)
    with pytest.raises(rapt.BackendError) as raised, rapt.use_backend(name):
        pytest.fail("the scope was entered")
    assert_names(raised.value, "use_backend", name, *rapt.backends())
    monkeypatch.setenv("RAPT_BACKEND", name)
    assert_refused(call, rapt.BackendError, "RAPT_BACKEND", name, *CPU_BACKENDS)


def test_a_bad_variable_harms_neither_the_import_nor_an_explicit_choice():
    script = """
        import numpy as np, rapt
        x = np.ones((2, 1, 4), np.float32)
        with rapt.use_backend("cpu-generic"):
            print(rapt.attention(x, x, x).sum())
        print(rapt.attention(x, x, x, backend="cpu-generic").sum())
    """
    assert run_python(script, RAPT_BACKEND="flash").split() == ["8.0", "8.0"]


def test_a_scope_does_not_write_the_environment():
    with rapt.use_backend("reference"):
        assert "RAPT_BACKEND" not in os.environ
    assert "RAPT_BACKEND" not in os.environ


def test_nested_scopes_unwind_to_no_choice_at_all(monkeypatch, automatic):
    with rapt.use_backend("reference"):
        with rapt.use_backend("cpu-generic"):
            assert chosen() == "cpu-generic"
        assert chosen() == "reference"
    assert chosen() == automatic
    monkeypatch.setenv("RAPT_BACKEND", "reference")
    assert chosen() == "reference"


def test_a_scope_left_by_an_exception_is_undone(automatic):
    with pytest.raises(KeyError), rapt.use_backend("reference"):
        raise KeyError
    assert chosen() == automatic


def test_a_scope_that_fails_to_open_leaves_the_outer_one():
    with rapt.use_backend("reference"):
        with pytest.raises(rapt.BackendError), rapt.use_backend("flash"):
            pass
        assert chosen() == "reference"


def test_a_scope_belongs_to_its_thread(automatic):
    meeting = threading.Barrier(3, timeout=DEADLINE_SECONDS)

    def choose_while_all_scopes_are_open():
        meeting.wait()
        name = chosen()
        meeting.wait()
        return name

    def choose_in_scope(name):
        with rapt.use_backend(name):
            return choose_while_all_scopes_are_open()

    with ThreadPoolExecutor(2) as pool:
        scoped = pool.map(choose_in_scope, ["reference", "cpu-generic"])
        assert choose_while_all_scopes_are_open() == automatic
        assert list(scoped) == ["reference", "cpu-generic"]


def test_a_scope_belongs_to_its_task(automatic):
    async def choose_after_the_others_have_run():
        await asyncio.sleep(0)
        name = chosen()
        await asyncio.sleep(0)
        return name

    async def choose_in_scope(name):
        with rapt.use_backend(name):
            return await choose_after_the_others_have_run()

    async def main():
        scoped = map(choose_in_scope, ["reference", "cpu-generic"])
        return await asyncio.gather(*scoped, choose_after_the_others_have_run())

    assert asyncio.run(main()) == ["reference", "cpu-generic", automatic]


def test_use_backend_checks_its_name_before_any_block_is_entered():
    with pytest.raises(rapt.BackendError, match="nonsense"):
        rapt.use_backend("nonsense")
