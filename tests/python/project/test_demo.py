"""The demo, run as a user runs it, where the model hub cannot be reached."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import rapt

DEMO = Path(__file__).parents[3] / "examples" / "demo.py"


@pytest.fixture
def run_offline(tmp_path):
    """Runs the demo with an empty model cache and a hub that refuses every connection."""
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))  # Ours for the length of the test, and never listening.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("HF_") and not name.lower().endswith("_proxy")
        }
        environment["HF_HOME"] = str(tmp_path)
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.getsockname()[1]}"
        yield lambda *arguments: subprocess.run(
            [sys.executable, DEMO, *arguments], env=environment, capture_output=True, text=True
        )


def test_with_no_network_it_says_so_and_runs_seeded_weights(run_offline):
    result = run_offline("--prompt-tokens=80", "--new-tokens=3", "--rounds=1", "--cpu")

    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Cannot download HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "Retrying" not in result.stderr
    assert "HuggingFaceTB/SmolLM2-135M-Instruct, seeded weights" in result.stdout
    assert re.search(r"Device +the CPU\n", result.stdout)
    assert re.search(r"Back end +([\w-]+),", result.stdout)[1] in rapt.backends()
    assert re.search(r"Continuation +token ids \[\d+, \d+, \d+\]", result.stdout)
    assert "3 of 3 tokens" in result.stdout
    for phase in ("Prompt", "Each new token"):
        assert re.search(rf"{phase} +[\d.]+ ms +[\d.]+ ms", result.stdout)


def test_a_prompt_beyond_the_context_is_refused_before_any_download(run_offline):
    result = run_offline("--prompt-tokens=8192")

    assert result.returncode == 2
    assert "context of 8192" in result.stderr
    assert not result.stdout
