"""Fixtures that every test shares."""

import gc
import os

# On a busy machine PyTorch's spinning workers make the oracle's many small operations several
# times slower. OpenMP reads this as it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The peers would otherwise report to their makers. They read these as they load.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import pytest
import torch

import rapt
from rapt._cli import main

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption(
        "--random-calls",
        type=int,
        default=400,
        help="how many seeds the property test draws (default: %(default)s)",
    )
    parser.addoption(
        "--repeated-calls",
        type=int,
        default=1000,
        help="how often the test for leaks calls each entry point (default: %(default)s)",
    )


def pytest_collection_finish():
    # Otherwise every full collection walks over all that PyTorch and Transformers have imported.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports its objects as leaks if they outlive the interpreter.


@pytest.fixture(autouse=True)
def _clean_state(monkeypatch):
    """Gives each test the same seed and settings, so that no result depends on the order."""
    monkeypatch.delenv("RAPT_BACKEND", raising=False)
    torch.default_generator.manual_seed(0)
    torch_threads = torch.get_num_threads()
    yield
    rapt.set_num_threads(None)
    if torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)


@pytest.fixture(params=[name for name in rapt.backends() if not name.startswith("cuda")])
def backend(request):
    """Each back end that this machine can run on any array in the CPU's memory."""
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    """Each type that every back end takes."""
    return request.param


@pytest.fixture(params=[1, 70], ids=["decode", "prefill"])
def queries(request):
    """One query, as in generation, and enough to fill more than one strip."""
    return request.param


@pytest.fixture
def deterministic():
    """PyTorch's deterministic mode, which fixes the bits of a GPU's sums for biases and tables."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def bench(capsys):
    """Runs `rapt bench`, checks its exit status and returns what it printed."""

    def run(arguments, status=0):
        assert main(["bench", *arguments.split()]) == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Four processes, some of which also make groups of one, two and three."""
    from support.ranks import SUBGROUPS, Ranks

    with Ranks(4, tmp_path_factory.mktemp("ranks"), SUBGROUPS) as started:
        yield started
