"""Real processes in a gloo group on the loopback interface, which run what a test hands them."""

import datetime
import multiprocessing
import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from support.processes import DEADLINE_SECONDS

ROOT = Path(__file__).parents[3]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
SUBGROUPS = ((2,), (1, 3), (0, 2, 3))
# By their size. None is the default group.
GROUPS = dict(enumerate([*SUBGROUPS, None], 1))


class Raised(NamedTuple):
    """An exception, as it crosses to the test."""

    kind: type
    message: str


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return Raised(type(error), str(error))


def _serve(rank, size, store, timeout, subgroups, pipe):
    os.environ.update(LOOPBACK)
    os.environ.pop("RAPT_BACKEND", None)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    limit = datetime.timedelta(seconds=timeout)
    groups = {members: dist.new_group(members, limit) for members in subgroups}
    while (task := pipe.recv()) is not None:
        function, members, args = task
        try:
            pipe.send((function(groups.get(members), *args), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))


class Ranks:
    """`subgroups` are tuples of ranks, and have the timeout. The default group is a long one."""

    def __init__(self, size, folder, subgroups=(), timeout=60):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["rapt.distributed", "pytest"])
        self.size, self.pipes, self.processes = size, [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, folder / "store", timeout, subgroups, theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, *args, members=None, silent=()):
        """What `function(group, *args)` returns on each member, but for those that will not say."""
        ranks = members or range(self.size)
        for rank in ranks:
            self.pipes[rank].send((function, members, args))
        answers = [self._answer(rank) for rank in ranks if rank not in silent]
        failures = [failure for _, failure in answers if failure is not None]
        assert not failures, "\n".join(failures)
        return [answer for answer, _ in answers]

    def _answer(self, rank):
        assert self.pipes[rank].poll(DEADLINE_SECONDS), f"rank {rank} hangs"
        return self.pipes[rank].recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()


def torchrun(ranks, script, *arguments):
    """Runs a script, named from the repository's root, and returns what it printed."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    finished = subprocess.run(
        [sys.executable, *launcher, f"--nproc-per-node={ranks}", ROOT / script, *arguments],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
