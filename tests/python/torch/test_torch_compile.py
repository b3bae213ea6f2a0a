"""Compiling and exporting, and the operators that serve them."""

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import rapt
from rapt._torch import schema
from support.calls import CPU_BACKENDS
from support.graphs import Recorder, compiled
from support.processes import run_python
from support.training import as_function, assert_identical, full_call, leaves, loss_of, train


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


@pytest.fixture(params=["dense", "packed"])
def storage(request):
    return request.param


def test_every_option_gives_eager_results_and_gradients(storage):
    attend, inputs = as_function(full_call(storage))
    assert_identical(train(compiled(attend), inputs), train(attend, inputs))


def test_options_may_be_lists_and_numpy_arrays():
    mask = np.tri(5, 5, 1, dtype=bool)

    def attend(q, k, v):
        options = {"q_start": [0, 1], "alibi": [1, 0], "sinks": [0.1, 0.3], "mask": mask}
        return rapt.attention_packed(q, k, v, [0, 2, 5], (0, 3, 5), **options)

    inputs = torch.randn(3, 5, 2, 4)
    assert_identical(train(compiled(attend), inputs), train(attend, inputs))


def test_a_numpy_mask_changed_between_the_passes_has_no_effect():
    mask = np.tri(5, dtype=bool)
    inputs = leaves(torch.randn(3, 5, 2, 4))

    def attend(q, k, v):
        return rapt.attention(q, k, v, mask=mask)

    expected = train(attend, inputs)[1:]
    out = compiled(attend, "inductor")(*inputs)  # It drops the copies that it can see.
    mask[...] = True
    assert_identical(list(torch.autograd.grad(loss_of(out), inputs)), expected)


def test_one_graph_serves_every_length_window_and_start():
    def attend(q, k, v, left):
        return rapt.attention(q, k, v, window=(left, None), q_start=k.shape[1] // 2, dropout=0.5)

    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(attend, counter, dynamic=True)
    for queries, keys, left in [(5, 9, 3), (7, 20, 6), (40, 33, 11)]:
        inputs = [torch.randn(2, length, 4, 8) for length in (queries, keys, keys)]
        results = []
        for candidate in (function, attend):
            torch.manual_seed(keys)
            results.append(train(lambda *qkv, f=candidate, left=left: f(*qkv, left), inputs))
        assert_identical(*results)
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_results_have_eager_strides(compiler):
    def attend(q, k, v):
        return rapt.attention(q, k, v, layout="bhsd", return_lse=True)

    q, v = torch.randn(2, 2, 17, 4, 64).transpose(2, 3)
    inputs = leaves([q, torch.randn(2, 4, 17, 64), v])

    def results_of(function):
        results = function(*inputs)
        return [*results, *torch.autograd.grad(loss_of(results), inputs)]

    actual, expected = results_of(compiled(attend, compiler)), results_of(attend)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def test_one_graph_follows_the_back_end_scope_into_its_backward_pass(monkeypatch):
    function = compiled(lambda *qkv: rapt.attention(*qkv))
    inputs = leaves(torch.randn(3, 1, 16, 2, 8))
    for backend in CPU_BACKENDS:
        monkeypatch.delenv("RAPT_BACKEND", raising=False)
        expected = train(lambda *qkv, name=backend: rapt.attention(*qkv, backend=name), inputs)
        with rapt.use_backend(backend):
            out = function(*inputs)
        monkeypatch.setenv("RAPT_BACKEND", "unknown")
        assert_identical([out, *torch.autograd.grad(loss_of(out), inputs)], expected)


def test_autocast_applies_to_compiled_code():
    function = compiled(lambda *qkv: rapt.attention(*qkv))
    inputs = torch.randn(3, 1, 6, 2, 8)
    actual, expected = (train(torch.autocast("cpu")(f), inputs) for f in (function, rapt.attention))
    assert actual[0].dtype == torch.bfloat16
    assert_identical(actual, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_out_is_written_in_its_own_type(mode):
    def attend(x, out):
        return rapt.attention(x, x, x, out=out)

    x, out = torch.randn(6, 2, 8).bfloat16(), torch.empty(6, 2, 8)
    with mode():
        compiled(attend)(x, out)
    assert_identical(out, attend(x, torch.empty(6, 2, 8)))


def test_bad_input_raises_the_same_error_from_a_graph():
    q, k = torch.randn(4, 3, 8), torch.randn(4, 2, 8)
    with pytest.raises(rapt.ArgumentError, match="q has 3 heads"):
        compiled(lambda q, k: rapt.attention(q, k, k))(q, k)


def test_the_compilers_disk_cache_tells_revisions_of_the_operators_apart(monkeypatch):
    def keys():
        """Those of Dynamo's graph, and of the forward and backward graphs that are made from it."""
        found = []

        def note(graph, _inputs):
            found.append(graph.code)
            return make_boxed_func(graph)

        def backend(graph, inputs):
            note(graph, inputs)
            return aot_autograd(fw_compiler=note)(graph, inputs)

        torch.compiler.reset()
        train(compiled(lambda x: rapt.attention(x, x, x), backend), [torch.randn(4, 2, 8)])
        return found

    before = keys()
    assert keys() == before
    monkeypatch.setattr(schema, "REVISION", "upgraded")
    assert [old != new for old, new in zip(before, keys(), strict=True)] == [True] * 3


def test_the_first_call_of_a_process_may_be_compiled_and_rapt_imported_first():
    script = """
        import rapt
        early = rapt.block_mask(rapt.masks.documents(lengths=[1, 3]), 4, 4)
        import torch

        def attend(x):
            late = rapt.block_mask(lambda *pair: ~early(*pair), 4, 4)
            return sum(rapt.attention(x, x, x, causal=True, mask=mask) for mask in (late, early))

        torch._dynamo.config.error_on_recompile = True
        function = torch.compile(attend, backend="aot_eager", fullgraph=True)
        x = torch.randn(4, 2, 8, requires_grad=True)
        gradients = [torch.autograd.grad(f(x).sum(), x)[0] for f in (function, attend, function)]
        torch.testing.assert_close(gradients, [gradients[1]] * 3)
    """
    run_python(script)


class Layer(torch.nn.Module):
    def forward(self, q, k, v, bias):
        return rapt.attention(q, k, v, causal=True, q_start=k.shape[1] - 2, bias=bias, dropout=0.5)


def layer_inputs(length):
    return (*[torch.randn(2, length, 3, 8) for _ in "qkv"], torch.randn(length, length))


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_serves_other_lengths_and_has_gradients(strict):
    length = torch.export.Dim("length", min=4)
    shapes = [*[{1: length}] * 3, {0: length, 1: length}]
    program = torch.export.export(Layer(), layer_inputs(6), dynamic_shapes=shapes, strict=strict)
    inputs, results = layer_inputs(11), []
    for module in (program.module(), Layer()):
        torch.manual_seed(1)
        results.append(train(module, inputs))
    assert_identical(*results)


def test_a_saved_program_loads_once_rapt_is_imported(tmp_path):
    torch.export.save(torch.export.export(Layer(), layer_inputs(6)), tmp_path / "layer.pt2")
    script = f"""
        import torch, rapt

        layer = torch.export.load({str(tmp_path / "layer.pt2")!r}).module()
        print(list(layer(*torch.ones(3, 2, 6, 3, 8), torch.ones(6, 6)).shape))
    """
    assert run_python(script) == "[2, 6, 3, 8]"


def descriptions(tensors):
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data_give_the_right_shapes(storage, kind, dtype):
    call = full_call(storage, dtype, seed=None)
    expected = descriptions(train(*as_function(call)))
    convert = FakeTensorMode().from_tensor if kind == "fake" else lambda tensor: tensor.to("meta")
    call = tree_map_only(torch.Tensor, convert, call)
    assert descriptions(train(*as_function(call))) == expected


def test_meta_tensors_are_checked_as_real_ones_are():
    q, k = torch.empty(4, 3, 8, device="meta"), torch.empty(4, 2, 8, device="meta")
    with pytest.raises(rapt.ArgumentError, match="q has 3 heads"):
        rapt.attention(q, k, k)


def recorded_arguments(storage):
    attend, inputs = as_function(full_call(storage))
    inputs[0] = inputs[0].mT.contiguous().mT
    with Recorder() as recorder:
        train(attend, inputs)
    return recorder.arguments


def test_the_operators_pass_opcheck(storage):
    arguments = recorded_arguments(storage)
    torch.library.opcheck(
        torch.ops.rapt.forward.default, *arguments[torch.ops.rapt.forward.default]
    )
    constants = tree_map_only(
        torch.Tensor, torch.Tensor.detach, arguments[torch.ops.rapt.backward.default]
    )
    torch.library.opcheck(torch.ops.rapt.backward.default, *constants)


def test_the_operators_pass_gradcheck(storage):
    attend, inputs = as_function(full_call(storage, torch.float64))
    with Recorder() as recorder:
        assert torch.autograd.gradcheck(attend, leaves(inputs), fast_mode=True)
    assert {
        torch.ops.rapt.forward.default,
        torch.ops.rapt.backward.default,
    } <= recorder.arguments.keys()
