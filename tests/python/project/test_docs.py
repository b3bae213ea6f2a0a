"""The manual's Python runs, and its links, commands and paths exist. tests/docs runs its C++."""

import doctest
import re
import shlex
import sys
import types

import pytest
import torch
from transformers import AutoConfig

from rapt._cli import _make_parser
from support.manual import DOCS, PAGES, README, ROOT, Block, Page
from support.processes import run_python
from support.ranks import torchrun

SOURCE_FOLDERS = (
    "bench",
    "cmake",
    "docs",
    "examples",
    "include",
    "python",
    "src",
    "tests",
    "tools",
)
SOURCE_SUFFIXES = (".cmake", ".cpp", ".hpp", ".md", ".py", ".pyi", ".sh")
SOURCES = [path.as_posix() for name in SOURCE_FOLDERS for path in (ROOT / name).rglob("*")]


def source_of(block):
    """With blank lines before it, so that an error gives the line of the page."""
    return "\n" * block.lines_before + block.code


def runnable_blocks(page):
    """Those that need a GPU are left out where there is none."""
    blocks = page.code("python", "pycon")
    return [block for block in blocks if '"cuda"' not in block.code or torch.cuda.is_available()]


def run_here(page, blocks, monkeypatch):
    # Dynamo looks a function's globals up in the module that they name.
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    namespace = vars(sys.modules["__main__"])
    for block in blocks:
        if block.language == "python":
            exec(compile(source_of(block), page.path, "exec"), namespace)
            continue
        session = doctest.DocTestParser().get_doctest(
            block.code, namespace, repr(page), str(page.path), block.lines_before
        )
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
        failed, attempted = runner.run(session, clear_globs=False)
        assert attempted
        assert not failed
        namespace = session.globs


def models_of(page):
    code = "".join(block.code for block in page.code("python"))
    return re.findall(r'"([\w.-]+/[\w.-]+)"', code) if "from_pretrained" in code else []


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.download] if models_of(page) else [])
        for page in PAGES
        if runnable_blocks(page)
    ],
    ids=repr,
)
def test_the_python_of_a_page_runs_in_order(page, tmp_path, monkeypatch):
    for model in models_of(page):
        try:
            AutoConfig.from_pretrained(model)
        except OSError as error:
            pytest.skip(f"{model} is not cached and cannot be downloaded: {error}")
    monkeypatch.chdir(tmp_path)
    blocks = runnable_blocks(page)
    program = "\n".join(block.code for block in blocks)
    if re.search(r"from torch\S* import .*AuxRequest", program) and torch.__version__ < (2, 9):
        pytest.skip("the page uses AuxRequest, which is new in PyTorch 2.9")
    if "init_process_group" in program:
        (tmp_path / "page.py").write_text(program, encoding="utf-8")
        torchrun(2, tmp_path / "page.py")
    elif "import jax" in program and sys.version_info < (3, 11):
        pytest.skip("JAX needs Python 3.11")
    # The first would reroute every later test, and the second would warn at every later fork.
    elif "compat.install" in program or "import jax" in program:
        run_python(program)
    else:
        run_here(page, blocks, monkeypatch)


@pytest.mark.parametrize(
    ("block", "error"),
    [
        (Block("python", "assert 1 + 1 == 3\n", 0), AssertionError),
        (Block("python", "never_defined\n", 0), NameError),
        (Block("pycon", ">>> 1 + 1\n3\n", 0), AssertionError),
    ],
)
def test_a_wrong_block_would_be_noticed(block, error, monkeypatch):
    with pytest.raises(error):
        run_here(README, [block], monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_no_block_escapes_its_test(page):
    assert "```" not in page.prose, "a fence is indented or not closed"
    languages = {block.language for block in page.blocks}
    assert languages <= {"python", "pycon", "cpp", "sh", "cmake", "text", ""}
    for block in page.code("python"):
        compile(source_of(block), page.path, "exec")


@pytest.mark.parametrize("page", [*PAGES, Page(ROOT / "CHANGELOG.md")], ids=repr)
def test_links_lead_to_a_file_and_a_heading(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        path = page.path.parent / name if name else page.path
        return path.exists() and (not anchor or anchor in Page(path).anchors())

    assert [link for link in page.links() if "://" not in link and not resolves(link)] == []


def test_the_readme_lists_every_page_and_example():
    listed = [re.search(r"\(docs/(.+)\)", row[0])[1] for row in README.table("Manual")[1:]]
    assert sorted(listed) == sorted(DOCS)
    examples = {path.name for path in ROOT.glob("examples/[a-z]*")}
    assert examples - set(re.findall(r"examples/([\w.]+)", README.prose)) == set()


def test_the_readme_has_the_figures_of_the_performance_page():
    figures = [row[-1] for row in README.table("Speed")[1:]]
    means = re.findall(r"\*\*(.+?)\*\*", DOCS["performance.md"].prose)
    assert figures
    assert set(figures) <= set(means)


def lines_of(page):
    """Each line of a shell block, and each code span, which may be a command or a path too."""
    shell = "".join(block.code for block in page.code("sh")).replace("\\\n", "")
    return [*shell.splitlines(), *page.spans()]


def arguments_of(program):
    """What follows the program's name, wherever the manual runs it."""
    command = re.compile(rf"(?:^|&& )(?:[A-Z_]+=\S+ )*(?:\S+/bin/)?{program} ([^&|>]+)")
    found = (rest for page in PAGES for line in lines_of(page) for rest in command.findall(line))
    return [shlex.split(rest, comments=True) for rest in found]


def test_make_has_the_targets_that_are_named():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = {word for words in arguments_of("make") for word in words if "=" not in word}
    assert {"demo", "test"} <= named <= set(targets)


def test_rapt_accepts_the_commands_that_are_shown():
    commands = [words for words in arguments_of("rapt") if words != ["--version"]]
    assert {words[0] for words in commands} == {"bench", "doctor", "run"}
    for words in commands:
        assert callable(_make_parser().parse_args(words).run)


@pytest.mark.parametrize(
    ("command", "name"),
    [("bench", "command-line.md"), ("doctor", "troubleshooting.md"), ("run", "rerouting.md")],
)
def test_a_command_and_its_page_have_the_same_flags(command, name, capsys):
    with pytest.raises(SystemExit):
        _make_parser().parse_args([command, "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert flags == {span.split()[0] for span in DOCS[name].spans() if span.startswith("--")}


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_the_sources_that_are_named_exist(page):
    """A file may be named by the end of its path, as in `kernel/loops/forward.hpp`."""

    def is_missing(word):
        if word.split("/")[0] in SOURCE_FOLDERS and (ROOT / word).exists():
            return False
        is_source = word.split("/")[0] in SOURCE_FOLDERS or word.endswith(SOURCE_SUFFIXES)
        return is_source and not any(path.endswith(f"/{word}") for path in SOURCES)

    words = (word for line in lines_of(page) for word in line.split())
    named = [word for word in words if re.fullmatch(r"\w[\w-]*(/[\w.-]+)+", word)]
    assert list(filter(is_missing, named)) == []
