"""Includes and imports point one way. docs/architecture.md says what each part is for."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PACKAGE = ROOT / "python" / "rapt"

# Lowest first. A part may use those on the lines above its own, and none on its own line.
CPP_LAYERS = [
    "rapt",  # The public headers.
    "portable",
    "base",
    "expr",
    "mask",
    "core",
    "reference cpu cuda",
    "dispatch",
    "python",
]
PYTHON_LAYERS = [
    "_errors _files _lazy _native _typing _torch.internals",
    "_cuda _scalars",
    "_arrays _backends _threads",
    "_machine _merge _trace",
    "masks",
    "_block_mask",
    "_functions",
    "_call",
    "_cached_call _forward _weighing",
    "_torch",
    "_attention _cache _weights",
    "_paged",
    "__init__",
    "compat distributed",
    "transformers",
    "_cli",
    "__main__",
]


def heights(layers):
    return {part: height for height, layer in enumerate(layers) for part in layer.split()}


def points_down(layers, user, used):
    return user == used or heights(layers)[user] > heights(layers)[used]


def includes():
    """Each C++ file and what it includes, as an #include would name them."""
    return {
        path.relative_to(folder).as_posix(): re.findall(r'#include\s*[<"](.+?)[>"]', text)
        for folder in (ROOT / "include", ROOT / "src")
        for path in folder.rglob("*.[ch]pp")
        for text in [path.read_text(encoding="utf-8")]
    }


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def part_of(module):
    """`module` is a name from `module_name`."""
    _, part, *rest = module.split(".")
    alone = ".".join([part, *rest[:1]])
    return alone if alone in heights(PYTHON_LAYERS) else part


def statements(node, is_deferred=False):
    """The imports that can run, and whether each waits in a function."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        yield node, is_deferred
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from statements(child, is_deferred or isinstance(node, ast.FunctionDef))


def imports():
    """(importer, imported, whether it is deferred), for the modules of the package."""
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    modules = {*paths, "rapt._native"}
    for importer, path in paths.items():
        for node, is_deferred in statements(ast.parse(path.read_bytes())):
            for alias in node.names:
                name = alias.name
                if isinstance(node, ast.ImportFrom):
                    assert node.level == 0, f"{importer} has a relative import"
                    name = f"{node.module}.{name}"
                # The name is that of a module or a package, or else of something in one.
                outer = name.rpartition(".")[0]
                for candidate in (name, f"{name}.__init__", outer, f"{outer}.__init__"):
                    if candidate in modules:
                        yield importer, candidate, is_deferred
                        break


def test_every_part_has_its_layer():
    assert {name.split("/")[0] for name in includes()} == set(heights(CPP_LAYERS))
    parts = {part_of(module_name(path)) for path in PACKAGE.rglob("*.py")}
    assert parts | {"_native"} == set(heights(PYTHON_LAYERS))


def test_includes_point_down_and_no_back_end_knows_another():
    files = includes()
    wrong = [
        f"{name} includes {header}"
        for name, headers in files.items()
        for header in headers
        if header in files and not points_down(CPP_LAYERS, name.split("/")[0], header.split("/")[0])
    ]
    assert not wrong


def test_portable_headers_include_only_what_nvrtc_is_given():
    files = includes()
    shared = {name for name in files if name.startswith("portable/")} | {"rapt/dtype_enum.hpp"}
    assert {header for name in shared for header in files[name]} - shared == {"cstdint"}


def test_no_include_gets_round_the_layers_by_a_relative_path():
    wrong = [(name, h) for name, headers in includes().items() for h in headers if ".." in h]
    assert not wrong


def test_imports_point_down_except_those_that_wait_for_a_tensor():
    """`import rapt` must not import PyTorch, so a lower part reaches `_torch` from a function."""
    wrong = [
        f"{importer} imports {imported}"
        for importer, imported, is_deferred in imports()
        if not points_down(PYTHON_LAYERS, part_of(importer), part_of(imported))
        and not (is_deferred and part_of(imported) == "_torch")
    ]
    assert not wrong


def test_no_headers_form_a_cycle():
    graphlib.TopologicalSorter(includes()).prepare()


def test_no_modules_form_a_cycle_as_they_are_imported():
    order = graphlib.TopologicalSorter()
    for importer, imported, is_deferred in imports():
        # A module's own package is always on its way in, whether or not the module names it.
        if not is_deferred and imported != f"{importer.rpartition('.')[0]}.__init__":
            order.add(importer, imported)
    order.prepare()
