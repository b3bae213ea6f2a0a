"""Tests that need an NVIDIA GPU. Without one they are not collected."""

import pytest
import torch

import rapt

if not torch.cuda.is_available() or torch.version.hip is not None:
    collect_ignore_glob = ["test_*.py"]
elif torch.cuda.get_device_capability(0) != (9, 0):
    collect_ignore_glob = ["test_gpu_hopper.py"]


@pytest.fixture
def device():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield torch.device("cuda", 0)
    rapt.check()
