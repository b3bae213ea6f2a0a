"""PagedCache among threads, under Ctrl-C, and as Python exits."""

import copy
import itertools
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rapt
from support.processes import run_python

PAGES = 64


def make_cache(pages=PAGES):
    return rapt.PagedCache(
        layers=1, pages=pages, page_size=4, kv_heads=1, head_size=1, dtype=np.float32
    )


def tokens(*values):
    return np.float32(values).reshape(-1, 1, 1)


def extend(cache, sequence, *values):
    """Adds tokens, and returns the mean of all that the sequence then has."""
    step, x = cache.reserve({sequence: len(values)}), tokens(*values)
    step.write(0, x, x)
    return step.attend(0, 0 * x)[-1].item()


@pytest.fixture
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("_frequent_switches")
def test_threads_that_fork_one_prompt_and_copy_the_cache_each_see_their_own_tokens():
    cache = make_cache()
    prompt = cache.add()
    extend(cache, prompt, *[1] * 6)

    def serve(value):
        for _ in range(25):
            sequence = cache.fork(prompt)
            for count in range(1, 8):
                mean = (6 + count * value) / (6 + count)
                assert extend(cache, sequence, value) == pytest.approx(mean)
            cache.truncate(sequence, 7)
            assert extend(copy.copy(cache), sequence, 2) == pytest.approx((8 + value) / 8)
            cache.free(sequence)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, [3, 20, 500, -70]))
    assert cache.free_pages == PAGES - 2


def test_a_sequence_that_is_freed_during_its_attention_keeps_its_pages_until_that_ends():
    cache, others = make_cache(), []
    step = cache.reserve({cache.add(): 2})
    step.write(0, tokens(1, 3), tokens(1, 3))

    def meanwhile(score, b, h, p, j):
        if not others:
            cache.free(0)
            others.append(extend(cache, cache.add(), 50, 70))
        return score

    assert step.attend(0, tokens(0, 0), score_mod=meanwhile).ravel().tolist() == [2, 2]
    assert (others, cache.free_pages) == ([60], PAGES - 1)


def is_interrupted(action, after):
    """Runs `action`, with a KeyboardInterrupt after that many of its lines, calls and returns."""
    events, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if next(events) == after:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def take_apart(cache):
    """All that can be learnt of a cache: each sequence's length and mean, and its pages' fate."""
    facts = [cache.free_pages]
    for sequence in range(cache.add()):
        try:
            facts += [cache.length(sequence), round(extend(cache, sequence, 0), 4)]
        except rapt.ArgumentError as error:
            facts.append(str(error))
            if "freed" in str(error):
                continue
        cache.free(sequence)
        facts.append(cache.free_pages)
    assert cache.free_pages == PAGES
    return facts


CALLS = {
    "add": lambda cache, step: cache.add(),
    "reserve": lambda cache, step: cache.reserve({0: 5, 1: 1}),
    "fork": lambda cache, step: cache.fork(0, 5),
    "truncate": lambda cache, step: cache.truncate(1, 2),
    "free": lambda cache, step: cache.free(1),
    "write": lambda cache, step: step.write(0, tokens(8), tokens(9)),
    "copy": lambda cache, step: copy.copy(cache),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ctrl_c_at_any_line_leaves_a_call_undone_or_done_whole(call):
    def prepared():
        cache = make_cache()
        extend(cache, cache.add(), *range(10))
        cache.fork(0)
        return cache, cache.reserve({cache.add(): 1})

    def outcome(after):
        cache, step = prepared()
        return is_interrupted(lambda: call(cache, step), after), take_apart(cache)

    undone, done = take_apart(prepared()[0]), outcome(-1)[1]
    for after in itertools.count():
        was_interrupted, facts = outcome(after)
        assert facts in (undone, done), after
        if not was_interrupted:
            break
    assert after > 2


def test_a_steps_tables_follow_the_pages_in_use():
    count = 2000
    cache = make_cache(2 * count + 1)
    longest = cache.add()
    x = np.ones((4 * count, 1, 1), np.float32)
    cache.reserve({longest: 4 * count}).write(0, x, x)
    sequences = [longest, *(cache.add() for _ in range(count))]
    x = tokens(*range(1, count + 2))
    tracemalloc.start()
    step = cache.reserve(dict.fromkeys(sequences, 1))
    step.write(0, x, x)
    out = step.attend(0, 0 * x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(out, x, rtol=1e-4)
    assert step._table.size == 2 * count + 1
    assert peak < count * count // 4


def test_a_daemon_thread_inside_a_step_lets_python_exit():
    source = """
        import threading, time, numpy as np, rapt

        cache = rapt.PagedCache(layers=1, pages=1, kv_heads=1, head_size=1, dtype=np.float32)
        step, x = cache.reserve({cache.add(): 1}), np.ones((1, 1, 1), np.float32)
        step.write(0, x, x)
        inside = threading.Event()

        def linger(*_):
            inside.set()
            while True:
                time.sleep(0.001)

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)

        threading.Thread(target=lambda: step.attend(0, x, score_mod=linger), daemon=True).start()
        time.slow_exit = SlowExit()
        print(inside.wait())
    """
    assert run_python(source) == "True"
