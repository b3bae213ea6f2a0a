"""Running PyTorch's work on a GPU in the ways that show a hidden wait."""

import contextlib

import torch

import rapt
from support.accuracy import Expectation, GradientExpectation
from support.calls import Result, run
from support.devices import on, on_host
from support.gradients import normal_upstream, run_backward


def check_both_passes(device, call, backend=None, **replaced):
    """Holds `call`, which lies on the CPU, to the oracle. `replaced` is for the device alone."""
    moved, upstream = on(device, call) | replaced, normal_upstream(call, lse=True)
    Expectation(call).check(on_host(run(moved, backend)))
    gradients = run_backward(moved, Result(*(x.to(device) for x in upstream)), backend)
    GradientExpectation(call, upstream).check(on_host(gradients))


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
