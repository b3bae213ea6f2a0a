"""Tasks for the sweep's children that do as a test tells them, and run no kernel."""

import os
import signal
import time
from dataclasses import dataclass, field


def act(fate):
    if fate == "hang":
        time.sleep(1000)
    elif fate == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fate == "exit":
        os._exit(3)
    elif fate == "wrong":
        raise AssertionError("out is off by 1")


def report_then(fate):
    yield "begun"
    act(fate)
    yield "done"


def tick(count, seconds):
    for number in range(count):
        time.sleep(seconds)
        yield number


@dataclass
class ScriptedTrials:
    """`fates` is by trial and contender. A contender with no `seconds` takes 1."""

    fates: dict = field(default_factory=dict)
    seconds: dict = field(default_factory=dict)
    architecture: int = 90

    def compile(self, case, shape):
        fate = self.fates.get(("compile", shape))
        act(fate)
        faults = {"spilled_bytes": 8 * (fate == "spill"), "c75_messages": int(fate == "serialise")}
        yield {"registers": 255} | faults

    def check(self, case, shape):
        act(self.fates.get(("check", shape)))
        yield None

    def climb(self, rung):
        yield (4, 1, 64)
        act(self.fates.get(("climb", rung.name)))

    def time(self, case, contenders):
        for contender in contenders:
            yield contender
            act(self.fates.get(("time", contender)))
        yield {x: {"seconds": [self.seconds.get(x, 1)]} for x in contenders}
