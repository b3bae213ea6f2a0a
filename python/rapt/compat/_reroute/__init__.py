"""Makes unmodified programs call the drop-ins. Importing it imports no PyTorch."""

import sys

from rapt import _cuda


def serves(device_type: str, index: int | None) -> bool:
    """Whether Rapt can run on one of PyTorch's devices. With no index, on all of that type."""
    if device_type != "cuda":
        return device_type == "cpu"
    # PyTorch gives AMD's GPUs the same name.
    return sys.modules["torch"].version.hip is None and _cuda.can_serve(index)


# As in `_count`, this is the mark of `torch.compiler.assume_constant_result`.
serves._dynamo_marked_constant = True  # type: ignore[attr-defined]
