"""`rapt run`: the program runs as it would have, with its attention served and counted."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from rapt._cli import main
from support.processes import DEADLINE_SECONDS

NONE_SERVED = "rapt: served 0 attention calls"


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class WithDeadline(subprocess.Popen):
    """The program has a process group of its own, so that a hang can be ended whole."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, start_new_session=True, **options)

    def wait(self):
        try:
            return super().wait(DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.pid, signal.SIGKILL)
            super().wait()
            raise


@pytest.fixture
def rapt_run(capfd, monkeypatch):
    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "Popen", WithDeadline)
            status = main(["run", *arguments])
        out, err = capfd.readouterr()
        return status, out.strip(), err.strip().splitlines()

    return run


def write(name, source):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "w") as file:
        file.write(textwrap.dedent(source))
    return name


@pytest.mark.parametrize(
    "program",
    [["show.py"], ["--", "show.py"], ["-m", "show"], [sys.executable, "show.py"]],
    ids=["script", "dashes", "module", "command"],
)
def test_the_program_gets_its_arguments_and_gives_its_status(rapt_run, program):
    write("show.py", "import sys; print(__name__, sys.argv[1:]); sys.exit(7)")
    words = ["--only", "x", "--", "-m", "--help", "a b"]
    assert rapt_run(*program, *words) == (7, f"__main__ {words}", [NONE_SERVED])


def test_a_program_without_pytorch_sees_no_difference(rapt_run):
    script = write("show.py", "import sys; print(sys.path, {'rapt', 'numpy'} & set(sys.modules))")
    plain = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert rapt_run(script) == (0, plain.stdout.strip(), [NONE_SERVED])


def test_the_users_sitecustomize_runs_and_is_rerouted(rapt_run, monkeypatch):
    source = "from importlib.metadata import version; seen = version('flash_attn')"
    write("site/sitecustomize.py", source)
    monkeypatch.setenv("PYTHONPATH", "site", prepend=os.pathsep)
    script = write("show.py", "import sys; print(sys.modules['sitecustomize'].seen)")
    assert rapt_run("--flash-attn-version", "2.6.3", script) == (0, "2.6.3", [NONE_SERVED])


@pytest.mark.parametrize(
    "probe",
    [
        "util.find_spec('flash_attn') is not None",
        "'flash-attn' in metadata.packages_distributions().get('flash_attn', ())",
    ],
    ids=["spec", "metadata"],
)
@pytest.mark.parametrize(("only", "found"), [("flash-attn", True), ("sdpa", False)])
def test_the_first_probe_is_answered_without_pytorch(rapt_run, probe, only, found):
    source = (
        f"import sys; from importlib import metadata, util; print({probe}, 'torch' in sys.modules)"
    )
    assert rapt_run("--only", only, write("show.py", source))[:2] == (0, f"{found} False")


def test_calls_are_counted_in_every_process(rapt_run):
    script = """
        import multiprocessing, os, signal
        from flash_attn import flash_attn_func
        import torch
        from torch.nn.functional import scaled_dot_product_attention as sdpa

        def attend():
            q = torch.ones(1, 2, 2, 4)
            flash_attn_func(q, q, q), sdpa(q, q, q), sdpa(q, q, q)

        def attend_and_die():
            attend()
            os.kill(os.getpid(), signal.SIGKILL)

        if __name__ == "__main__":
            attend()
            for method, work in ("spawn", attend), ("fork", attend_and_die):
                child = multiprocessing.get_context(method).Process(target=work)
                child.start()
                child.join()
            attend()
    """
    status, _, err = rapt_run(write("train.py", script))
    assert (status, err[-1]) == (0, "rapt: served 12 attention calls (flash_attn: 4, sdpa: 8)")


def test_the_calls_left_to_pytorch_are_counted_by_reason(rapt_run):
    script = """
        import os, torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.nn.functional import scaled_dot_product_attention as sdpa
        from torch.utils.flop_counter import FlopCounterMode

        torch.set_num_threads(1)  # PyTorch's own pool of threads does not survive a fork.
        q, wide = torch.ones(1, 3, 4), torch.ones(1, 3, 1025)
        with FlopCounterMode(display=False) as counter:
            sdpa(q, q, q)
        print(counter.get_total_flops(), flush=True)
        sdpa(wide, wide, wide)
        child = os.fork()
        with sdpa_kernel(SDPBackend.MATH):
            sdpa(q, q, q)
        os.wait() if child else os._exit(0)
    """
    status, out, err = rapt_run(write("train.py", script))
    assert (status, out) == (0, str(4 * 3 * 3 * 4))
    assert err[-2:] == [
        "rapt: served 1 attention call (sdpa: 1)",
        "rapt: left 3 attention calls to PyTorch. sdpa: a head of more than 1024 channels (1); "
        "sdpa: only the MATH back end is enabled (2)",
    ]


def test_a_failure_is_followed_by_the_names_that_were_missed(rapt_run):
    script = """
        import torch, xformers.ops
        hasattr(xformers, "probed")
        q = torch.ones(1, 2, 2, 8)
        xformers.ops.memory_efficient_attention(q, q, q)
        try:
            from xformers.ops import absent
        except ImportError:
            absent = None
        try:
            import xformers.gone
        except ImportError:
            absent()
    """
    status, _, err = rapt_run("--only", "xformers", write("train.py", script))
    assert status == 1
    assert err[-3:] == [
        "rapt: served 1 attention call (xformers: 1)",
        "rapt: the program imported Rapt's xformers. "
        "To present no package, pass --only sdpa --only flex.",
        "rapt: it asked for what Rapt lacks: xformers.gone, xformers.ops.absent",
    ]


def test_a_config_can_name_rapt(rapt_run):
    write("model/config.json", '{"model_type": "gpt2", "attn_implementation": "rapt"}')
    script = """
        import torch
        from transformers import AutoConfig, AutoModel
        config = AutoConfig.from_pretrained("model", n_embd=8, n_head=2, n_layer=1)
        AutoModel.from_config(config)(torch.tensor([[1, 2, 3]]))
    """
    status, _, err = rapt_run("--only", "flex", write("train.py", script))
    assert (status, err[-1]) == (0, "rapt: served 1 attention call (transformers: 1)")


def test_a_flex_program_trains_on_a_cpu(rapt_run):
    script = """
        import torch
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        q = torch.ones(1, 2, 9, 4, requires_grad=True)
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 9, 9, "cpu")
        attend = torch.compile(flex_attention, backend="eager", fullgraph=True)
        attend(q, q, q, block_mask=mask).sum().backward()
    """
    status, _, err = rapt_run("--only", "flex", write("train.py", script))
    assert (status, err[-1]) == (0, "rapt: served 1 attention call (flex: 1)")


def test_torchruns_worker_is_served(rapt_run, monkeypatch, tmp_path):
    script = """
        import torch
        from flash_attn import flash_attn_func
        q = torch.ones(1, 2, 2, 4)
        flash_attn_func(q, q, q), torch.nn.functional.scaled_dot_product_attention(q, q, q)
    """
    # Meeting through a file, torchrun needs no server.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    torchrun = [
        *("-m", "torch.distributed.run", "--nproc-per-node=1", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/meet"),
    ]
    status, _, err = rapt_run("--only", "flash-attn", *torchrun, write("train.py", script))
    assert (status, err[-1]) == (0, "rapt: served 1 attention call (flash_attn: 1)")


def test_a_python_without_rapt_still_runs(rapt_run):
    script = """
        import importlib.util, sys
        sys.modules["rapt"] = None  # As if it were not installed.
        print(importlib.util.find_spec("flash_attn"))
    """
    warning = f"rapt: {sys.executable} lacks Rapt, so it is not rerouted"
    assert rapt_run(write("show.py", script)) == (0, "None", [warning, NONE_SERVED])


def test_death_by_a_signal_is_reported_as_a_shell_would(rapt_run):
    script = write("die.py", "import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    assert rapt_run(script) == (128 + signal.SIGKILL, "", [NONE_SERVED])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
def test_a_signal_reaches_the_program(number, tmp_path):
    script = f"""
        import signal, sys, time
        signal.signal({number:d}, lambda *_: sys.exit(5))
        print("ready", flush=True)
        time.sleep({DEADLINE_SECONDS})
    """
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "rapt", "run", write("wait.py", script)],
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(
            number, signal.SIG_DFL
        ),  # A background job ignores SIGINT.
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        _, err = process.communicate(timeout=DEADLINE_SECONDS)
    assert (process.returncode, err.strip()) == (5, NONE_SERVED)
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "expected a script"),
        (["-m"], "expected a script"),
        (["absent.py"], "'absent.py' is neither a file nor a command"),
        (["--only", "flux", "a.py"], "invalid choice: 'flux'"),
        (["--flash-attn-version", "new", "a.py"], "expected a version"),
        (["--only", "sdpa", "--flash-attn-version", "2.6", "a.py"], "not to be rerouted"),
    ],
)
def test_a_mistake_gets_one_line(rapt_run, arguments, message):
    status, out, (line,) = rapt_run(*arguments)
    assert (status, out) == (2, "")
    assert message in line
