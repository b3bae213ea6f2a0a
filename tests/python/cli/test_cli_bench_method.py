"""The benchmark's method: counting work, checking outputs, choosing spellings and taking turns."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import rapt
from rapt._cli.bench import dropout, lineup, timing
from rapt._cli.bench.check import Expected
from rapt._cli.bench.check_gradients import ExpectedGradients
from rapt._cli.bench.contender import Call, RefusedError, Spelling
from rapt._cli.bench.contests import contests_of
from rapt._cli.bench.dtypes import DTYPES, FP16, FP32
from rapt._cli.bench.inputs import Form, make_inputs, visible_keys
from rapt._cli.bench.results import Entry, Limit, Row, ShapeResult, summarise
from rapt._cli.bench.selection import Selection, select
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.timing import Samples, Stopwatch, interleave
from rapt._cli.bench.training import Training
from rapt._cli.bench.work import BACKWARD, DROPOUT, FORWARD

SHAPES = [
    Shape("plain", 2, 3, 3, 21, 21, 16, causal=False),
    Shape("causal", 2, 4, 2, 21, 21, 16, causal=True),
    Shape("cross", 1, 4, 2, 5, 21, 16, causal=False),
    Shape("chunk", 1, 4, 2, 5, 21, 16, causal=True),
    Shape("decode", 2, 4, 2, 1, 21, 16, causal=True),
    Shape("empty-rows", 1, 2, 2, 21, 5, 16, causal=True),
]

each_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


def reference_output(inputs, **options):
    q, k, v = map(inputs.dtype.widen, (inputs.q, inputs.k, inputs.v))
    options = {"causal": inputs.shape.causal, **options}
    output = rapt.attention(q, k, v, layout="bhsd", backend="reference", **options)
    return inputs.dtype.widen(inputs.dtype.narrow(output))


@each_shape
def test_work_is_counted_from_visible_pairs_and_array_sizes(shape):
    inputs = make_inputs(shape, FP32)
    pairs = visible_keys(shape, np.arange(shape.q_len)).sum()
    assert shape.flops == 4 * shape.head_size * pairs * shape.heads * shape.batch
    assert shape.elements == 2 * inputs.q.size + inputs.k.size + inputs.v.size


def test_arranged_inputs_are_contiguous_and_start_on_a_cache_line():
    for array in make_inputs(SHAPES[0], FP16).arrange(Form("bshd")):
        assert array.shape == (2, 21, 3, 16)
        assert array.flags.c_contiguous
        assert array.ctypes.data % 64 == 0


@each_shape
@each_dtype
def test_the_check_accepts_the_reference(shape, dtype):
    inputs = make_inputs(shape, dtype)
    assert Expected(inputs).fault_in(reference_output(inputs)) is None


@each_dtype
@pytest.mark.parametrize("mistake", [{"causal": False}, {"q_start": 0}, {"scale": 0.2}], ids=str)
def test_the_check_refuses_another_problem_even_where_outputs_are_small(dtype, mistake):
    inputs = make_inputs(Shape("long", 1, 2, 1, 256, 4096, 16, causal=True), dtype)
    assert "off by" in Expected(inputs).fault_in(reference_output(inputs, **mistake))


def test_the_check_refuses_half_precision_posing_as_fp32():
    inputs = make_inputs(SHAPES[0], FP32)
    assert "off by" in Expected(inputs).fault_in(reference_output(inputs).astype(np.float16))


def test_the_check_finds_a_nan_in_any_row():
    inputs = make_inputs(SHAPES[0], FP32)
    expected, correct = Expected(inputs), reference_output(inputs)
    for query in range(inputs.shape.q_len):
        output = correct.copy()
        output[1, 2, query, 3] = np.nan
        assert expected.fault_in(output) == "its output is not finite"


# A spelling that is stated wrongly would only drop out of the race, and so flatter Rapt. Peers are
# spared the shape with empty rows, on which they may differ.
@pytest.mark.parametrize("shape", SHAPES[:-1], ids=lambda shape: shape.name)
@pytest.mark.parametrize(
    "peer", [name for name in lineup.DEFAULT_PEERS["cpu"] if lineup.PEERS[name].takes(SHAPES[0])]
)
def test_every_spelling_states_the_same_problem(shape, peer):
    pytest.importorskip(lineup.PEERS[peer].package)
    entrants = lineup.assemble([peer], None, rapt.get_num_threads(), None)
    for contender, dtype in itertools.product(entrants.contenders, entrants.dtypes):
        if contender.takes(dtype):
            inputs = make_inputs(shape, dtype)
            expected = Expected(inputs)
            faults = {
                spelling.name: expected.fault_in(spelling.prepare().output())
                for spelling in contender.spellings(inputs)
            }
            assert len(faults) >= 2
            assert faults == dict.fromkeys(faults)


@each_shape
@pytest.mark.parametrize("work", [BACKWARD, DROPOUT], ids=lambda work: work.name)
def test_every_spelling_gives_the_same_gradients(shape, work):
    peers = ["sdpa"] if work is BACKWARD and shape.name != "empty-rows" else []
    entrants = lineup.assemble(peers, list(DTYPES), rapt.get_num_threads(), None, [work])
    for contest, dtype in itertools.product(contests_of(work, entrants), entrants.dtypes):
        inputs = make_inputs(shape, dtype)
        judge = contest.make_judge(inputs)
        for contender in contest.contenders:
            for spelling in contender.spellings(inputs):
                fault = judge.fault_in(spelling.prepare().output())
                assert fault is None, f"{contender.name}, {spelling.name}, {dtype.name}"


def gradients_of(inputs, **options):
    entrants = lineup.assemble([], None, rapt.get_num_threads(), None, [BACKWARD])
    contender = Training(entrants.rapt.variant(**options), entrants.dtypes, with_forward=True)
    return next(contender.spellings(inputs)).prepare().output()


@each_dtype
@pytest.mark.parametrize(
    "mistake", [{"causal": False}, {"scale": 0.2}, {"dropout": 0.1, "seed": 1}], ids=str
)
def test_the_check_refuses_each_gradient_of_another_problem(dtype, mistake):
    inputs = make_inputs(Shape("long", 1, 2, 1, 256, 4096, 16, causal=True), dtype)
    judge, right = ExpectedGradients(inputs), gradients_of(inputs)
    assert judge.fault_in(right) is None
    for name, wrong in gradients_of(inputs, **mistake)._asdict().items():
        assert f"its {name} is off by" in judge.fault_in(right._replace(**{name: wrong}))


def test_the_check_reads_the_dropout_mask_of_a_long_sequence():
    inputs = make_inputs(Shape("long", 2, 2, 1, 5, 2500, 16, causal=True), FP32)
    judge = dropout.ExpectedWithDropout(inputs)
    options = {"dropout": dropout.PROBABILITY, "seed": dropout.SEED}
    assert judge.fault_in(gradients_of(inputs, **options)) is None
    assert "off by" in judge.fault_in(gradients_of(inputs, **options | {"seed": 1}))


def test_onnx_runtime_refusing_a_spelling_is_not_an_error():
    pytest.importorskip("onnxruntime")
    (peer,) = lineup.assemble(["onnxruntime"], ["fp32"], 1, None).peers
    inputs = make_inputs(Shape("odd", 1, 2, 2, 4, 4, 7, causal=True), FP32)
    (spelling,) = (each for each in peer.spellings(inputs) if each.name == "GroupQueryAttention")
    with pytest.raises(RefusedError, match="multiple of 8"):
        spelling.prepare().output()


def test_the_quickest_correct_spelling_wins_despite_a_noisy_first_timing():
    inputs = make_inputs(SHAPES[0], FP32)
    correct = reference_output(inputs)

    def spelling(name, first, later, output=correct):
        times = itertools.chain([first], itertools.repeat(later))
        return Spelling(name, lambda: Call(lambda: next(times), lambda: output))

    def refuse():
        raise RefusedError("too odd")

    spellings = [
        spelling("steady", 4, 4),
        spelling("wrong", 1, 1, -correct),
        Spelling("refused", refuse),
        spelling("unlucky", 9, 3),
        spelling("slow", 50, 50),
    ]
    scripted = SimpleNamespace(turn=lambda run: run())
    selection, call = select(spellings, Expected(inputs), scripted, seconds=0)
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

    stopwatch = Stopwatch()
    assert stopwatch.turn(run) == pytest.approx(0.03)
    assert starts[0] > 0.2
    assert not stopwatch.met_endless_spinning


def test_a_short_probe_is_taken_again_once_the_threads_are_awake(clock):
    rates = iter([200, 300])
    assert Stopwatch().probe(lambda: next(rates)) == 300


def test_a_long_call_is_made_once_a_turn(clock):
    assert Stopwatch().turn(lambda: clock.sleep(2)) == pytest.approx(2)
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
    assert Limit.of(shape, FORWARD, FP32, peak, shape.elements) == Limit(4, "bandwidth", peak)
    assert Limit.of(shape, FORWARD, FP16, peak, shape.elements) == Limit(3, "peak", peak)


def result_of(shape, seconds):
    """A result with a limit of one second, from each type's and contender's time."""
    entries = {
        dtype: {
            name: Entry(Selection("bshd", {}, {}), Samples.of([time] * 2))
            for name, time in times.items()
        }
        for dtype, times in seconds.items()
    }
    limit = Limit(1, "peak", None)
    rows = [Row.of(shape, FORWARD, dtype, "cpu-generic", limit, entries) for dtype in entries]
    return ShapeResult(shape, FORWARD.kind(shape), None, None, rows)


def test_a_row_compares_rapt_with_its_fastest_peer_and_its_own_fp32_time():
    seconds = {FP32: {"rapt": 2, "sdpa": 5, "onnxruntime": 3}, FP16: {"rapt": 4}}
    fp32, fp16 = result_of(SHAPES[0], seconds).rows
    assert (fp32.fastest_peer, fp32.speedup, fp32.share_of_limit) == ("onnxruntime", 1.5, 0.5)
    assert (fp16.fastest_peer, fp16.speedup, fp16.time_over_fp32) == (None, None, 2)


def test_means_are_geometric_and_keep_decoding_apart():
    forward, decode = summarise(
        [
            result_of(SHAPES[0], {FP32: {"rapt": 2, "sdpa": 2}}),
            result_of(SHAPES[1], {FP32: {"rapt": 8, "sdpa": 32}}),
            result_of(SHAPES[4], {FP32: {"rapt": 1, "sdpa": 100}}),
        ]
    )
    assert (forward.work, forward.shapes, decode.work, decode.shapes) == ("forward", 2, "decode", 1)
    assert (forward.speedup, forward.lowest_speedup) == pytest.approx((2, 1))
    assert forward.share_of_limit == pytest.approx(0.25)
