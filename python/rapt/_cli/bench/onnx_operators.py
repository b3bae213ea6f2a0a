"""The ways to state a problem in each of ONNX Runtime's three attention operators."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from rapt._cli.bench.dtypes import Array
from rapt._cli.bench.inputs import Form, Heads, Inputs, aligned_copy, plausible_forms, visible_keys
from rapt._cli.bench.onnx_model import MICROSOFT_DOMAIN, STANDARD_DOMAIN, Node
from rapt._cli.bench.shapes import Shape


@dataclass(frozen=True)
class Statement:
    name: str
    output_form: Form
    make_node: Callable[[], Node]


def statements(inputs: Inputs) -> Iterator[Statement]:
    shape = inputs.shape
    if shape.q_len <= shape.kv_len:
        yield Statement("GroupQueryAttention", Form("bshd"), partial(_group_query, inputs))
    for form in plausible_forms(shape):
        yield Statement(f"Attention, {form}", form, partial(_standard, inputs, form))
        if shape.group == 1 or form.heads is not Heads.AS_GIVEN:
            yield Statement(
                f"MultiHeadAttention, {form}",
                Form("bshd", form.heads),
                partial(_multi_head, inputs, form),
            )


def _standard(inputs: Inputs, form: Form) -> Node:
    q, k, v = inputs.arrange(form)
    attributes = {}
    if form.layout == "bshd":
        attributes = {"q_num_heads": q.shape[2], "kv_num_heads": k.shape[2]}
        q, k, v = map(_merge_heads, (q, k, v))
    arrays = {"q": q, "k": k, "v": v}
    if _needs_mask_array(inputs.shape):
        arrays["mask"] = _additive_mask(inputs.shape)
    else:
        attributes["is_causal"] = int(inputs.shape.hides_keys)
    return Node(STANDARD_DOMAIN, "Attention", attributes, arrays, {"output": aligned_copy(q)})


def _multi_head(inputs: Inputs, form: Form) -> Node:
    """Queries are always "bshd". Keys and values in "bhsd" spare the operator its transposes."""
    q, k, v = inputs.arrange(form)
    q = aligned_copy(form.transpose(q).swapaxes(1, 2))
    attributes = {"num_heads": q.shape[2]}
    if form.layout == "bshd":
        k, v = map(_merge_heads, (k, v))
    q = _merge_heads(q)
    arrays: dict[str, Array | None] = {"q": q, "k": k, "v": v}
    if _needs_mask_array(inputs.shape):
        mask = _additive_mask(inputs.shape)[None, None]
        arrays |= {"projection_bias": None, "key_padding_mask": None, "mask": mask}
    else:
        attributes["unidirectional"] = int(inputs.shape.hides_keys)
    outputs = {"output": aligned_copy(q)}
    return Node(MICROSOFT_DOMAIN, "MultiHeadAttention", attributes, arrays, outputs)


def _group_query(inputs: Inputs) -> Node:
    """The last `q_len` keys are new. The cache is updated in place, not copied at each call."""
    shape = inputs.shape
    q, new_k, new_v = (
        _merge_heads(aligned_copy(array[:, :, -shape.q_len :].swapaxes(1, 2)))
        for array in (inputs.q, inputs.k, inputs.v)
    )
    k_cache, v_cache = aligned_copy(inputs.k), aligned_copy(inputs.v)
    attributes = {"num_heads": shape.heads, "kv_num_heads": shape.kv_heads}
    if not shape.causal and shape.q_len > 1:
        attributes["causal"] = 0  # Left out otherwise, since older releases do not know it.
    arrays = {
        "q": q,
        "new_k": new_k,
        "new_v": new_v,
        "past_k": k_cache,
        "past_v": v_cache,
        "last_keys": np.full(shape.batch, shape.kv_len - 1, np.int32),
        "kv_len": np.array([shape.kv_len], np.int32),
    }
    outputs = {"output": aligned_copy(q), "present_k": k_cache, "present_v": v_cache}
    return Node(MICROSOFT_DOMAIN, "GroupQueryAttention", attributes, arrays, outputs)


def _merge_heads(array: Array) -> Array:
    return array.reshape(*array.shape[:2], -1)


def _needs_mask_array(shape: Shape) -> bool:
    """Without a cache, the operators' own causal masks align top-left."""
    return shape.hides_keys and shape.q_len != shape.kv_len


def _additive_mask(shape: Shape) -> Array:
    visible = visible_keys(shape, np.arange(shape.q_len))
    return np.where(visible, np.float32(0), np.float32(-np.inf))
