"""Repeats calls that fill the GPU, in several processes at once, and demands the same bits.

A race between warps or blocks shows as a result that changes. The emulator cannot find one between
blocks, and the sanitizers see only small calls.
"""

import sys
from functools import partial

from on_gpu import command_line
from on_gpu.children import run_each

from rapt._cli.arguments import positive_int


def main(argv: list[str] | None = None) -> int:
    # A child takes up to 10 GB of the GPU's memory.
    parser = command_line.make_parser_of_cases(__doc__, jobs=4)
    parser.add_argument("--repeats", type=positive_int, help="if None, 50; rehearsing, 1")
    arguments = parser.parse_args(argv)
    trials, _, groups = command_line.start(arguments)
    repeats = arguments.repeats or (1 if arguments.rehearse else 50)
    tasks = ((case, partial(trials.repeat, case, repeats)) for group in groups for case in group)
    status = 0
    for case, outcome in run_each(tasks, arguments.jobs, arguments.child_seconds):
        if outcome.failure:
            status = 1
            print(f"{case}: FAILED: {outcome.failure}", flush=True)
        else:
            print(f"{case}: the same bits in {outcome.value} repeats", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
