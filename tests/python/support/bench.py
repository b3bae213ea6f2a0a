"""What the tests of `rapt bench` share."""

import argparse
from importlib.util import find_spec

import pytest

from rapt._cli import machine
from rapt._cli.bench import options, timing

# Not by `importorskip`, since a plain import of OpenVINO sends its telemetry.
needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")


def skip_waiting(monkeypatch):
    """Gives the machine fixed limits in place of measured ones, and each turn no least length."""
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "_other_threads_are_busy", lambda: False)
    monkeypatch.setattr(machine, "measure_peak", lambda: 100e9)
    monkeypatch.setattr(machine, "multiplies_bfloat16", lambda: False)
    monkeypatch.setattr(machine, "measure_bandwidth", lambda: 10e9)


def jobs_for(arguments):
    """The shapes of each kind of work that these arguments ask for."""
    parser = argparse.ArgumentParser()
    options.add_options(parser)
    parsed = parser.parse_args(arguments.split())
    return {x: options.requested_shapes(parsed, x) for x in options.requested_works(parsed)}


def shapes_for(arguments):
    (shapes,) = jobs_for(arguments).values()
    return shapes


def assert_refused_in_one_line(bench, arguments, words):
    output = bench(arguments, status=2)
    (line,) = output.err.splitlines()
    assert words in line
    assert output.out == ""
