"""What the tests of `rapt bench` share."""

from rapt._cli import machine as _machine
from rapt._cli.bench import timing


def skip_waiting(monkeypatch):
    """Gives the machine fixed limits in place of measured ones, and each turn no least length."""
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "_other_threads_are_busy", lambda: False)
    monkeypatch.setattr(_machine, "measure_peak", lambda: 100e9)
    monkeypatch.setattr(_machine, "multiplies_bfloat16", lambda: False)
    monkeypatch.setattr(_machine, "measure_bandwidth", lambda: 10e9)


def assert_refused_in_one_line(bench, arguments, words):
    output = bench(arguments, status=2)
    (line,) = output.err.splitlines()
    assert words in line
    assert output.out == ""
