"""The benchmark's method: counting work, checking outputs, choosing spellings and taking turns."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import rapt
from rapt._cli.bench import check, lineup, timing
from rapt._cli.bench.contenders import Call, Rapt, RefusedError
from rapt._cli.bench.inputs import BSHD, Inputs
from rapt._cli.bench.measure import entrants, select
from rapt._cli.bench.problems import BACKWARD, DROPOUT, FORWARD, DType, Shape
from rapt._cli.bench.pytorch import Tensors, backward_spellings
from rapt._cli.bench.report import Entry, Limit, Row, Samples, Selection, ShapeResult, summarise
from rapt._cli.bench.timing import Processor, interleave
from support.bench import needs_openvino

SHAPES = [
    Shape("plain", 2, 3, 3, 21, 21, 16, causal=False),
    Shape("causal", 2, 4, 2, 21, 21, 16, causal=True),
    Shape("cross", 1, 4, 2, 5, 21, 16, causal=False),
    Shape("chunk", 1, 4, 2, 5, 21, 16, causal=True),
    Shape("decode", 2, 4, 2, 1, 21, 16, causal=True),
    Shape("empty-rows", 1, 2, 2, 21, 5, 16, causal=True),
]

each_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
each_dtype = pytest.mark.parametrize("dtype", DType, ids=DType.__members__)


def reference_output(inputs, **options):
    q, k, v = map(inputs.dtype.widen, (inputs.q, inputs.k, inputs.v))
    options = {"causal": inputs.shape.causal, **options}
    output = rapt.attention(q, k, v, layout="bhsd", backend="reference", **options)
    return inputs.dtype.widen(inputs.dtype.narrow(output))


@each_shape
def test_work_is_counted_from_visible_pairs_and_array_sizes(shape):
    inputs = Inputs(shape, DType.fp32)
    pairs = shape.visible_keys(np.arange(shape.q_len)).sum()
    assert shape.flops == 4 * shape.head_size * pairs * shape.heads * shape.batch
    assert shape.elements == 2 * inputs.q.size + inputs.k.size + inputs.v.size


def test_arranged_inputs_are_contiguous_and_start_on_a_cache_line():
    for array in Inputs(SHAPES[0], DType.fp16).arrange(BSHD):
        assert array.shape == (2, 21, 3, 16)
        assert array.flags.c_contiguous
        assert array.ctypes.data % 64 == 0


@each_shape
@each_dtype
def test_the_check_accepts_the_reference(shape, dtype):
    inputs = Inputs(shape, dtype)
    assert check.output_judge(inputs)(reference_output(inputs)) is None


@each_dtype
@pytest.mark.parametrize("mistake", [{"causal": False}, {"q_start": 0}, {"scale": 0.2}], ids=str)
def test_the_check_refuses_another_problem_even_where_outputs_are_small(dtype, mistake):
    inputs = Inputs(Shape("long", 1, 2, 1, 256, 4096, 16, causal=True), dtype)
    assert "off by" in check.output_judge(inputs)(reference_output(inputs, **mistake))


def test_the_check_refuses_half_precision_posing_as_fp32():
    inputs = Inputs(SHAPES[0], DType.fp32)
    assert "off by" in check.output_judge(inputs)(reference_output(inputs).astype(np.float16))


def test_the_check_finds_a_nan_in_any_row():
    inputs = Inputs(SHAPES[0], DType.fp32)
    judge, correct = check.output_judge(inputs), reference_output(inputs)
    for query in range(inputs.shape.q_len):
        output = correct.copy()
        output[1, 2, query, 3] = np.nan
        assert judge(output) == "its output is not finite"


# A spelling that is stated wrongly would only drop out of the race, and so flatter Rapt. Peers are
# spared the shape with empty rows, on which they may differ.
@pytest.mark.parametrize("shape", SHAPES[:-1], ids=lambda shape: shape.name)
@pytest.mark.parametrize("peer", ["sdpa", "onnxruntime"])
def test_every_spelling_states_the_same_problem(shape, peer):
    pytest.importorskip(lineup.PEERS[peer].packages[0])
    assert_every_spelling_is_right(FORWARD, shape, [peer])


@needs_openvino
@pytest.mark.parametrize(
    ("shape", "count"),
    [*zip(SHAPES[:-1], [2, 2, 2, 1, 1], strict=True)],
    ids=lambda x: getattr(x, "name", x),
)
def test_every_spelling_of_openvino_states_the_same_problem(shape, count):
    inputs = Inputs(replace(shape, kv_len=shape.kv_len + 32 * (shape.q_len < 21)), DType.fp32)
    spellings = lineup.load_peer("openvino", 1, "cpu").spellings(inputs)
    judge = check.output_judge(inputs)
    assert [judge(prepare().answer()) for prepare in spellings.values()] == [None] * count


@needs_openvino
@pytest.mark.parametrize("dtype", [DType.fp32, DType.fp16], ids=lambda dtype: dtype.name)
def test_openvino_gets_the_threads_and_reads_its_pages_in_their_own_type(dtype):
    spellings = lineup.load_peer("openvino", 1, "cpu").spellings(Inputs(SHAPES[4], dtype))
    compiled = spellings["PagedAttention"]().run.args[0].get_compiled_model()
    assert compiled.get_property("INFERENCE_NUM_THREADS") == 1
    assert compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() != "bf16"
    nodes = {x.rt_info["layerType"].astype(str): x for x in compiled.get_runtime_model().get_ops()}
    pages = [x for x in nodes["PagedAttention"].inputs() if len(x.get_partial_shape()) == 4]
    assert [x.get_element_type().bitwidth for x in pages] == [8 * dtype.size_bytes] * 2


def assert_every_spelling_is_right(work, shape, peers):
    players = lineup.assemble(Processor(), [(work, shape)], peers, list(DType.__members__))
    names = set()
    for dtype in DType:
        for name, spellings, judge in entrants(work, Inputs(shape, dtype), players):
            faults = {each: judge(prepare().answer()) for each, prepare in spellings.items()}
            assert len(faults) >= 2
            assert faults == dict.fromkeys(faults), f"{name}, {dtype.name}"
            names.add(name)
    assert names >= {"rapt", *peers}


@each_shape
@pytest.mark.parametrize("work", [BACKWARD, DROPOUT], ids=lambda work: work.name)
def test_every_spelling_gives_the_same_gradients(shape, work):
    peers = ["sdpa"] if work is BACKWARD and shape.name != "empty-rows" else []
    assert_every_spelling_is_right(work, shape, peers)


def gradients_of(inputs, **options):
    own = Rapt(Tensors(rapt.get_num_threads(), "cpu"), None, **options)
    return backward_spellings(own, inputs, with_forward=True)["bshd"]().answer()


@each_dtype
@pytest.mark.parametrize(
    "mistake", [{"causal": False}, {"scale": 0.2}, {"dropout": 0.1, "seed": 1}], ids=str
)
def test_the_check_refuses_each_gradient_of_another_problem(dtype, mistake):
    inputs = Inputs(Shape("long", 1, 2, 1, 256, 4096, 16, causal=True), dtype)
    judge, right = check.gradient_judge(inputs), gradients_of(inputs)
    assert judge(right) is None
    for index, wrong in enumerate(gradients_of(inputs, **mistake)):
        fault = judge([*right[:index], wrong, *right[index + 1 :]])
        assert f"its d{'qkv'[index]} is off by" in fault


def test_the_check_reads_the_dropout_mask_of_a_long_sequence():
    inputs = Inputs(Shape("long", 2, 2, 1, 5, 2500, 16, causal=True), DType.fp32)
    judge = check.dropout_judge(inputs)
    options = check.DROPOUT_OPTIONS
    assert judge(gradients_of(inputs, **options)) is None
    assert "off by" in judge(gradients_of(inputs, **options | {"seed": 1}))


def test_onnx_runtime_refusing_a_spelling_is_not_an_error():
    pytest.importorskip("onnxruntime")
    peer = lineup.load_peer("onnxruntime", 1, "cpu")
    inputs = Inputs(Shape("odd", 1, 2, 2, 4, 4, 7, causal=True), DType.fp32)
    with pytest.raises(RefusedError, match="multiple of 8"):
        peer.spellings(inputs)["GroupQueryAttention"]().answer()


def test_the_quickest_correct_spelling_wins_despite_a_noisy_first_timing():
    inputs = Inputs(SHAPES[0], DType.fp32)
    correct = reference_output(inputs)

    def spelling(first, later, output=correct):
        times = itertools.chain([first], itertools.repeat(later))
        return lambda: Call(lambda: next(times), lambda: output)

    def refuse():
        raise RefusedError("too odd")

    spellings = {
        "steady": spelling(4, 4),
        "wrong": spelling(1, 1, -correct),
        "refused": refuse,
        "unlucky": spelling(9, 3),
        "slow": spelling(50, 50),
    }
    scripted = SimpleNamespace(turn=lambda run: run())
    selection, call = select(spellings, check.output_judge(inputs), scripted, seconds=0)
    assert (selection.winner, call.run()) == ("unlucky", 3)
    assert selection.best_seconds == {"steady": 4, "unlucky": 3, "slow": 50}
    assert list(selection.rejected) == ["wrong", "refused"]


class Clock:
    """Stands in for the `time` module, with other threads that spin until a given moment."""

    def __init__(self):
        self.now = 0.0
        self.spinning_until = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def thread_time(self):
        return 0.0

    def process_time(self):
        return min(self.now, self.spinning_until)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock())
    return timing.time


def test_a_turn_waits_for_spinning_threads_and_leaves_out_its_waking_call(clock):
    clock.spinning_until = 0.2
    starts = []

    def run():
        starts.append(clock.now)
        clock.sleep(0.04 if len(starts) == 1 else 0.03)

    processor = Processor()
    assert processor.turn(run) == pytest.approx(0.03)
    assert starts[0] > 0.2
    assert not processor.doubt


def test_a_short_probe_is_taken_again_once_the_threads_are_awake(clock):
    rates = iter([200, 300])
    assert Processor().probe(lambda: next(rates)) == 300


def test_a_long_call_is_made_once_a_turn(clock):
    assert Processor().turn(lambda: clock.sleep(2)) == pytest.approx(2)
    assert clock.now < 3


@pytest.mark.parametrize(("seconds", "rounds"), [(0, 4), (20, 7)])
def test_each_round_takes_every_measurement_in_a_new_order(clock, seconds, rounds):
    order = []

    def measurement(name):
        return lambda: (order.append(name), clock.sleep(1))

    interleave({name: measurement(name) for name in "abc"}, seconds=seconds, min_rounds=4)
    orders = ["".join(order[start : start + 3]) for start in range(0, len(order), 3)]
    assert [sorted(each) for each in orders] == [["a", "b", "c"]] * rounds
    assert len(set(orders)) > 1


def test_an_outlier_moves_neither_the_median_nor_the_spread():
    samples = Samples.of([10, 9, 1000, 11, 8])
    assert (samples.median, samples.spread) == (10, 0.2)


def test_the_limit_is_the_slower_of_computing_and_reading():
    shape = SHAPES[0]
    peak = Samples.of([shape.flops / 3] * 2)
    assert Limit.of(shape, FORWARD, DType.fp32, peak, shape.elements) == Limit(4, "bandwidth", peak)
    assert Limit.of(shape, FORWARD, DType.fp16, peak, shape.elements) == Limit(3, "peak", peak)


def result_of(shape, seconds):
    """A result with a limit of one second, from each type's and contender's time."""
    entries = {
        dtype: {
            name: Entry(Selection("bshd", {}, {}, {}), Samples.of([time] * 2))
            for name, time in times.items()
        }
        for dtype, times in seconds.items()
    }
    limit = Limit(1, "peak", None)
    rows = [Row.of(shape, FORWARD, dtype, "cpu-generic", limit, entries) for dtype in entries]
    return ShapeResult(shape, FORWARD.kind(shape), None, None, rows)


def test_a_row_compares_rapt_with_its_fastest_peer_and_its_own_fp32_time():
    seconds = {DType.fp32: {"rapt": 2, "sdpa": 5, "onnxruntime": 3}, DType.fp16: {"rapt": 4}}
    fp32, fp16 = result_of(SHAPES[0], seconds).rows
    assert (fp32.fastest_peer, fp32.speedup, fp32.share_of_limit) == ("onnxruntime", 1.5, 0.5)
    assert (fp16.fastest_peer, fp16.speedup, fp16.time_over_fp32) == (None, None, 2)


def test_means_are_geometric_and_keep_decoding_apart():
    forward, decode = summarise(
        [
            result_of(SHAPES[0], {DType.fp32: {"rapt": 2, "sdpa": 2}}),
            result_of(SHAPES[1], {DType.fp32: {"rapt": 8, "sdpa": 32}}),
            result_of(SHAPES[4], {DType.fp32: {"rapt": 1, "sdpa": 100}}),
        ]
    )
    assert (forward.work, forward.shapes, decode.work, decode.shapes) == ("forward", 2, "decode", 1)
    assert (forward.speedup, forward.lowest_speedup) == pytest.approx((2, 1))
    assert forward.share_of_limit == pytest.approx(0.25)
