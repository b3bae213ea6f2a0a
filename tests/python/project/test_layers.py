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
    "_errors _files _native _typing",
    "_cuda",
    "_arrays",
    "_scalars",
    "_trace",
    "masks",
    "_calls",
    "_torch",
    "_api",
    "_paged",
    "__init__",
    "compat distributed jax",
    "transformers vllm",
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
    return module.split(".")[1]


def statements(node):
    """The imports that can run, those in functions included."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from statements(child)


def imports():
    """(importer, imported), for the modules of the package."""
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    modules = {*paths, "rapt._native"}
    for importer, path in paths.items():
        for node in statements(ast.parse(path.read_bytes())):
            for alias in node.names:
                name = alias.name
                if isinstance(node, ast.ImportFrom):
                    assert node.level == 0, f"{importer} has a relative import"
                    name = f"{node.module}.{name}"
                # The name is that of a module or a package, or else of something in one.
                outer = name.rpartition(".")[0]
                for candidate in (name, f"{name}.__init__", outer, f"{outer}.__init__"):
                    if candidate in modules:
                        yield importer, candidate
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


def test_imports_point_down():
    wrong = [
        f"{importer} imports {imported}"
        for importer, imported in imports()
        if not points_down(PYTHON_LAYERS, part_of(importer), part_of(imported))
    ]
    assert not wrong


def test_no_headers_form_a_cycle():
    graphlib.TopologicalSorter(includes()).prepare()


def test_no_modules_form_a_cycle():
    order = graphlib.TopologicalSorter()
    for importer, imported in imports():
        order.add(importer, imported)
    order.prepare()
