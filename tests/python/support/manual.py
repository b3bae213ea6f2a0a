"""The README and the pages of docs/, read as far as their tests need."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[3]

_FENCE = re.compile(r"^```(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_SPAN = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    lines_before: int


class Page:
    def __init__(self, path):
        self.path = path
        text = path.read_text(encoding="utf-8")
        self.blocks = [
            Block(fence[1], fence[2], text.count("\n", 0, fence.start(2)))
            for fence in _FENCE.finditer(text)
        ]
        self.prose = _FENCE.sub("", text)

    def __repr__(self):
        return self.path.name

    def code(self, *languages):
        return [block for block in self.blocks if block.language in languages]

    def spans(self):
        return spans_in(self.prose)

    def links(self):
        return re.findall(r"\]\(([^)]+)\)", _SPAN.sub("", self.prose))

    def anchors(self):
        """As GitHub names them, where a heading that recurs gets a number."""
        anchors = []
        for heading in re.findall(r"^#+ (.+)$", self.prose, re.MULTILINE):
            stem = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
            numbered = (f"{stem}-{count}" if count else stem for count in itertools.count())
            anchors.append(next(name for name in numbered if name not in anchors))
        return anchors

    def table(self, heading):
        """The cells of the first table after a heading, its own headings first."""
        lines = self.prose.split(f"# {heading}\n")[1].splitlines()
        lines = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
        head, _, *body = itertools.takewhile(lambda line: line.startswith("|"), lines)
        return [[cell.strip() for cell in row.split("|")[1:-1]] for row in (head, *body)]


def spans_in(text):
    """What lies between backticks."""
    return [" ".join(span.split()) for span in _SPAN.findall(text)]


README = Page(ROOT / "README.md")
DOCS = {path.name: Page(path) for path in sorted(ROOT.glob("docs/*.md"))}
PAGES = [README, *DOCS.values()]
