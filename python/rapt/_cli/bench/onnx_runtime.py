"""ONNX Runtime as a peer. Importing this module imports ONNX Runtime."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

# Otherwise ONNX Runtime reports to its makers. It reads this as it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime  # type: ignore[import-untyped, import-not-found, unused-ignore]

from rapt._cli import system
from rapt._cli.bench.contender import Call, RefusedError, Spelling
from rapt._cli.bench.dtypes import FP32, Array, DType
from rapt._cli.bench.inputs import Inputs
from rapt._cli.bench.onnx_model import Node, serialise
from rapt._cli.bench.onnx_operators import Statement, statements
from rapt._cli.bench.shapes import Shape
from rapt._cli.text import one_line

_LOG_FATAL_ONLY = 4


class OnnxRuntime:
    name = "onnxruntime"
    version = str(onnxruntime.__version__)

    def __init__(self, threads: int, *, with_arena: bool = True) -> None:
        self._vouched_for: set[tuple[Shape, str]] = set()
        self._options = onnxruntime.SessionOptions()
        self._options.intra_op_num_threads = threads
        self._options.log_severity_level = _LOG_FATAL_ONLY  # Errors arrive as exceptions too.
        self._options.enable_cpu_mem_arena = with_arena
        if with_arena:
            _register_shared_arena()
            self._options.add_session_config_entry("session.use_env_allocators", "1")

    def takes(self, dtype: DType) -> bool:
        return dtype is FP32

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]:
        for statement in statements(inputs):
            yield Spelling(statement.name, partial(self._prepare, inputs, statement))

    def has_room(self, workspace_bytes: float) -> bool:
        """It gets a quarter of the memory, since the arena grows by doubling and never shrinks."""
        return workspace_bytes <= system.memory_bytes() / 4

    def vouch_for(self, shape: Shape, spelling: str) -> None:
        self._vouched_for.add((shape, spelling))

    def _prepare(self, inputs: Inputs, statement: Statement) -> Call:
        # Which operators store every score varies by release, and an overrun is killed.
        scores_bytes = inputs.shape.scores * FP32.size_bytes
        if not (self.has_room(scores_bytes) or (inputs.shape, statement.name) in self._vouched_for):
            raise RefusedError(f"it may store all {scores_bytes / 1e9:.1f} GB of scores")
        node = statement.make_node()
        with _failure_as_refusal():
            run = self._bind(node)

        def output() -> Array:
            with _failure_as_refusal():
                run()
            result = node.outputs["output"]
            result = result.reshape(*result.shape[:2], -1, inputs.shape.head_size)
            return inputs.restore(statement.output_form, result)

        return Call(run, output)

    def _bind(self, node: Node) -> Callable[[], object]:
        """A call that reads and writes the node's own arrays, with no copy or new output."""
        session = onnxruntime.InferenceSession(
            serialise(node), self._options, providers=["CPUExecutionProvider"]
        )
        binding = session.io_binding()
        view = onnxruntime.OrtValue.ortvalue_from_numpy
        for name, array in node.given_inputs.items():
            binding.bind_ortvalue_input(name, view(array))
        for name, array in node.outputs.items():
            binding.bind_ortvalue_output(name, view(array))
        return partial(session.run_with_iobinding, binding)


@cache
def _register_shared_arena() -> None:
    """With an arena each, the spellings in a race would each keep a quadratic workspace."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


@contextmanager
def _failure_as_refusal() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise RefusedError(one_line(error)) from error
