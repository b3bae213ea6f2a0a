"""Rapt as a guest in a process: at its exit, among its files, and beside its peers."""

import os
import re
import stat
import threading
from pathlib import Path

import pytest

import rapt
from support.bench import needs_openvino
from support.processes import run_python

MASK = rapt.block_mask(rapt.masks.causal(), 70, 70)


def test_daemon_threads_inside_any_call_do_not_abort_the_exit():
    printed = run_python("""
        import threading, numpy as np, rapt
        x = np.ones((1, 64, 2, 32), "f")
        cache, (out, lse) = x.copy(), rapt.attention(x, x, x, return_lse=True)
        calls = [
            lambda: rapt.attention(x, x, x),
            lambda: rapt.attention_cached(x, x, x, [9]),
            lambda: rapt.write_cache(cache, cache.copy(), x[0], x[0], np.arange(64)),
            lambda: rapt.weights(x, x),
            lambda: rapt.merge([out, out], [lse, lse]),
            lambda: rapt.block_mask(lambda b, h, p, j: p % 7 < j % 5, 512, 512),
        ]
        begun = threading.Semaphore(0)

        def serve(call):
            try:
                call()
            finally:
                begun.release()
            while True:
                call()

        threads = [threading.Thread(target=serve, args=[call], daemon=True) for call in calls]
        for thread in threads:
            thread.start()
            begun.acquire()
        print(all(thread.is_alive() for thread in threads))
    """)
    assert printed == "True"


def test_the_bindings_take_the_gil_only_by_the_guards_that_are_safe_at_exit():
    sources = (Path(__file__).parents[3] / "src/python").glob("*.[ch]pp")
    assert not [
        path.name for path in sources if re.search("gil_scoped|PyGILState", path.read_text())
    ]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755], ids=oct)
def test_a_save_keeps_the_mode_of_the_file_that_a_link_leads_to(tmp_path, mode):
    path, link = tmp_path / "mask", tmp_path / "link"
    path.touch()
    path.chmod(mode)
    link.symlink_to(path.name)
    MASK.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert rapt.BlockMask.load(path) == MASK


def test_a_new_file_has_the_mode_of_a_plain_write(tmp_path):
    (tmp_path / "plain").write_bytes(b"")
    MASK.save(tmp_path / "mask")
    assert (tmp_path / "mask").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_save_refuses_a_file_that_may_not_be_written(tmp_path, monkeypatch):
    path = tmp_path / "mask"
    path.write_bytes(b"kept")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write any file.
    with pytest.raises(PermissionError, match="mask"):
        MASK.save(path)
    assert path.read_bytes() == b"kept"


def test_a_save_writes_through_a_pipe(tmp_path):
    pipe, loaded = tmp_path / "pipe", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: loaded.append(rapt.BlockMask.load(pipe)), daemon=True)
    reader.start()
    MASK.save(pipe)
    assert pipe.is_fifo()
    reader.join()
    assert loaded == [MASK]


@pytest.mark.parametrize("is_named", [True, False])
def test_a_save_reaches_the_holder_of_a_descriptor(tmp_path, is_named):
    with open(tmp_path / "mask", "w+b") as file:
        if not is_named:
            (tmp_path / "mask").unlink()
        (tmp_path / "link").symlink_to(f"/dev/fd/{file.fileno()}")
        MASK.save(tmp_path / "link")
        (tmp_path / "copy").write_bytes(file.read())
    assert rapt.BlockMask.load(tmp_path / "copy") == MASK


def test_the_benchmark_turns_off_telemetry_before_it_imports_its_peers():
    printed = run_python(
        """
        import os, sys

        class Watcher:
            def find_spec(self, name, path, target=None):
                if name == "onnxruntime":
                    print(os.environ["ORT_DISABLE_TELEMETRY"])
                    sys.exit()

        sys.meta_path.insert(0, Watcher())
        from rapt._cli import main
        main(["bench", "tiny", "--peer", "onnxruntime"])
        """,
        ORT_DISABLE_TELEMETRY="0",
    )
    assert printed == "1"


@needs_openvino
@pytest.mark.parametrize(
    "start",
    [
        "main('bench tiny --peer openvino --dtype fp32 --seconds 0'.split())",
        "load_peer('openvino', 1, 'cpu')",  # A child process starts so.
    ],
    ids=["command", "child"],
)
def test_the_benchmark_never_imports_the_telemetry_of_openvino(start):
    printed = run_python(
        f"""
        import sys

        class Watcher:
            def find_spec(self, name, path, target=None):
                if "telemetry" in name or name.startswith("openvino.tools.ovc"):
                    sys.exit(f"{{name}} was about to be imported")

        sys.meta_path.insert(0, Watcher())
        from rapt._cli import main
        from rapt._cli.bench.lineup import load_peer
        {start}
        print(sys.modules["openvino"].Core.__name__)
        """
    )
    assert printed.endswith("Core")
