"""Running PyTorch's work on a GPU in the ways that show a hidden wait."""

import contextlib

import torch

import rapt
from support.accuracy import Expectation, GradientExpectation
from support.calls import Result, run
from support.devices import on, on_host
from support.gradients import normal_upstream, run_backward
from support.training import as_function, leaves, loss_of


def check_both_passes(device, call, backend=None, **replaced):
    """Holds `call`, which lies on the CPU, to the oracle. `replaced` is for the device alone."""
    moved, upstream = on(device, call) | replaced, normal_upstream(call, lse=True)
    Expectation(call).check(on_host(run(moved, backend)))
    gradients = run_backward(moved, Result(*(x.to(device) for x in upstream)), backend)
    GradientExpectation(call, upstream).check(on_host(gradients))


def along(function, inputs, directions):
    """The tangents of a function's results, and then those of their loss's gradients."""
    _, tangents = torch.func.jvp(function, tuple(inputs), tuple(directions))
    inputs = leaves(inputs)
    gradients = torch.autograd.grad(loss_of(function(*inputs)), inputs, create_graph=True)
    return [*tangents, *torch.autograd.grad(gradients, inputs, directions)]


def check_tangents(move, call):
    """Holds the tangent passes of a float64 call that has every option to the CPU's reference.

    `move` is applied to the call once the reference has run, and takes it to the GPU.
    """
    function, inputs = as_function(call)
    directions = [torch.randn_like(x) for x in inputs]
    with rapt.use_backend("reference"):
        expected = along(function, inputs, directions)
    function, inputs = as_function(move(call))
    directions = [each.to(x.device) for each, x in zip(directions, inputs, strict=True)]
    torch.testing.assert_close(on_host(along(function, inputs, directions)), expected)


def check_narrow_tangents(move, dtype, size):
    """Holds 16-bit tangent passes to the plain formula in float64, within twice the error that
    the formula makes in their own type. `move` takes a tensor to the GPU."""
    shapes = (1, 70, 2, size), (1, 90, 1, size), (1, 90, 1, size)
    inputs, directions = ([torch.randn(shape).to(dtype) for shape in shapes] for _ in range(2))
    shown = torch.arange(90)[None] % 5 != 0

    def formula(q, k, v):
        scores = torch.einsum("bihc,bjc->bhij", q, k[:, :, 0]) / size**0.5
        weights = scores.masked_fill(~shown, -torch.inf).softmax(-1)
        return (torch.einsum("bhij,bjc->bihc", weights, v[:, :, 0]),)

    exact = along(formula, [x.double() for x in inputs], [x.double() for x in directions])
    plain = along(formula, inputs, directions)
    key_mask = move(shown)
    found = along(
        lambda *qkv: (rapt.attention(*qkv, key_mask=key_mask),),
        [move(x) for x in inputs],
        [move(x) for x in directions],
    )
    for ours, theirs, right in zip(on_host(found), plain, exact, strict=True):
        assert (ours - right).abs().max() <= 2 * (theirs - right).abs().max()


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(function):
    """Warms `function` up, and captures it. Returns a function that replays it for its results."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()

    def replay():
        graph.replay()
        return results

    return replay


def raise_faults(function):
    """Whether the call itself finds the fault or a kernel does, it is raised here."""
    function()
    rapt.check()
