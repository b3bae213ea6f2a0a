"""Taking the gradients of a call, from Rapt or from the oracle.

Gradients come in a dict, by the names "q", "k", "v", "bias0", "bias1", ..., "sinks", and "table0",
... for the float tables of a `ScoreMod`. What flows into the backward pass is the *upstream*: a
`Result` of the gradients of out and lse, either of which may be None.
"""

import torch
from torch.testing import assert_close

import rapt
from support import oracle
from support.calls import Result, run, token_axis


def differentiable_inputs(call):
    biases = {f"bias{n}": bias for n, bias in enumerate(oracle.biases_of(call.get("bias")))}
    sinks = {"sinks": call["sinks"]} if isinstance(call.get("sinks"), torch.Tensor) else {}
    tables = {name: x for name, x in _tables(call).items() if x.is_floating_point()}
    return {name: call[name] for name in "qkv"} | biases | sinks | tables


def _tables(call):
    return {f"table{n}": x for n, x in enumerate(getattr(call.get("score_mod"), "tables", ()))}


def with_inputs(call, inputs):
    """`call` with some of its differentiable inputs replaced."""
    changed = call | {name: x for name, x in inputs.items() if name in call}
    if tables := _tables(call):
        replaced = [inputs.get(name, table) for name, table in tables.items()]
        changed["score_mod"] = call["score_mod"].with_tables(replaced)
    bias = call.get("bias")
    if isinstance(bias, list | tuple):
        changed["bias"] = type(bias)(inputs.get(f"bias{n}", x) for n, x in enumerate(bias))
    elif "bias0" in inputs:
        changed["bias"] = inputs["bias0"]
    return changed


def normal_upstream(call, *, out=True, lse=False):
    """Unit-normal gradients for the results that are named."""
    q = call["q"]
    lse_shape = q.transpose(token_axis(call), -2).shape[:-1]
    sum_type = torch.promote_types(q.dtype, torch.float32)
    return Result(
        torch.randn(*q.shape[:-1], call["v"].shape[-1]).to(q.dtype) if out else None,
        torch.randn(lse_shape, dtype=sum_type) if lse else None,
    )


def differentiate(attend, call, upstream, names=None):
    """The gradients of `attend(call)`, with only the named inputs (default: all) requiring one."""
    inputs = differentiable_inputs(call)
    leaves = {name: inputs[name].detach().requires_grad_() for name in names or inputs}
    results = attend(with_inputs(call, leaves))[:2]
    flows = [(x, g.to(x.dtype)) for x, g in zip(results, upstream, strict=True) if g is not None]
    outputs, flowing = zip(*flows, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), flowing, materialize_grads=True)
    return dict(zip(leaves, gradients, strict=True))


def run_backward(call, upstream, backend=None, names=None):
    """Rapt's gradients."""
    return differentiate(lambda call: run(call, backend), call, upstream, names)


def from_lse(call, upstream, saved):
    """The gradients of q, k and v by `attention_backward`, which is given the result `saved`."""
    options = {name: value for name, value in call.items() if name not in ("q", "k", "v")}
    arrays = (upstream.out, *(call[name] for name in "qkv"), *saved)
    gradients = rapt.attention_backward(*arrays, grad_lse=upstream.lse, **options)
    return dict(zip("qkv", gradients, strict=True))


def assert_same_with_gradients(actual, expected, inputs, **tolerance):
    """Two results agree, and so do the gradients that they give `inputs`."""
    upstream = torch.randn_like(expected)
    assert_close(actual, expected, **tolerance)
    gradients = (
        torch.autograd.grad(out, inputs, upstream, retain_graph=out is expected)
        for out in (actual, expected)
    )
    assert_close(*gradients, **tolerance)
