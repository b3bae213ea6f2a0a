"""Checks the Rapt that is installed in this interpreter's environment."""

import argparse
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rapt

BARE_ENVIRONMENT = {"numpy", "pip", "rapt-attention", "setuptools"}


def other_packages() -> Iterator[str]:
    installed = {each.name.replace("_", "-") for each in importlib.metadata.distributions()}
    for name in sorted(installed - BARE_ENVIRONMENT):
        yield f"the installation brought in {name}"


def faults() -> Iterator[str]:
    if not Path(rapt.__file__).is_relative_to(sys.prefix):
        yield f"rapt was imported from {rapt.__file__}, outside the environment"
    if (version := importlib.metadata.version("rapt-attention")) != rapt.__version__:
        yield f"release {version} holds the module of {rapt.__version__}"

    # Equal scores make each output the mean of the values that its query sees.
    q = np.zeros((1, 3, 1, 8), np.float32)
    v = np.array([2, 4, 9], np.float32).reshape(1, 3, 1, 1)
    for backend in (name for name in rapt.backends() if not name.startswith("cuda")):
        for out in (
            rapt.attention(q, q, v, causal=True, backend=backend),
            rapt.attention(q, q, v, mask=lambda b, h, p, j: j <= p, backend=backend),
        ):
            if not np.allclose(out.ravel(), [2, 3, 5]):
                yield f"{backend} gives {out.ravel()} in place of [2, 3, 5]"

    try:
        rapt.attention(q, q[..., :4], v)
    except rapt.ArgumentError:
        return
    yield "a wrong shape raised no error"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bare", action="store_true", help="allow no package beside NumPy")
    arguments = parser.parse_args()

    if found := [*faults(), *(other_packages() if arguments.bare else ())]:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
