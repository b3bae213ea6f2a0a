"""Runs clang-tidy on C++ files, with the commands of a build whose sources are joined.

Most of the time on a small file goes to headers and to callees that its neighbours share, so the
files that the build joins are checked together. They are pasted into one text, not included: the
static analyser and several checks look only at the main file.
"""

import argparse
import bisect
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
LIBRARY = Path(__file__).resolve().parents[1] / "src"
# Outside the library the analyser would spend minutes on the branches in GoogleTest's macros.
WITHOUT_ANALYSER = "-clang-analyzer-*"
# Users compile the library's files one by one, so each must stand without its neighbours' includes.
# These checks ride along, since a neighbour's use of a name would hide their finding.
WHEN_ALONE = "-*,misc-unused-using-decls,misc-unused-alias-decls"
# A directive on a macro makes readability-duplicate-include forget the previous file's includes.
SEPARATOR = "#undef RAPT_NEXT_FILE\n"


@dataclass(frozen=True)
class Run:
    """One run of clang-tidy: on `sources` together, with a compile command and changed checks."""

    entry: dict[str, str]
    sources: list[Path]
    checks: str

    def cost(self) -> tuple[bool, int]:
        return not self.checks, sum(source.stat().st_size for source in self.sources)


def sources_of(entry: dict[str, str]) -> list[Path]:
    file = Path(entry["file"])
    if file.parent.name != "Unity":
        return [file.resolve()]
    return [Path(name).resolve() for name in re.findall(r'#include "(.*)"', file.read_text())]


def plan(entries: list[dict[str, str]], files: set[Path], *, is_thorough: bool) -> Iterator[Run]:
    """The analyser takes minutes on the kernels, so it sees only their last instruction set."""
    analysed: set[Path] = set()
    for entry in reversed(entries):
        sources = [source for source in sources_of(entry) if source in files]
        if not sources:
            continue
        is_library = sources[0].is_relative_to(LIBRARY)
        is_analysed = is_library and (is_thorough or sources[0] not in analysed)
        analysed.update(sources)
        yield Run(entry, sources, "" if is_analysed else WITHOUT_ANALYSER)
        if is_library and len(sources) > 1:
            yield from (Run(entry, [source], WHEN_ALONE) for source in sources)


def findings(run: Run) -> str:
    """What clang-tidy objects to, at the lines of the real files. Empty if it passes."""
    texts = [source.read_text() + SEPARATOR for source in run.sources]
    starts = list(itertools.accumulate((text.count("\n") for text in texts), initial=0))
    # The text appears in the sources' folder, where their settings and their headers are found.
    main = run.sources[0].with_name("joined_sources.cpp")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text").write_text("".join(texts))
        file = {"type": "file", "name": str(main), "external-contents": str(folder / "text")}
        overlay = {"version": 0, "use-external-names": False, "roots": [file]}
        (folder / "overlay.json").write_text(json.dumps(overlay))
        command = run.entry["command"].replace(run.entry["file"], str(main))
        entry = run.entry | {"file": str(main), "command": command}
        (folder / "compile_commands.json").write_text(json.dumps([entry]))
        options = [f"-p={folder}", f"--vfsoverlay={folder}/overlay.json", f"--checks={run.checks}"]
        finished = subprocess.run(
            [CLANG_TIDY, "--quiet", *options, main], capture_output=True, text=True, check=False
        )

    def real_place(match: re.Match[str]) -> str:
        line = int(match[1])
        number = bisect.bisect_left(starts, line) - 1
        return f"{run.sources[number]}:{line - starts[number]}"

    if finished.returncode == 0:
        return ""
    output = re.sub(rf"{re.escape(str(main))}:(\d+)", real_place, finished.stdout + finished.stderr)
    return f"clang-tidy failed on {' '.join(map(str, run.sources))}\n{output}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("files", type=Path, nargs="+", help="each is checked once for each command")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    parser.add_argument("--target", action="append", help="use only this target's commands")
    parser.add_argument("--thorough", action="store_true", help="analyse every instruction set")
    arguments = parser.parse_args()

    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    if arguments.target:
        folders = [f"CMakeFiles/{target}.dir/" for target in arguments.target]
        entries = [each for each in entries if any(name in each["command"] for name in folders)]
    files = {file.resolve() for file in arguments.files}
    # The longest go first, so that no core is left with one of them at the end.
    runs = sorted(plan(entries, files, is_thorough=arguments.thorough), key=Run.cost, reverse=True)
    if missing := files.difference(*(run.sources for run in runs)):
        parser.error(f"no target compiles {', '.join(sorted(map(str, missing)))}")

    has_failed = False
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for text in filter(None, pool.map(findings, runs)):
            print(text, flush=True)
            has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
