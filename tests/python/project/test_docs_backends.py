"""The manual's table of options against back ends holds, for those that this machine can run."""

import inspect

import pytest
import torch

import rapt
from support.backend_table import CLAIMS, calls_on

ENTRIES = list(CLAIMS["reference"])
RUNNABLE = [name for name in rapt.backends() if torch.cuda.is_available() or "cuda" not in name]


def test_it_has_every_back_end_and_every_option():
    explanation = rapt.explain(*torch.zeros(3, 1, 1, 1, 1))
    assert set(CLAIMS) == {explanation.backend, *explanation.passed_over}
    parameters = inspect.signature(rapt.attention_cached).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert keywords - set(ENTRIES) == {"backend"}
    assert set(ENTRIES) == set(calls_on("cpu"))
    assert {claim for column in CLAIMS.values() for claim in column.values()} == {"yes", "no"}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", [*RUNNABLE, "torch"])
def test_yes_gives_the_answer_and_no_is_refused(name, entry):
    def run_on(backend):
        with rapt.use_backend(backend):
            return calls_on("cuda" if "cuda" in backend else "cpu")[entry]()

    if CLAIMS[name][entry] == "no":
        with pytest.raises(rapt.BackendError, match=f"asks for '{name}', but"):
            run_on(name)
    else:
        # Enough to show an option that is ignored. Other tests hold the bounds of accuracy.
        close = {"atol": 0.03, "rtol": 0.03, "check_device": False}
        torch.testing.assert_close(run_on(name), run_on("reference"), **close)
