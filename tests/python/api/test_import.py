"""Importing Rapt is light, and using it needs only NumPy."""

from support.processes import needs_procfs, run_python


def test_neither_the_import_nor_a_numpy_call_imports_pytorch():
    script = """
        import sys, numpy as np, rapt
        x = np.ones((3, 2, 4), np.float32)
        rapt.attention(x, x, x), rapt.explain(x, x, x), rapt.backends(), rapt.get_num_threads()
        print(sorted({"torch", "transformers"} & set(sys.modules)))
    """
    assert run_python(script) == "[]"


@needs_procfs
def test_the_import_starts_no_thread_and_loads_neither_cuda_nor_openmp():
    script = """
        import os, re, pathlib
        import numpy  # Its BLAS may start threads of its own.

        def state():
            maps = pathlib.Path("/proc/self/maps").read_text()
            libraries = set(re.findall(r"lib(?:cuda|nvrtc|[gi]?omp)[^/]*$", maps, re.MULTILINE))
            return len(os.listdir("/proc/self/task")), libraries

        before = state()
        import rapt
        assert state() == before, (state(), before)
    """
    run_python(script)


def test_numpy_alone_is_enough():
    script = """
        import sys
        sys.modules["torch"] = sys.modules["ml_dtypes"] = None  # As if they were not installed.
        import numpy as np, rapt

        for dtype in (np.float16, np.float32, np.float64):
            q = np.zeros((4, 1, 8), dtype)
            v = np.array([2, 4, 8, 16], dtype).reshape(4, 1, 1)
            dense = rapt.attention(q, q, v, window=(1, 0))
            packed = rapt.attention_packed(q, q, v, [0, 2, 4], [0, 2, 4], causal=True)
            assert dense.dtype == packed.dtype == dtype
            assert dense.ravel().tolist() == [2, 3, 6, 12], dense
            assert packed.ravel().tolist() == [2, 3, 8, 12], packed
    """
    run_python(script)
