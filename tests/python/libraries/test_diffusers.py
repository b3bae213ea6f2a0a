"""The real Diffusers under `rapt run`, against its native attention on PyTorch alone."""

import subprocess
import sys

import torch
from torch.testing import assert_close

from support.processes import DEADLINE_SECONDS

# The drop-in behind each back end. Without a GPU, enabling xFormers leaves a layer as it is.
MASKED = {
    "native": "sdpa",
    "flash_varlen": "flash_attn",
    "_flash_varlen_3": "flash_attn",
    "xformers": "xformers",
}
ENABLED = "xformers" if torch.cuda.is_available() else "sdpa"
UNMASKED = {"any": ENABLED, "flash": "flash_attn", "_flash_3": "flash_attn"}


def test_models_train_alike_on_each_back_end(tmp_path):
    """One process makes every run, since importing Diffusers takes most of the time."""
    import diffusers_program as program

    command = [sys.executable, "-m", "rapt", "run", program.__file__, tmp_path / "runs.pt"]
    subprocess.run(command, check=True, timeout=DEADLINE_SECONDS)

    whole, padded = program.flux("native"), program.flux("native", is_padded=True)
    assert not torch.allclose(padded[0], whole[0], atol=1e-4)
    unet = program.unet()
    expected = {
        **{name: (whole, {drop_in: 2}) for name, drop_in in (MASKED | UNMASKED).items()},
        **{f"{name}, padded": (padded, {drop_in: 2}) for name, drop_in in MASKED.items()},
        "unet": (unet, {ENABLED: 4}),
        "unet, xformers": (unet, {"xformers": 4}),
    }
    assert_close(torch.load(tmp_path / "runs.pt"), expected, rtol=1e-5, atol=1e-6)
