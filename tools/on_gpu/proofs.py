"""Which stages have passed for each pass of cuda-sm90, and the rows of proved.txt that follow.

Stages may run in separate commands, so each leaves its verdict in a file.
"""

import json
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

PASSES = ("forward", "backward")  # Each needs the one before it.
_FOR_BOTH = ("probes", "ladder", "sm90-pytorch", "sm90-stress", "sm90-sanitizer")
PROVING_STAGES = {"forward": _FOR_BOTH, "backward": (*_FOR_BOTH, "sm90-kernels")}


class Ledger:
    def __init__(self, folder: Path, result: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._result = folder, result
        # It describes the machine, and has each pass's row for the build under test.
        self.subject = folder / "subject.json"

    def record(self, stage: str, passes: Sequence[str], has_passed: bool) -> None:
        """Writes the result anew. A verdict on another build or machine counts for nothing."""
        subject = json.loads(self.subject.read_text(encoding="utf-8"))
        proofs = {name: f"# {subject['machine']}\n{subject[name]}\n" for name in PASSES}
        for name in passes:
            self._verdict(stage, name).write_text(proofs[name] * has_passed, encoding="utf-8")

        def is_proved(name: str) -> bool:
            files = (self._verdict(each, name) for each in PROVING_STAGES[name])
            return all(x.exists() and x.read_text(encoding="utf-8") == proofs[name] for x in files)

        if rows := "".join(proofs[name] for name in takewhile(is_proved, PASSES)):
            self._result.write_text(rows, encoding="utf-8")
        else:
            self._result.unlink(missing_ok=True)

    def _verdict(self, stage: str, name: str) -> Path:
        return self._folder / f"{name}-{stage}.txt"
