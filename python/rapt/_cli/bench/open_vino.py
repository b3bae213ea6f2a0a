"""OpenVINO as a peer. This module imports it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import openvino as ov  # type: ignore[import-untyped, import-not-found, unused-ignore]

from rapt._cli.bench.contenders import Arrays, Call, Contender, Spellings
from rapt._cli.bench.inputs import BSHD, Form, Inputs, aligned_copy, in_pages
from rapt._cli.bench.problems import Array, DType

_TYPES = {DType.fp32: ov.Type.f32, DType.bf16: ov.Type.bf16, DType.fp16: ov.Type.f16}
_PAGE_SIZE = 32  # OpenVINO takes no other on a CPU.

_OFF, _NO_INTEGERS, _NO_REALS = np.zeros((), np.int32), np.zeros(0, np.int32), np.zeros(0, "f4")
# The last inputs of PagedAttention, which has no defaults, each set to leave its feature off.
_UNUSED_FEATURES: list[Array] = [
    _NO_INTEGERS,  # Returning scores.
    *(_NO_INTEGERS, _NO_INTEGERS, _NO_REALS),  # Rotating cached keys.
    *(_NO_REALS, _OFF, _OFF),  # Sparse attention.
    _NO_REALS,  # Sinks.
    *(_OFF, _NO_INTEGERS, _NO_INTEGERS, _NO_INTEGERS),  # Eviction.
    _NO_INTEGERS,  # Token types.
    *(np.zeros(0, np.uint8), _NO_INTEGERS),  # A mask among the new tokens.
]


class OpenVino(Contender):
    may_store_scores = True
    refuses_with = (RuntimeError,)

    def __init__(self, threads: int) -> None:
        super().__init__("openvino", ov.__version__.partition("-")[0], Arrays())
        self._core, self._threads = ov.Core(), threads

    def spellings(self, inputs: Inputs) -> Spellings:
        shape, dense = inputs.shape, {}
        spellings: Spellings = {}
        if (shape.causal or shape.q_len == 1) and shape.q_len <= shape.kv_len:
            spellings["PagedAttention"] = partial(self._paged, inputs)
        if shape.q_len == 1:  # For a lone query, the others take up to eight times as long.
            return spellings
        if not shape.hides_keys or shape.q_len == shape.kv_len:  # Its mask aligns top-left.
            sdpa = ov.opset13.scaled_dot_product_attention
            dense["ScaledDotProductAttention"] = partial(sdpa, causal=shape.hides_keys)
        if not shape.hides_keys:
            dense["MatMul and Softmax"] = partial(_formula, shape.head_size**-0.5)
        form = self.forms(shape)[-1]  # Neither takes grouped heads, and both are slower in "bshd".
        for operator, attend in dense.items():
            name = f"{operator}, {form}"
            spellings[name] = partial(self._dense, inputs, name, form, attend)
        return spellings

    def _dense(self, inputs: Inputs, name: str, form: Form, attend: Callable[..., Any]) -> Call:
        self.require_room(inputs.shape, name)
        q, k, v = inputs.arrange(form)
        output = aligned_copy(q)
        return self._call(inputs, attend, [q, k, v], output, output)

    def _paged(self, inputs: Inputs) -> Call:
        """The last `q_len` keys are new, and the operator writes them to its pages first."""
        shape = inputs.shape
        q, new_k, new_v = (
            aligned_copy(BSHD.transpose(array[:, :, -shape.q_len :]))
            for array in (inputs.q, inputs.k, inputs.v)
        )
        output = aligned_copy(q)
        sequences = np.arange(shape.batch + 1, dtype=np.int32)
        pages_each = -(-shape.kv_len // _PAGE_SIZE)
        table = np.arange(shape.batch * pages_each, dtype=np.int32).reshape(shape.batch, -1)

        def by_token(array: Array) -> Array:
            return array.reshape(shape.batch * shape.q_len, -1)

        def attend(*operands: Any) -> Any:
            for cache in operands[3:5]:  # OpenVINO would convert a typed cache at every call.
                cache.set_element_type(ov.Type.dynamic)
            scale, longest = np.array(shape.head_size**-0.5, "f4"), np.array(shape.kv_len, "i4")
            window, slopes = _OFF, _NO_REALS
            constants = map(ov.op.Constant, [scale, window, slopes, longest, *_UNUSED_FEATURES])
            node = ov.op._PagedAttentionExtension([x.output(0) for x in (*operands, *constants)])
            for name in "kv":
                node.rt_info[f"num_{name}_heads"] = shape.kv_heads
                node.rt_info[f"{name}_head_size"] = shape.head_size
            return node

        arrays = [
            *map(by_token, (q, new_k, new_v)),
            *(in_pages(array, table, _PAGE_SIZE) for array in (inputs.k, inputs.v)),
            np.full(shape.batch, shape.kv_len - shape.q_len, np.int32),
            sequences * shape.q_len,
            table.ravel(),
            sequences * pages_each,
        ]
        return self._call(inputs, attend, arrays, by_token(output), BSHD.transpose(output))

    def _call(
        self,
        inputs: Inputs,
        attend: Callable[..., Any],
        arrays: Sequence[Array],
        output: Array,
        output_in_bhsd: Array,
    ) -> Call:
        """A call that reads and writes these arrays, with no copy or new output."""
        real = _TYPES[inputs.dtype]
        *tensors, result = (
            ov.Tensor(x, ov.Shape(x.shape), ov.Type.i32 if x.dtype == np.int32 else real)
            for x in (*arrays, output)
        )
        # Left alone, or asked for a type that the processor lacks, OpenVINO computes in bf16
        # wherever it can. Its cache has 8 bits by default.
        native = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        arithmetic = real if inputs.dtype.name.upper() in native else ov.Type.f32
        settings = {
            "INFERENCE_PRECISION_HINT": arithmetic,
            "KV_CACHE_PRECISION": real,
            "INFERENCE_NUM_THREADS": self._threads,
        }
        with self.refusals():
            operands = [ov.op.Parameter(x.element_type, x.shape) for x in tensors]
            model = ov.Model([attend(*operands).output(0)], operands)
            request = self._core.compile_model(model, "CPU", settings).create_infer_request()
            request.set_input_tensors(dict(enumerate(tensors)))
            request.set_output_tensor(result)

        run = partial(_infer, request, [*tensors, result])

        def answer() -> Array:
            with self.refusals():
                run()
            return inputs.restore(output_in_bhsd)

        return Call(run, answer)


def _formula(scale: float, q: Any, k: Any, v: Any) -> Any:
    """OpenVINO fuses this, and so spares the pass in which its own operator scales an input."""
    scores = ov.opset13.matmul(q, k, transpose_a=False, transpose_b=True)
    scores = ov.opset13.multiply(scores, ov.opset13.constant(scale, q.get_element_type()))
    return ov.opset13.matmul(ov.opset13.softmax(scores, 3), v, transpose_a=False, transpose_b=False)


def _infer(request: Any, tensors: Sequence[Any]) -> None:
    """The request only points to its tensors' arrays, so the call must keep them alive."""
    request.infer(share_outputs=True)
