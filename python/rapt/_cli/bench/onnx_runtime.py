"""ONNX Runtime's three attention operators as a peer. This module imports it and `onnx`."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnxruntime  # type: ignore[import-untyped, import-not-found, unused-ignore]
from onnx import ValueInfoProto, helper

from rapt._cli.bench.contenders import Arrays, Call, Contender, Spellings
from rapt._cli.bench.inputs import BSHD, Form, Inputs, aligned_copy
from rapt._cli.bench.problems import Array, DType, Shape

_LOG_FATAL_ONLY = 4
_IR_VERSION = 10  # `onnx` would write its newest, which the runtime may not read yet.
# These are the first operator sets that have attention.
_STANDARD, _MICROSOFT = helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)


class _Node(NamedTuple):
    """An operator with the arrays that it reads and writes, in the order of its schema."""

    operator: str
    attributes: dict[str, int]
    inputs: list[Array | None]  # None skips an optional input.
    outputs: list[Array]


class OnnxRuntime(Contender):
    dtypes = (DType.fp32,)
    may_store_scores = True
    refuses_with = (Exception,)  # ONNX Runtime's errors have no narrower base class.

    def __init__(self, threads: int, *, with_arena: bool) -> None:
        super().__init__("onnxruntime", str(onnxruntime.__version__), Arrays())
        self._options = onnxruntime.SessionOptions()
        self._options.intra_op_num_threads = threads
        self._options.log_severity_level = _LOG_FATAL_ONLY  # Errors arrive as exceptions too.
        self._options.enable_cpu_mem_arena = with_arena
        if with_arena:
            _register_shared_arena()
            self._options.add_session_config_entry("session.use_env_allocators", "1")

    def spellings(self, inputs: Inputs) -> Spellings:
        nodes = {}
        if inputs.shape.q_len <= inputs.shape.kv_len:
            nodes["GroupQueryAttention"] = partial(_group_query, inputs)
        for form in self.forms(inputs.shape):
            nodes[f"Attention, {form}"] = partial(_standard, inputs, form)
            if inputs.shape.group == 1 or form.heads:
                nodes[f"MultiHeadAttention, {form}"] = partial(_multi_head, inputs, form)
        return {name: partial(self._prepare, inputs, name, node) for name, node in nodes.items()}

    def _prepare(self, inputs: Inputs, name: str, make_node: Callable[[], _Node]) -> Call:
        shape = inputs.shape
        self.require_room(shape, name)
        node = make_node()
        with self.refusals():
            run = self._session_call(node)

        def answer() -> Array:
            with self.refusals():
                run()
            output = node.outputs[0]
            if output.ndim == 3:
                output = BSHD.transpose(output.reshape(*output.shape[:2], -1, shape.head_size))
            return inputs.restore(output)

        return Call(run, answer)

    def _session_call(self, node: _Node) -> Callable[[], object]:
        """A call that reads and writes the node's own arrays, with no copy or new output."""
        names = ["" if x is None else f"input{n}" for n, x in enumerate(node.inputs)]
        inputs = {name: x for name, x in zip(names, node.inputs, strict=True) if x is not None}
        outputs = {f"output{n}": x for n, x in enumerate(node.outputs)}
        opset = _STANDARD if node.operator == "Attention" else _MICROSOFT
        only = helper.make_node(node.operator, names, list(outputs), domain=opset.domain)
        only.attribute.extend(helper.make_attribute(*pair) for pair in node.attributes.items())
        graph = helper.make_graph([only], node.operator, _described(inputs), _described(outputs))
        model = helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=[opset])
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), self._options, providers=["CPUExecutionProvider"]
        )
        binding, view = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
        for name, array in inputs.items():
            binding.bind_ortvalue_input(name, view(array))
        for name, array in outputs.items():
            binding.bind_ortvalue_output(name, view(array))
        return partial(session.run_with_iobinding, binding)


def _described(arrays: dict[str, Array]) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]


@cache
def _register_shared_arena() -> None:
    """With an arena each, the spellings in a race would each keep a quadratic workspace."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def _standard(inputs: Inputs, form: Form) -> _Node:
    q, k, v = inputs.arrange(form)
    mask = _additive_mask(inputs.shape)
    attributes = {"is_causal": int(inputs.shape.hides_keys and mask is None)}
    if form.layout == "bshd":
        attributes |= {"q_num_heads": q.shape[2], "kv_num_heads": k.shape[2]}
        q, k, v = map(_merge_heads, (q, k, v))
    arrays: list[Array | None] = [q, k, v] if mask is None else [q, k, v, mask]
    return _Node("Attention", attributes, arrays, [aligned_copy(q)])


def _multi_head(inputs: Inputs, form: Form) -> _Node:
    """Queries are always "bshd". Keys and values in "bhsd" spare the operator its transposes."""
    q, k, v = inputs.arrange(form)
    q = aligned_copy(BSHD.transpose(form.transpose(q)))
    mask = _additive_mask(inputs.shape)
    is_causal = inputs.shape.hides_keys and mask is None
    attributes = {"num_heads": q.shape[2], "unidirectional": int(is_causal)}
    if form.layout == "bshd":
        k, v = map(_merge_heads, (k, v))
    q = _merge_heads(q)
    # A projection's bias and a mask of padding come before the additive mask.
    arrays = [q, k, v, *([] if mask is None else [None, None, mask[None, None]])]
    return _Node("MultiHeadAttention", attributes, arrays, [aligned_copy(q)])


def _group_query(inputs: Inputs) -> _Node:
    """The last `q_len` keys are new. The cache is updated in place, not copied at each call."""
    shape = inputs.shape
    q, new_k, new_v = (
        _merge_heads(aligned_copy(BSHD.transpose(array[:, :, -shape.q_len :])))
        for array in (inputs.q, inputs.k, inputs.v)
    )
    cache = aligned_copy(inputs.k), aligned_copy(inputs.v)
    attributes = {"num_heads": shape.heads, "kv_num_heads": shape.kv_heads}
    if not shape.causal and shape.q_len > 1:
        attributes["causal"] = 0  # Older releases do not know this attribute.
    last_keys = np.full(shape.batch, shape.kv_len - 1, np.int32)
    arrays: list[Array | None] = [q, new_k, new_v, *cache, last_keys, last_keys[:1] + 1]
    return _Node("GroupQueryAttention", attributes, arrays, [aligned_copy(q), *cache])


def _merge_heads(array: Array) -> Array:
    return array.reshape(*array.shape[:2], -1)


def _additive_mask(shape: Shape) -> Array | None:
    """The operators' own causal masks align top-left, so they serve only equal lengths."""
    if not shape.hides_keys or shape.q_len == shape.kv_len:
        return None
    visible = shape.visible_keys(np.arange(shape.q_len))
    return np.where(visible, np.float32(0), np.float32(-np.inf))
