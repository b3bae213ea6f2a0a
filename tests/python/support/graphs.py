"""Sending calls through the operators."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

needs_joined_objects = pytest.mark.skipif(
    torch.__version__ < (2, 7), reason="this Dynamo cannot trace & or | on any object"
)
needs_inverted_objects = pytest.mark.skipif(
    torch.__version__ < (2, 12), reason="this Dynamo cannot trace ~ on any object"
)
needs_whole_models = pytest.mark.skipif(
    torch.__version__ < (2, 7),
    reason="this Dynamo cannot trace Transformers' decorators, or set an attribute of a tensor",
)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


class Recorder(TorchDispatchMode):
    """Keeps the arguments with which Rapt's operators were called."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.arguments[operator] = args, kwargs
        return operator(*args, **kwargs or {})
