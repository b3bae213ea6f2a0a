"""What a function may capture, what comes of tracing it, and what is refused."""

import functools
import math
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

import rapt
from rapt._trace import trace_mask, trace_score
from support.errors import assert_names
from support.processes import run_python
from support.tracing import RoundedWithSlope, assert_same_gradients, eager_values, traced_values

ROWS, KEYS = np.arange(6)[:, None], np.arange(6)


def dense(mask):
    return trace_mask(mask)(0, 0, ROWS, KEYS)


def window(b, h, q_idx, kv_idx, width=2):
    return (q_idx >= kv_idx) & (q_idx - kv_idx <= width)


class Window:
    def __call__(self, b, h, q_idx, kv_idx):
        return window(b, h, q_idx, kv_idx)


class WindowModule(torch.nn.Module):
    def forward(self, b, h, q_idx, kv_idx):
        return window(b, h, q_idx, kv_idx)


def test_every_kind_of_callable_gives_one_expression():
    kinds = [window, lambda *a: window(*a), functools.partial(window, width=2), Window()]
    texts = {trace_mask(kind).text for kind in (*kinds, Window().__call__, WindowModule())}
    assert len(texts) == 1
    np.testing.assert_array_equal(dense(window), window(0, 0, ROWS, KEYS))


def test_repeats_are_merged_and_unused_work_is_dropped():
    used, unused = torch.arange(6), torch.arange(6)

    def mask(b, h, q, k):
        _ = unused[h] * 3
        return (used[q] > used[k]) | (used[k] < used[q])

    traced = trace_mask(mask)
    assert traced.text == "query;key;read 0 0;read 0 1;less 3 2;bit_or 4 4"
    assert len(traced.tables) == 1
    assert traced.tables[0] is used


def test_a_long_row_costs_only_the_elements_that_are_used():
    wide = torch.zeros(1).expand(2, 10**9)
    assert trace_mask(lambda b, h, q, k: (wide[b] * 2).long()[k] > 0).text.count(";") < 10


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_captured_arrays_are_read_at_run_time(make):
    offset, limits = make(1), make([0, 0, 0, 0, 0, 0])
    traced = trace_mask(lambda b, h, q, k: offset + q >= k + rapt.table(limits)[k])
    offset += 2
    limits[4] = 9
    expected = KEYS + np.array([0, 0, 0, 0, 9, 0]) <= ROWS + 3
    np.testing.assert_array_equal(traced(0, 0, ROWS, KEYS), expected)


def test_views_made_inside_keep_their_gradients():
    weights = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert_same_gradients(lambda k: weights[1][k] * weights.T[k, 2].exp(), 4, [weights])


def test_a_module_with_parameters():
    layers = [
        torch.nn.Embedding(5, 3),
        torch.nn.Linear(3, 4),
        torch.nn.GELU(),
        torch.nn.Linear(4, 2),
    ]
    module = torch.nn.Sequential(*layers).double()
    assert_same_gradients(lambda k: module(k)[k % 2], 5, list(module.parameters()))


def test_no_grad_inside_a_function_stops_the_gradient():
    weights = torch.randn(4, dtype=torch.float64, requires_grad=True)

    def function(k):
        with torch.no_grad():
            factor = weights[k].sin()
        return factor * weights[k]

    assert_same_gradients(function, 4, [weights])


def test_a_table_is_also_an_ordinary_array():
    ids = rapt.table([[0, 0, 1, 1, 1, 2]])

    def mask(b, h, q, k):
        return ids[0][q] == ids[b, k]

    expected = mask(0, 0, ROWS, KEYS)
    assert expected.sum() == 14
    np.testing.assert_array_equal(dense(mask), expected)
    np.testing.assert_array_equal(flex.create_mask(mask, 1, 1, 6, 6, "cpu")[0, 0], expected)


def test_numpy_tables_need_no_pytorch():
    run_python("""
        import sys, numpy as np, rapt
        ids, x = rapt.table(np.array([0, 0, 1])), np.eye(3, dtype=np.float32)[None, :, None]
        out = rapt.attention(
            0 * x, x, x,
            mask=lambda b, h, q, k: ids[q] == ids[k],
            score_mod=lambda s, b, h, q, k: np.where(k == 0, np.log(3.0), s).astype(s.dtype),
        )
        assert np.allclose(out[0, :, 0], [[0.75, 0.25, 0], [0.75, 0.25, 0], [0, 0, 1]]), out
        assert "torch" not in sys.modules
    """)


def test_pytorchs_combinators():
    mask = flex.or_masks(flex.and_masks(window, flex.noop_mask), lambda b, h, q, k: k == 5)
    np.testing.assert_array_equal(dense(mask), flex.create_mask(mask, 1, 1, 6, 6, "cpu")[0, 0])


def test_the_mask_functions_of_transformers():
    from transformers import masking_utils as masks

    padding, ids = torch.tensor([[0, 1, 1, 1, 1, 1]]).bool(), torch.tensor([[0, 0, 0, 1, 1, 2]])
    for mask in (
        masks.sliding_window_causal_mask_function(3),
        masks.sliding_window_bidirectional_mask_function(2),
        masks.chunked_causal_mask_function(2, torch.tensor([1])),
        masks.and_masks(masks.bidirectional_mask_function, masks.padding_mask_function(padding)),
        masks.or_masks(masks.causal_mask_function, masks.packed_sequence_mask_function(ids)),
        masks.add_offsets_to_mask_function(masks.causal_mask_function, torch.tensor(2), 1),
    ):
        np.testing.assert_array_equal(dense(mask), flex.create_mask(mask, 1, 1, 6, 6, "cpu")[0, 0])


def test_a_traced_function_can_be_called_like_the_original():
    ids = torch.tensor([0, 0, 1, 1, 1, 2, 2])

    def mask(b, h, q, k):
        return (ids[q] == ids[k]) | (h == b + 1)

    traced = pickle.loads(pickle.dumps(trace_mask(mask)))
    assert traced(0, 0, 2, 4)
    assert not traced(0, 0, 1, 2)
    assert torch.equal(*(flex.create_mask(f, 2, 3, 5, 6, "cpu") for f in (traced, mask)))
    shifted = dense(lambda b, h, q, k: ~traced(b, 0, q + 1, k))
    np.testing.assert_array_equal(shifted, ~mask(0, 0, ROWS + 1, KEYS))

    halve = trace_score(lambda score, b, h, q, k: score / 2 + ids[k])
    twice = trace_score(lambda score, *at: halve(halve(score, *at), *at))
    assert twice(torch.tensor([8.0]), 0, 0, 0, torch.tensor([0, 6])).tolist() == [2, 5]
    with pytest.raises(rapt.ArgumentTypeError, match="expected 5"):
        halve(0, 0, 0, 0)
    with pytest.raises(rapt.ArgumentTypeError, match="query is float64"):
        traced(0, 0, 0.5, 0)


def test_threads_trace_at_once():
    def width_of(width):
        return dense(functools.partial(window, width=width))[5].sum() - 1

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(width_of, [*range(5)] * 40)) == [*range(5)] * 40


SHORT = torch.arange(8).view(2, 4)


@pytest.mark.parametrize(
    "read",
    [
        lambda k: SHORT[0, k],
        lambda k: SHORT[k * 0, 1:][k],
        lambda k: SHORT[k * 0, -5],
        lambda k: torch.stack([k, k])[k],
        lambda k: k.expand(3)[k],
        lambda k: SHORT[k * 0].view(2, 2)[0, k],
    ],
)
def test_an_index_out_of_range_is_a_fault_unless_it_is_discarded(read):
    with pytest.raises(rapt.TableIndexError):
        dense(lambda b, h, q, k: read(k) >= 0)
    assert not dense(lambda b, h, q, k: (k < 0) & (read(k) >= 0)).any()
    assert dense(lambda b, h, q, k: torch.where(k < 0, read(k), 1) == 1).all()


def test_an_autograd_function_keeps_its_own_backward():
    x, slopes = (torch.randn(5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert_same_gradients(lambda k: RoundedWithSlope.apply(3 * x[k], slopes[k]), 5, [x, slopes])
    edges = torch.tensor([-math.inf, math.inf, math.nan, 1.5])

    def function(k):
        return RoundedWithSlope.apply(edges[k], edges[3 - k])

    torch.testing.assert_close(
        traced_values(function, 4), eager_values(function, 4), equal_nan=True
    )


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Clipped(Reversed):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1, 1)


class WithoutSetup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


def test_an_autograd_function_that_computes_nothing():
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert_same_gradients(lambda k: Reversed.apply(x[k]), 5, [x])


def test_an_autograd_function_may_keep_anything_in_its_context():
    class Noted(Reversed):
        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.is_constant = False

    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert_same_gradients(lambda k: Noted.apply(x[k]), 5, [x])


ARRAY, TENSOR = np.arange(6), torch.arange(6)
TYPE, VALUE, UNSUPPORTED = rapt.ArgumentTypeError, rapt.ArgumentError, rapt.UnsupportedError
REFUSED = [
    (lambda s, b, h, q, k: s if q > k else -s, TYPE, "where"),
    (lambda s, b, h, q, k: s * (q > 0 and k > 0), TYPE, "&"),
    (lambda s, b, h, q, k: s * (0 < q < k), TYPE, "chain"),
    (lambda s, b, h, q, k: max(s, 0), TYPE, "maximum"),
    (lambda s, b, h, q, k: s + ARRAY[q], TYPE, "rapt.table"),
    (lambda s, b, h, q, k: s + [1, 2][h], TYPE, "rapt.table"),
    (lambda s, b, h, q, k: s + {0: 1}[h], TYPE, "rapt.table"),
    (lambda s, b, h, q, k: math.exp(s), TYPE, "torch"),
    (lambda s, b, h, q, k: s.item(), TYPE, "number"),
    (lambda s, b, h, q, k: s + len(q), TYPE, "len"),
    (lambda s, b, h, q, k: TENSOR[s], TYPE, "float32"),
    (lambda s, b, h, q, k: s & 1, TYPE, "float32"),
    (lambda s, b, h, q, k: (q > 0) - (k > 0), TYPE, "bool"),
    (lambda s, b, h, q, k: s + "1", TYPE, "str"),
    (lambda s, b, h, q, k: rapt.table(ARRAY.astype(np.uint64))[k], TYPE, "uint64"),
    (lambda s, b, h, q, k: q >= k, TYPE, "mask"),
    (lambda s, b, h, q, k: None, TYPE, "NoneType"),
    (lambda s, b, h, q, k: s + TENSOR, VALUE, "(6,)"),
    (lambda s, b, h, q, k: s + TENSOR + TENSOR[:2], VALUE, "broadcast"),
    (lambda s, b, h, q, k: q + 2**64, VALUE, "64 bits"),
    (lambda s, b, h, q, k: TENSOR[q, k], rapt.TableIndexError, "2 indices"),
    (lambda s, b, h, q, k: s * (rapt.table(np.array(3)) == 3), TYPE, "indexed"),
    (lambda s, b, h, q, k: s * (rapt.table(ARRAY) != 3)[k], TYPE, "indexed"),
    (lambda s, b, h, q, k: s * (k in TENSOR), UNSUPPORTED, "isin"),
    (lambda s, b, h, q, k: s * np.isin(k, [1, 2], True), UNSUPPORTED, "keywords"),
    (lambda s, b, h, q, k: np.nan_to_num(s, True, 5.0), UNSUPPORTED, "keywords"),
    (lambda s, b, h, q, k: s * ((s + TENSOR).max(axis=-1) != 0), TYPE, "amax"),
    (lambda s, b, h, q, k: s * ((s + TENSOR).min(0) > 0), TYPE, "amin"),
    (lambda s, b, h, q, k: s * ((s + TENSOR).size != 3), TYPE, "method"),
    (lambda s, b, h, q, k: s * np.searchsorted([1, 3], k), TYPE, "rapt.table"),
    (lambda s, b, h, q, k: torch.lgamma(s), UNSUPPORTED, "lgamma"),
    (lambda s, b, h, q, k: s.digamma(), UNSUPPORTED, "digamma"),
    (lambda s, b, h, q, k: np.cbrt(s), UNSUPPORTED, "cbrt"),
    (lambda s, b, h, q, k: TENSOR.add_(q), UNSUPPORTED, "in place"),
    (lambda s, b, h, q, k: torch.exp(s, out=torch.ones(())), UNSUPPORTED, "in place"),
    (lambda s, b, h, q, k: (s + TENSOR)[:k].sum(), UNSUPPORTED, "slice"),
    (lambda s, b, h, q, k: s + torch.rand(()), UNSUPPORTED, "random"),
    (lambda s, b, h, q, k: torch.nn.functional.dropout(s), UNSUPPORTED, "random"),
    (lambda s, b, h, q, k: torch.ops.rapt_tests.rounded(s), UNSUPPORTED, "rapt_tests.rounded"),
    (lambda s, b, h, q, k: Clipped.apply(s), UNSUPPORTED, "linear"),
    (lambda s, b, h, q, k: WithoutSetup.apply(s), UNSUPPORTED, "setup_context"),
]


@pytest.mark.parametrize(("function", "error_type", "word"), REFUSED)
def test_a_refusal_shows_the_line_and_the_way_out(function, error_type, word):
    with pytest.raises(error_type) as raised:
        trace_score(function)
    reason, place, source = str(raised.value).split("\n")
    assert_names(reason, "score_mod", word)
    assert place == f'  File "{__file__}", line {function.__code__.co_firstlineno}'
    assert "lambda s, b, h, q, k" in source
    assert torch.rand(()) >= 0, "the transform that tracing runs in has been left"


def test_a_function_of_the_wrong_kind():
    with pytest.raises(rapt.ArgumentTypeError, match=r"mask .*int64; expected a bool"):
        trace_mask(lambda b, h, q, k: q - k)
    with pytest.raises(rapt.ArgumentTypeError, match=r"expected a function of \(score, b"):
        trace_score(WindowModule())
    with pytest.raises(rapt.ArgumentTypeError, match="score_mod is of type int"):
        trace_score(3)


@pytest.mark.parametrize("library", [torch, np])
@pytest.mark.parametrize("is_inference", [False, True])
def test_an_array_that_changes_after_it_was_used(library, is_inference):
    def mask(b, h, q, k):
        edge = library.zeros((), dtype=library.int64)
        edge += 1
        seen = k == edge
        if changes_again:
            edge += 1
        return seen

    with torch.inference_mode(is_inference):
        changes_again = False
        assert (dense(mask) == (KEYS == 1)).all()
        changes_again = True
        with pytest.raises(rapt.UnsupportedError, match="in place after using it"):
            trace_mask(mask)
        assert torch.is_inference_mode_enabled() == is_inference != torch.is_grad_enabled()


@pytest.mark.parametrize("shape", [(1 << 17,), (1 << 40, 1 << 17)])
def test_a_large_numpy_array_that_changes_after_it_was_used(shape):
    row = np.zeros(1 << 17, np.int8)
    table = rapt.table(np.broadcast_to(row, shape))

    def mask(b, h, q, k):
        seen = table[(k,) * len(shape)] > 0
        row[-1] += 1
        return seen

    with pytest.raises(rapt.UnsupportedError, match="in place after using it"):
        trace_mask(mask)


@torch.inference_mode()
def test_a_captured_inference_tensor_that_changes():
    edge = torch.zeros(())
    with pytest.raises(rapt.UnsupportedError, match="changes a captured tensor"):
        trace_mask(lambda b, h, q, k: (k == edge) | (k == edge.add_(1)))


def frame(i):
    return i // 4 if type(i) is torch.Tensor else i


class Framed(torch.nn.Module):
    def forward(self, b, h, q, k):
        return self.of(q) >= k

    def of(self, i):
        return i // 4 if i.__class__ in (torch.Tensor,) else i


class Frames:
    of = staticmethod(frame)
    chosen = property(lambda self: frame)


class Frame(torch.nn.Module):
    def forward(self, i):
        return frame(i)


def ask(holder, i):
    return holder.of(i)


def imports_its_helper(b, h, q, k):
    from support.tracing import is_exactly_a_tensor

    return (q >= k) & is_exactly_a_tensor(q)


BY_NAME, MIXED, FRAMES = {"video": frame}, [None, (4, frame)], Frames()
SPACE, LAYERS = types.SimpleNamespace(of=frame), torch.nn.Sequential(Frame())


@pytest.mark.parametrize(
    "mask",
    [
        lambda b, h, q, k: frame(q) >= k,
        lambda b, h, q, k: BY_NAME["video"](q) >= k,
        lambda b, h, q, k: MIXED[1][1](q) >= k,
        lambda b, h, q, k: Frames.of(q) >= k,
        lambda b, h, q, k: FRAMES.chosen(q) >= k,
        lambda b, h, q, k: ask(FRAMES, q) >= k,
        lambda b, h, q, k: SPACE.of(q) >= k,
        lambda b, h, q, k: getattr(SPACE, "of", None)(q) >= k,
        lambda b, h, q, k: LAYERS(q) >= k,
        lambda b, h, q, k, *, of=frame: of(q) >= k,
        imports_its_helper,
        flex.and_masks(window, lambda b, h, q, k, of=frame: of(q) >= k),
        rapt.masks.causal() & functools.partial(lambda of, b, h, q, k: of(q) >= k, frame),
        Framed(),
        Framed().forward,
    ],
)
def test_an_exact_type_test_is_refused(mask):
    with pytest.raises(rapt.UnsupportedError, match="expected isinstance"):
        trace_mask(mask)


def test_a_type_that_is_only_named_in_a_message():
    def mask(b, h, q, k):
        if not isinstance(q, torch.Tensor):
            raise TypeError(type(q))
        return q >= k

    np.testing.assert_array_equal(dense(mask), ROWS >= KEYS)


def test_an_exact_type_test_in_a_model_whose_attribute_is_read():
    model = Framed()
    model.width = 2
    traced = dense(lambda b, h, q, k: window(b, h, q, k, model.width))
    np.testing.assert_array_equal(traced, dense(window))


def test_erfc_keeps_its_digits_in_the_tail():
    x = torch.linspace(2, 26, 97, dtype=torch.float64)
    torch.testing.assert_close(
        traced_values(lambda k: x[k].erfc(), 97), x.erfc(), rtol=1e-10, atol=0
    )


def test_an_added_axis_has_one_entry():
    assert dense(lambda b, h, q, k: q[None][-(k % 2)] > 2)[:, 1].tolist() == [0, 0, 0, 1, 1, 1]
    with pytest.raises(rapt.TableIndexError, match=r"index 1 of .* \(1,\)"):
        dense(lambda b, h, q, k: q[None][k] > 2)


def test_xlogy_has_a_gradient_at_zero():
    x = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    y = torch.tensor([0.5, 2.0, 3.0], dtype=torch.float64)
    traced = trace_score(lambda s, b, h, q, k: torch.xlogy(x[k], y[k]))
    keys = torch.zeros(1, 3, 1, 2, dtype=torch.float64)
    _, lse = rapt.attention(keys[:, :1], keys, keys, score_mod=traced, return_lse=True)
    torch.testing.assert_close(torch.autograd.grad(lse.sum(), x)[0], y.log() / 3)


def test_a_functions_own_error_passes_through():
    with pytest.raises(ZeroDivisionError):
        trace_mask(lambda b, h, q, k: q > 1 // 0)


def test_an_argument_kept_from_an_earlier_call():
    kept = []

    def mask(b, h, q, k):
        kept.append(q)
        return k > kept[0]

    trace_mask(mask)
    with pytest.raises(rapt.ArgumentError, match="outlived"):
        trace_mask(mask)


def test_the_size_limits_stop_a_function_as_soon_as_they_are_passed():
    def endless(b, h, q, k):
        while True:
            q = q + k

    with pytest.raises(rapt.ArgumentError, match="65536 operations"):
        trace_mask(endless)
    with pytest.raises(rapt.ArgumentError, match="65536 operations"):
        trace_mask(lambda b, h, q, k: (torch.zeros(1).expand(10**12) == q).any())
    with pytest.raises(rapt.ArgumentError, match="1024 arrays"):
        trace_mask(lambda b, h, q, k: sum(torch.ones(1)[q] for _ in range(10**9)) > 0)
