"""Ctrl-C during a call that would otherwise run for hours. One that goes on hits the deadline."""

import pytest

from support.processes import run_python

PRELUDE = """
    import os, signal, threading, time
    import numpy as np

    # A shell starts its background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def press_soon():
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()

    delays = []

    def assert_interrupted(call):
        pressed = time.perf_counter() + 0.2
        press_soon()
        try:
            call()
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - pressed)
            return
        raise AssertionError("the call returned")

    def tokens(length):
        return np.broadcast_to(np.ones(8, np.float32), (1, length, 1, 8))

    def assert_usable():
        assert (rapt.attention(*[tokens(300)] * 3) == 1).all()

    # Not p + j or the like, which bounds would settle without evaluating a block.
    def noise(b, h, p, j):
        return (p * j) % 1009 < 500
"""

NUMPY_CALLS = """
    import rapt
    q, k = tokens(500), tokens(2**40)
    half = [0, 1, 500], [0, 1, 2**40]
    for threads in (1, 3):
        rapt.set_num_threads(threads)
        assert_interrupted(lambda: rapt.attention(q, k, k))
        assert_usable()
    assert_interrupted(lambda: rapt.attention_packed(q[0], k[0], k[0], *half))
    long = tokens(2**20)
    assert_interrupted(lambda: rapt.attention(long, long, long, backend="reference"))
    longer = tokens(2**22)
    assert_interrupted(lambda: rapt.key_weights(longer, longer))
    assert_interrupted(lambda: rapt.key_weights(longer, longer, mask=noise))
    assert_interrupted(lambda: rapt.block_mask(noise, 2**22, 2**22))
    assert_interrupted(lambda: rapt.attention(longer, longer, longer, mask=noise))
    assert_usable()
"""

BLOCK_KINDS = """
    import rapt

    # Blocks of one position are found a row at a time, and these rows have 2**11 runs each.
    stripes = rapt.block_mask(lambda b, h, p, j: j // 64 % 2 == 0, 2**17, 2**17)
    assert_interrupted(lambda: stripes.blocks((1, 64)))
    assert stripes.blocks(2**16).tolist() == [[[[1, 1], [1, 1]]]]
"""

TORCH_CALLS = """
    import torch, rapt
    from rapt._torch import passes

    torch.set_num_threads(2)
    q, k = torch.ones(1, 500, 1, 8), torch.ones(8).expand(1, 2**40, 1, 8)
    assert_interrupted(lambda: rapt.attention(q, k, k))

    # The forward pass of so long a call would never end, so what it saves is made up.
    x = torch.ones(8).expand(1, 2**21, 1, 8)
    call = dict.fromkeys("qkv", x), "qkv", [x] * 3, [True, True, False]
    ran_on = passes.encode_backend(rapt.explain(x, x, x).backend, x)
    saved = passes.Saved(x, torch.ones(2).expand(1, 1, 2**21, 2), ran_on)
    assert_interrupted(lambda: passes.backward(*call, saved, x, None))
    assert_usable()
"""

IN_A_FORKED_THREAD = """
    import rapt

    def fork():
        if (child := os.fork()) == 0:
            assert_interrupted(lambda: rapt.attention(tokens(500), *[tokens(2**40)] * 2))
            os._exit(42)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    threading.Thread(target=fork).start()
"""


@pytest.mark.parametrize(
    "calls", [NUMPY_CALLS, BLOCK_KINDS, TORCH_CALLS], ids=["numpy", "blocks", "torch"]
)
def test_long_calls_stop_and_later_ones_work(calls):
    # Only shown, since a busy machine would break any bound.
    print(run_python(PRELUDE, calls, "print(f'The slowest stopped after {max(delays):.3f} s.')"))


def test_the_thread_that_forks_becomes_the_one_that_hears():
    assert run_python(PRELUDE, IN_A_FORKED_THREAD) == "42"


def test_a_handler_that_raises_nothing_runs_once_and_the_result_is_whole():
    source = """
        import rapt
        q, k = np.zeros((1, 512, 1, 8), np.float32), np.zeros((1, 2048, 1, 8), np.float32)
        v = np.arange(2048, dtype=np.float32).reshape(1, -1, 1, 1)
        heard = []
        signal.signal(signal.SIGINT, lambda number, frame: heard.append(number))
        press_soon()
        while not heard:
            out = rapt.attention(q, k, v, alibi=[0.0], softcap=5.0, backend="reference")
            assert (out == 1023.5).all()
        assert heard == [signal.SIGINT]
    """
    run_python(PRELUDE, source)
