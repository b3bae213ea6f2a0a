"""The parts of the tools that check and tune Rapt on a real GPU."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def stand_in_settings(library: Path) -> dict[str, str]:
    """The environment in which Rapt takes the stand-in for both its driver and its NVRTC."""
    return dict.fromkeys(("RAPT_CUDA_DRIVER", "RAPT_NVRTC"), str(library.resolve()))
