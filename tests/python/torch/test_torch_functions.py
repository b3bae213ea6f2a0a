"""Functions and block masks on each of PyTorch's routes: autograd, operators and graphs."""

import contextlib
import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import rapt
from rapt import _native, masks
from rapt._torch import passes
from rapt._torch.route import attend_with_maxima
from support.graphs import Recorder, compiled, needs_inverted_objects, needs_joined_objects
from support.training import (
    as_function,
    assert_identical,
    full_call,
    functions_for,
    leaves,
    loss_of,
    train,
)


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


@pytest.fixture(params=["function", "block mask"])
def form(request):
    return request.param


@pytest.fixture(params=[contextlib.nullcontext, Recorder], ids=["eager", "operators"])
def route(request):
    return request.param


def everything(form, dtype=torch.float32, storage="dense"):
    return as_function(full_call(storage, dtype, **functions_for(form, dtype)))


def test_captured_tensors_pass_gradcheck(route):
    attend, inputs = everything("function", torch.float64, "packed")
    with route():
        assert torch.autograd.gradcheck(attend, leaves(inputs), fast_mode=True)


def test_a_table_alone_may_need_a_gradient_and_gets_it_in_its_own_type():
    attend, inputs = everything("function")
    inputs[6] = inputs[6].bfloat16()
    expected = train(attend, [tensor.float() for tensor in inputs])[2:][6]
    inputs[6].requires_grad_()
    loss_of(attend(*inputs)).backward()
    assert_identical(inputs[6].grad, expected.bfloat16())


def test_gradients_pass_through_a_captured_view_to_its_parameter():
    def attend(x, weight):
        halves = weight.exp().mT.expand(2, 2, 4)
        return rapt.attention(
            x, x, x, score_mod=lambda s, b, h, p, j: s * halves[b, h, j] + x[b, p, h, 0]
        )

    inputs = [torch.randn(shape, dtype=torch.float64) for shape in ((2, 4, 2, 3), (4, 2))]
    assert torch.autograd.gradcheck(attend, leaves(inputs), fast_mode=True)


def test_the_operators_pass_opcheck(form):
    with Recorder() as recorder:
        train(*everything(form))
    torch.library.opcheck(
        torch.ops.rapt.forward.default, *recorder.arguments[torch.ops.rapt.forward.default]
    )
    constants = tree_map_only(
        torch.Tensor, torch.Tensor.detach, recorder.arguments[torch.ops.rapt.backward.default]
    )
    torch.library.opcheck(torch.ops.rapt.backward.default, *constants)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_gives_the_plain_gradients(form, reentrant):
    attend, inputs = everything(form)
    actual = train(lambda *inputs: checkpoint(attend, *inputs, use_reentrant=reentrant), inputs)
    assert_identical(actual, train(attend, inputs))


def test_autocast_leaves_the_tables_in_their_own_types():
    attend, inputs = everything("function")
    actual = train(torch.autocast("cpu")(attend), inputs)
    expected = train(attend, [*(x.bfloat16() for x in inputs[:3]), *inputs[3:]])
    assert_identical(actual[:2] + actual[5:], expected[:2] + expected[5:])


@pytest.mark.parametrize("option", ["mask", "score_mod"])
def test_a_tensor_changed_between_the_passes_is_an_error(route, option):
    table, x = torch.ones(4), torch.randn(4, 2, 8, requires_grad=True)
    functions = {
        "mask": lambda b, h, p, j: table[j] > 0,
        "score_mod": lambda s, *i: s * table[i[3]],
    }
    with route():
        out = rapt.attention(x, x, x, **{option: functions[option]})
        table[1] = 0
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_numpy_tables_and_those_of_a_block_mask_may_change_between_the_passes(route):
    ids, shifts = torch.tensor([0, 0, 1, 1]), torch.randn(4).numpy()
    inputs = leaves(torch.randn(3, 4, 2, 8))
    mask = rapt.block_mask(masks.documents(ids), 4, 4)

    def attend(*qkv):
        return rapt.attention(*qkv, mask=mask, score_mod=lambda s, *i: s * rapt.table(shifts)[i[3]])

    expected = train(attend, inputs)[1:]
    with route():
        out = attend(*inputs)
        ids[1], shifts[1] = 1, 9
        assert_identical(list(torch.autograd.grad(loss_of(out), inputs)), expected)


@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_a_mask_function_is_built_once_for_both_passes(monkeypatch, compiler):
    given, differentiate = [], _native.differentiate

    def spy(arguments, *others, **named):
        given.append(arguments.call.get("_blocks") is not None)
        differentiate(arguments, *others, **named)

    monkeypatch.setattr(_native, "differentiate", spy)

    def attend(q, k, v):
        return rapt.attention(q, k, v, mask=lambda b, h, p, j: j <= p)

    inputs = torch.randn(3, 70, 2, 8)
    function = compiled(attend, compiler) if compiler else attend
    gc.collect()
    kept = len(passes._built)
    actual = train(function, inputs)
    assert given == [True]
    assert len(passes._built) == kept
    torch.testing.assert_close(
        actual, train(lambda *qkv: rapt.attention(*qkv, causal=True), inputs)
    )


def test_saved_tensors_that_were_copied_give_the_same_gradients(form):
    attend, inputs = everything(form)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        actual = train(attend, inputs)
    assert_identical(actual, train(attend, inputs))


def test_vmap_over_tables_equals_a_loop_in_both_passes(form):
    def loss(table, ids):
        score_mod = lambda s, b, h, p, j: s + table[p - j]  # noqa: E731
        mask = masks.documents(ids)
        mask = mask if form == "function" else rapt.block_mask(mask, 5, 5)
        return loss_of(rapt.attention(x, x, x, mask=mask, score_mod=score_mod))

    x, tables = torch.randn(5, 2, 4), torch.randn(2, 9)
    ids = torch.tensor([[0, 0, 1, 1, 1], [0, 0, 0, 0, 1]])
    expected = torch.stack([torch.func.grad(loss)(*pair) for pair in zip(tables, ids, strict=True)])
    assert_identical(torch.vmap(torch.func.grad(loss))(tables, ids), expected)
    assert_identical(torch.func.grad(lambda t: torch.vmap(loss)(t, ids).sum())(tables), expected)


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data_give_the_right_shapes(kind):
    mode = FakeTensorMode() if kind == "fake" else torch.device("meta")
    with mode:
        x, table = leaves([torch.empty(2, 9, 3, 4), torch.empty(3, 9)])
        mask = rapt.block_mask(masks.documents(torch.empty(9, dtype=torch.int64)), 9, 9)
        out = rapt.attention(x, x, x, mask=mask, score_mod=lambda s, b, h, p, j: s + table[h, j])
        gradients = torch.autograd.grad(out.sum(), (x, table))
    assert [tensor.shape for tensor in (out, *gradients)] == [x.shape, x.shape, table.shape]


def test_compiled_code_gives_eager_results_and_gradients(form):
    attend, inputs = everything(form)
    assert_identical(train(compiled(attend), inputs), train(attend, inputs))


def documents_of(length):
    return torch.randint(8, (length,)).eq(0).cumsum(0)


@pytest.mark.parametrize("made", ["outside", "inside"])
def test_a_new_mask_and_length_for_each_batch_compiles_at_most_twice(made):
    def make(ids):
        same = masks.documents(ids)
        return rapt.block_mask(lambda b, h, p, j: same(b, h, p, j) & (j <= p), len(ids), len(ids))

    def attend(x, mask):
        return rapt.attention(x, x, x, mask=make(mask) if made == "inside" else mask)

    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(attend, counter)
    # The first two masks have the same size in bytes.
    for length in [39, 40, *range(57, 57 + 18 * 13, 13)]:
        x, ids = torch.randn(1, length, 2, 4), documents_of(length).to(torch.int8)
        mask = ids if made == "inside" else make(ids)
        assert_identical(*(train(lambda x, f=f, m=mask: f(x, m), [x]) for f in (function, attend)))
    assert counter.frame_count <= 2


def test_masks_are_made_inside_compiled_code():
    def attend(x, built, flags, lengths):
        local = masks.window(x.shape[1] // 4, 1), masks.chunks(5), masks.neighbourhood((4, 5), 3)
        wide = masks.global_tokens(flags), masks.prefix([2, 3]), masks.documents(lengths=[15, 5])
        others = built.to(x.device), masks.padding(lengths)
        return [rapt.attention(x, x, x, mask=mask) for mask in (*local, *wide, *others)]

    built = rapt.block_mask(masks.from_blocks(torch.rand(10, 10) > 0.2, 2), 20, 20)
    inputs = torch.randn(2, 20, 2, 4), built, torch.rand(20) > 0.8, torch.tensor([20, 11])
    assert_identical(compiled(attend)(*inputs), attend(*inputs))


@needs_joined_objects
@pytest.mark.parametrize("inverts", [False, pytest.param(True, marks=needs_inverted_objects)])
def test_masks_combine_inside_compiled_code(inverts):
    def attend(x, built):
        mask = (masks.window(3, 1) | (~built if inverts else built)) & (lambda b, h, p, j: j != 7)
        return rapt.attention(x, x, x, mask=mask)

    inputs = torch.randn(20, 2, 4), rapt.block_mask(masks.documents(lengths=[15, 5]), 20, 20)
    assert_identical(compiled(attend)(*inputs), attend(*inputs))


def test_masks_combine_inside_compiled_code_with_graph_breaks_allowed():
    """This holds even where Dynamo cannot trace the operators."""

    def attend(x, built):
        return rapt.attention(x, x, x, mask=(masks.window(3, 1) | ~built) & masks.causal())

    inputs = torch.randn(20, 2, 4), rapt.block_mask(masks.documents(lengths=[15, 5]), 20, 20)
    assert_identical(torch.compile(attend, backend="aot_eager")(*inputs), attend(*inputs))


def test_a_mask_made_in_compiled_code_is_checked_and_may_leave_it():
    def make(ids, x):
        mask = rapt.block_mask(masks.documents(ids), 9, 9)
        return mask, rapt.attention(x, x, x, mask=mask)

    ids, function = documents_of(12), compiled(make)
    expected = rapt.block_mask(masks.documents(ids), 9, 9)
    mask, _ = function(ids, torch.randn(9, 1, 4))
    ids += torch.arange(12)
    assert mask == expected
    with pytest.raises(rapt.ArgumentError, match=r"(?s)mask.*\b9\b"):
        function(ids, torch.randn(10, 1, 4))


class Layer(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 7))
        mask = masks.window(5, 0) | masks.prefix(1)
        self.mask = mask if form == "function" else rapt.block_mask(mask, 64, 64)

    def forward(self, x):
        def score_mod(score, b, h, p, j):
            return score + self.table[h, (p - j) % 7]

        return rapt.attention(x, x, x, mask=self.mask, score_mod=score_mod)


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_serves_other_lengths_and_trains_its_table(form, strict):
    layer, shapes = Layer(form), [{0: torch.export.Dim("length", min=4)}]
    example = (torch.randn(6, 2, 4),)
    program = torch.export.export(layer, example, dynamic_shapes=shapes, strict=strict).module()
    x = torch.randn(11, 2, 4)
    actual, expected = (torch.autograd.grad(loss_of(f(x)), f.table) for f in (program, layer))
    assert_identical(actual, expected)


def test_a_mask_made_in_inference_mode_serves_training():
    with torch.inference_mode():
        mask = rapt.block_mask(masks.documents(lengths=[2, 3]), 5, 5)
    x = torch.randn(5, 2, 4)
    for form in (mask, mask & masks.window(None, None)):
        actual = train(lambda x, form=form: rapt.attention(x, x, x, mask=form), [x])
        expected = train(lambda x: rapt.attention_packed(x, x, x, [0, 2, 5], [0, 2, 5]), [x])
        torch.testing.assert_close(actual, expected)


def test_the_maxima_are_each_rows_highest_visible_score():
    q, k = torch.randn(2, 1, 2, 70, 8)
    mask = masks.window(9, 0) & ~masks.prefix(1)
    *_, maxima = attend_with_maxima(
        {"q": q, "k": k, "v": k, "layout": "bhsd", "scale": 0.5, "mask": mask}
    )
    visible = mask(0, 0, torch.arange(70)[:, None], torch.arange(70))
    torch.testing.assert_close(maxima, (0.5 * q @ k.mT).where(visible, -torch.inf).amax(-1))
