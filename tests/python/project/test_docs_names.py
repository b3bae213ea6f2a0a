"""The manual names everything that is public, and nothing that is not there."""

import functools
import importlib
import inspect
import pkgutil
import re
import sys

import pytest

import rapt
from support.manual import DOCS, PAGES, ROOT

# JAX needs Python 3.11.
ABSENT = ("rapt.jax",) if sys.version_info < (3, 11) else ()
MODULES = [rapt] + [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(rapt.__path__, "rapt.")
    if "._" not in found.name and found.name not in ABSENT
]
PUBLIC = [module for module in MODULES if hasattr(module, "__all__")]
# A drop-in has its peer's signatures and members, which its own tests compare.
NATIVE = [module for module in PUBLIC if not module.__name__.startswith("rapt.compat.")]
OPTIONS = list(inspect.signature(rapt.attention).parameters.values())[3:]
SPANS = [span for page in PAGES for span in page.spans()]


def words_in(spans):
    return set(re.findall(r"\w+", " ".join(spans)))


def members(kind):
    found = [getattr(module, name) for module in NATIVE for name in module.__all__]
    return list(filter(kind, found))


def test_each_public_module_says_what_it_exports():
    assert [m.__name__ for m in MODULES if m not in PUBLIC and not hasattr(m, "__path__")] == []


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_the_reference_names_all_that_a_module_exports(module):
    spans = DOCS["api.md"].spans()
    assert module.__name__ in spans
    assert set(module.__all__) - words_in(spans) == set()


@pytest.mark.parametrize(
    "function",
    [each for each in members(inspect.isfunction) if each.__name__ != "dot_product_attention"],
    ids=lambda function: function.__name__,
)
def test_each_function_is_shown_with_its_signature(function):
    """Attention's keywords are shown as **options. JAX's drop-in has its peer's signature."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    if "score_mod" in signature.parameters:
        keywords = {(option.name, option.kind) for option in OPTIONS}
        parameters = [p for p in parameters if (p.name, p.kind) not in keywords]
        parameters.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
    expected = function.__name__ + str(inspect.Signature(parameters)).replace("'", '"')
    assert expected in SPANS


@pytest.mark.parametrize(
    "kind", [rapt.BlockMask, rapt.CacheStep, rapt.Explanation, rapt.PagedCache]
)
def test_the_reference_names_the_members_of_each_class(kind):
    names = {*dir(kind), *inspect.get_annotations(kind)}
    public = {name for name in names if not name.startswith("_")}
    assert public
    assert public - words_in(DOCS["api.md"].spans()) == set()


def test_the_table_of_options_has_each_one_in_order():
    rows = DOCS["api.md"].table("Options")[1:]
    assert [row[0] for row in rows] == [f"`{option.name}`" for option in OPTIONS]
    for row, option in zip(rows, OPTIONS, strict=True):
        if option.default is not None:
            assert row[1] == f"`{option.default!r}`".replace("'", '"')


def test_every_python_name_in_the_prose_exists():
    names = {name for span in SPANS for name in re.findall(r"(?<![\w./])rapt(?:\.\w+)+", span)}
    assert "rapt.attention" in names
    for name in (name for name in names if not name.startswith(ABSENT)):
        assert functools.reduce(getattr, name.split(".")[1:], rapt) is not None


def test_the_cpp_page_names_all_that_the_headers_declare():
    declaration = re.compile(
        r"^(?:(?:enum class|class|struct|concept|using) (?:\[\[\w+\]\] )?(\w+)\b(?!::)"
        r"|\w[\w:<> ]* (\w+)(?:\(| = ))",
        re.MULTILINE,
    )
    declared = set()
    for header in ROOT.glob("include/rapt/*.hpp"):
        # What precedes the namespace is private: includes, and the names of hidden types.
        body = header.read_text(encoding="utf-8").partition("\nnamespace rapt {\n")[2]
        declared.update(kind or function for kind, function in declaration.findall(body))
    assert {"attention", "Plan", "Layout", "TensorView", "where", "version"} <= declared
    assert declared - words_in(DOCS["cpp.md"].spans()) == set()


def test_every_environment_variable_is_listed():
    sources = [*ROOT.glob("src/**/*.cpp"), *ROOT.glob("python/rapt/**/*.py")]
    read = re.compile(r'(?:getenv|setting|environ\.get)\("(RAPT_\w+)"')
    variables = {name for path in sources for name in read.findall(path.read_text("utf-8"))}
    assert "RAPT_BACKEND" in variables
    assert variables - words_in(DOCS["troubleshooting.md"].spans()) == set()
