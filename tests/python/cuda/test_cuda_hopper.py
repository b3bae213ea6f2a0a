"""cuda-sm90 runs only when named, until the record of hardware runs vouches for a pass."""

import json

import pytest
import torch
from stand_in import GpuArray, fetched, lend_tensors_to_the_gpu

import rapt
from rapt import _native
from rapt._cli import main
from support.accuracy import Expectation, GradientExpectation
from support.arrays import map_arrays
from support.caches import in_cache
from support.calls import dense_call, packed_call
from support.gradients import normal_upstream, run_backward
from support.manual import ROOT

HOPPER, AMPERE = 0, 1
BF16 = torch.bfloat16
TABLE = ROOT / "src/cuda/plan/tiling_table.txt"
UNPROVED = "it has not yet passed on a real GPU, and so runs only when named"


def plain_call():
    return dense_call((1, 2, 70, 64), (1, 1, 150, 64), dtype=BF16, causal=True)


def explained(gpu=HOPPER, **options):
    return rapt.explain(**map_arrays(lambda x: GpuArray(x, gpu), plain_call()), **options)


def prove(*passes):
    _native.use_proofs("".join(f"# A GPU\n{_native.proof_row(name)}\n" for name in passes))


def test_explain_says_that_it_waits_to_be_named():
    assert explained().backend == "cuda-sm80"
    assert explained().passed_over["cuda-sm90"] == UNPROVED
    assert "is sm_80" in explained(AMPERE).passed_over["cuda-sm90"]


def test_it_is_named_in_any_of_three_ways(monkeypatch):
    assert explained(backend="cuda-sm90").backend == "cuda-sm90"
    with rapt.use_backend("cuda-sm90"):
        assert explained().backend == "cuda-sm90"
    monkeypatch.setenv("RAPT_BACKEND", "cuda-sm90")
    assert explained().backend == "cuda-sm90"
    with pytest.raises(rapt.BackendError, match=r"RAPT_BACKEND asks for 'cuda-sm90'.*is sm_80"):
        explained(AMPERE)


def test_the_doctor_says_so_and_tries_only_what_is_proved_or_named(capsys, monkeypatch):
    def report():
        assert main(["doctor", "--json"]) == 0
        reports = json.loads(capsys.readouterr().out)["backends"]
        return next(each for each in reports if each["name"] == "cuda-sm90")

    assert report()["only_when_named"] == {"forward": UNPROVED, "backward": UNPROVED}
    assert report()["self_checks"] == {}
    main(["doctor"])
    assert f"can run; forward, backward: {UNPROVED}\n" in capsys.readouterr().out
    prove("forward")
    assert report()["only_when_named"] == {"backward": UNPROVED}
    assert report()["self_checks"] == {"forward": None}
    monkeypatch.setenv("RAPT_BACKEND", "cuda-sm90")
    assert report()["self_checks"] == {"forward": None, "backward": None, "tangent": None}


def test_a_proof_makes_it_the_default_on_hopper_alone():
    prove("forward")
    assert explained().backend == "cuda-sm90"
    assert explained(AMPERE).backend == "cuda-sm80"


@pytest.mark.parametrize("row", ["# {forward}", "{backward}", "forward " + "0" * 32, "forward"])
def test_no_other_row_does(row):
    _native.use_proofs(row.format(**{x: _native.proof_row(x) for x in ("forward", "backward")}))
    assert explained().backend == "cuda-sm80"


@pytest.mark.parametrize(
    ("kernel", "withdrawn"),
    [
        ("forward", "forward"),
        ("decode_wide", "forward"),
        ("query_gradients", "backward"),
        ("key_gradients", "backward"),
        ("all_gradients", "backward"),
    ],
)
def test_a_new_tiling_withdraws_the_proof_of_its_own_pass(request, kernel, withdrawn):
    request.addfinalizer(lambda: _native.use_tiling_table(TABLE.read_text()))
    _native.use_tiling_table("")
    rows = {name: _native.proof_row(name) for name in ("forward", "backward")}
    named = _native.CudaKernel(90, kernel, "bfloat16", "bfloat16", 128, 64, ["key_mask"], "sm90")
    shape = next(each for each in named.legal_shapes if each != named.shape)
    _native.use_tiling_table(f"90 {kernel} 128 64 masks {' '.join(map(str, shape))}")
    assert [name for name, row in rows.items() if _native.proof_row(name) != row] == [withdrawn]


def test_an_unknown_pass_is_refused():
    with pytest.raises(rapt.ArgumentError, match="the pass is 'decode'"):
        _native.proof_row("decode")


@pytest.mark.parametrize(
    ("proved", "named", "expected"),
    [
        ((), "cuda-sm90", "cuda-sm90"),
        (("forward",), None, "cuda-sm80"),
        (("forward", "backward"), None, "cuda-sm90"),
    ],
)
def test_the_backward_pass_runs_on_it_only_if_named_or_proved(monkeypatch, proved, named, expected):
    call = plain_call()
    upstream = normal_upstream(call)
    expectation = GradientExpectation(call, upstream)
    prove(*proved)
    lend_tensors_to_the_gpu(monkeypatch)
    asked, real = [], _native.differentiate

    def backward(*arguments, **options):
        asked.extend(x for x in arguments if isinstance(x, str))
        real(*arguments, **options)

    monkeypatch.setattr(_native, "differentiate", backward)
    assert rapt.explain(**call, backend=named).backend == "cuda-sm90"
    expectation.check(run_backward(call, upstream, named))
    assert asked == [expected]


def test_a_named_call_decodes_and_prefills_from_pages():
    call = packed_call([1, 5, 40], [300, 290, 90], heads=(4, 1), dim=64, dtype=BF16, causal=True)
    arrays = map_arrays(GpuArray, in_cache(call, page_size=16))
    results = rapt.attention_cached(**arrays, return_lse=True, backend="cuda-sm90")
    Expectation(call).check(fetched(results))
