"""How many threads run, and how they get along with Python's threads and with fork."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rapt
from support.processes import DEADLINE_SECONDS, needs_procfs, run_python

PRINT_COUNT = "import rapt; print(rapt.get_num_threads())"

# Each back end's result, as bytes. A child that hangs is ended by its alarm.
FORK_HELPERS = f"""
    import os, signal
    import numpy as np

    x = np.random.default_rng(0).standard_normal((1, 128, 4, 32), dtype=np.float32)

    def results(x):
        import rapt
        rapt.set_num_threads(2)
        names = [name for name in rapt.backends() if not name.startswith("cuda")]
        outs = [rapt.attention(x, x, x, backend=name) for name in names]
        return [np.asarray(out).tobytes() for out in outs]

    def in_child(condition):
        child = os.fork()
        if child == 0:
            signal.alarm({DEADLINE_SECONDS // 5})
            os._exit(0 if condition() else 1)
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture(scope="module")
def usable_cpus():
    """The default in a process with no PyTorch and no OMP_NUM_THREADS."""
    return int(run_python(PRINT_COUNT))


def test_the_default_is_the_usable_cpus(usable_cpus):
    assert 1 <= usable_cpus <= os.cpu_count()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_affinity_mask_caps_the_count():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_python(pin, PRINT_COUNT, OMP_NUM_THREADS="8") == "1"


@pytest.mark.parametrize("value", ["1", "1,4"])
def test_omp_num_threads_lowers_the_count(value):
    assert run_python(PRINT_COUNT, OMP_NUM_THREADS=value) == "1"


@pytest.mark.parametrize("value", ["100000", "", "0", "-3", "many"])
def test_an_excessive_or_senseless_omp_num_threads_gives_the_usable_cpus(usable_cpus, value):
    assert int(run_python(PRINT_COUNT, OMP_NUM_THREADS=value)) == usable_cpus


def test_the_count_follows_pytorch_up_to_the_usable_cpus(monkeypatch, usable_cpus):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for count in (1, 2, usable_cpus + 1):
        torch.set_num_threads(count)
        assert rapt.get_num_threads() == min(count, usable_cpus)


def test_binding_openmp_threads_to_cpus_does_not_lower_the_count(usable_cpus):
    counts = run_python(
        "import torch; print(torch.get_num_threads())", PRINT_COUNT, OMP_PROC_BIND="true"
    )
    of_pytorch, of_rapt = map(int, counts.split())
    assert of_rapt == min(of_pytorch, usable_cpus)


def test_a_new_thread_follows_pytorch_too():
    torch.set_num_threads(1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rapt.get_num_threads).result() == 1


def test_a_set_count_wins_until_it_is_cleared(usable_cpus):
    torch.set_num_threads(1)
    rapt.set_num_threads(usable_cpus + 3)
    assert (rapt.get_num_threads(), torch.get_num_threads()) == (usable_cpus + 3, 1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rapt.get_num_threads).result() == usable_cpus + 3
    rapt.set_num_threads(None)
    assert rapt.get_num_threads() == 1


@pytest.mark.parametrize(
    ("count", "error_type"),
    [
        (0, rapt.ArgumentError),
        (-1, rapt.ArgumentError),
        (2**70, rapt.ArgumentError),
        (1.5, rapt.ArgumentTypeError),
        ("2", rapt.ArgumentTypeError),
    ],
)
def test_a_bad_count_is_refused_and_changes_nothing(count, error_type):
    rapt.set_num_threads(3)
    with pytest.raises(error_type, match=r"\bn is|threads"):
        rapt.set_num_threads(count)
    assert rapt.get_num_threads() == 3


@needs_procfs
def test_the_count_decides_how_many_threads_start():
    script = """
        import os, numpy as np, rapt
        x = np.ones((4, 256, 4, 32), np.float32)
        before = len(os.listdir("/proc/self/task"))
        for count in (1, 3, 3):
            rapt.set_num_threads(count)
            rapt.attention(x, x, x)
            print(len(os.listdir("/proc/self/task")) - before)
    """
    # The calling thread is one of the three.
    assert run_python(script).split() == ["0", "2", "2"]


def test_python_threads_run_during_a_call():
    x = np.ones((16, 512, 1, 64), np.float32)
    out = np.zeros_like(x)
    seen_half_written, finished = threading.Event(), threading.Event()

    def watch():
        while not finished.is_set():
            # tolist holds the GIL throughout, so it can see a mixture only if the call does not.
            if len(set(out[:, 0, 0, 0].tolist())) > 1:
                seen_half_written.set()
            time.sleep(0)

    rapt.set_num_threads(1)
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for _ in range(200):
            out[:, 0, 0, 0] = 0
            rapt.attention(x, x, x, out=out)
            if seen_half_written.is_set():
                break
    finally:
        finished.set()
        watcher.join()
    assert seen_half_written.is_set()


def test_a_forked_child_gets_the_same_result():
    script = """
        expected = results(x)
        in_child(lambda: results(x) == expected)
        assert results(x) == expected
    """
    run_python(FORK_HELPERS, script)


def test_a_child_forked_after_pytorch_used_its_threads_gets_the_same_result():
    script = """
        import torch
        torch.set_num_threads(2)
        torch.ones(1_000_000).exp()
        x = torch.from_numpy(x)
        in_child(lambda: results(x))  # Here the child is the first to import Rapt.
        expected = results(x)
        in_child(lambda: results(x) == expected)
    """
    run_python(FORK_HELPERS, script)


def test_a_child_forked_during_a_call_gets_the_same_result():
    script = """
        import threading
        expected = results(x)
        finished = threading.Event()

        def keep_busy():
            while not finished.is_set():
                results(x)

        threading.Thread(target=keep_busy).start()
        try:
            for _ in range(5):
                in_child(lambda: results(x) == expected)
        finally:
            finished.set()
    """
    run_python(FORK_HELPERS, script)
