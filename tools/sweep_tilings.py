"""Compiles, checks and times the legal tilings of the tensor-core kernels, beside SDPA's kernels.

It writes the winners to tilings.txt, as rows for src/cuda/plan/tiling_table.txt, and each result to
sweep.jsonl. A rerun resumes from there. The exit status is 1 if a tiling was wrong, crashed or
hung, or if the time ran out. See docs/tuning.md.
"""

import os
import sys
import time
from pathlib import Path

from on_gpu import ROOT, command_line
from on_gpu.cases import FAMILIES, OPTIONS, groups_of_cases
from on_gpu.sweep import Journal, Sweep

from rapt._cli.arguments import positive_int

# With so many for each case, the plain cases of cuda-sm90 should fit in one stage of check-gpu.sh.
MOST_SHAPES = 32


def table_of(sweep: Sweep, setup: str) -> str:
    """It has a row for every case in the journal, those of earlier runs included."""
    cases = (
        case
        for name, family in FAMILIES.items()
        for group in groups_of_cases(name, family.kernels, family.padded_sizes, list(OPTIONS))
        for case in group
    )
    rows = (sweep.row(x) for x in cases if sweep.journal.mentions(x) and sweep.is_finished(x))
    return "".join(f"{line}\n" for line in (f"# {setup}", *rows) if line)


def main(argv: list[str] | None = None) -> int:
    started = time.monotonic()
    parser = command_line.make_parser_of_cases(__doc__, jobs=len(os.sched_getaffinity(0)))
    add = parser.add_argument
    add("--folder", type=Path, default=ROOT / "build/gpu/sweep", help="where the results go")
    add("--seconds", type=positive_int, default=450, help="no child starts later than this")
    most = f"the most for each case; if None, {MOST_SHAPES}; rehearsing, 2"
    add("--shapes", type=positive_int, help=most)
    add("--spill-bytes", type=int, default=0, help="what any shape may spill")
    arguments = parser.parse_args(argv)
    trials, setup, groups = command_line.start(arguments)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    sweep = Sweep(
        trials,
        Journal(arguments.folder / "sweep.jsonl", setup),
        arguments.jobs,
        arguments.child_seconds,
        deadline=started + arguments.seconds,
        most_shapes=arguments.shapes or (2 if arguments.rehearse else MOST_SHAPES),
        allowed_spill_bytes=arguments.spill_bytes,
    )

    cases, winners = [case for group in groups for case in group], arguments.folder / "tilings.txt"
    for group in groups:
        # A stage's limit may end this process while a child hangs.
        sweep.run(
            group,
            lambda: winners.write_text(
                table_of(sweep, command_line.in_words(setup)), encoding="utf-8"
            ),
        )

    print(f"\n{winners.read_text(encoding='utf-8')}")
    faults = [failure for case in cases for failure in sweep.failures(case)]
    if left := sum(not sweep.is_finished(case) for case in cases):
        faults.append(f"the time ran out with {left} of {len(cases)} cases left; run it again")
    print("".join(f"FAILED: {fault}\n" for fault in faults), end="")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
