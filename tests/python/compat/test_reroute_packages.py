"""Which packages `install` presents, and what becomes of a name that a drop-in lacks."""

import importlib
import importlib.metadata
import importlib.util
import pickle
import runpy
import sys
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rapt
from rapt.compat import install

# Each module, its distribution, and the drop-in that it stands for.
PACKAGES = [
    ("flash_attn", "flash-attn", "flash_attn"),
    ("flash_attn_3", "flash_attn_3", "flash_attn_3"),
    ("flash_attn_interface", "flash-attn-3", "flash_attn_3.flash_attn_interface"),
    ("flash_attn.cute", "flash-attn-4", "flash_attn.cute"),
    ("xformers", "xformers", "xformers"),
]
MODULES = [module for module, _, _ in PACKAGES]


def is_installed(distribution):
    return any(importlib.metadata.distributions(name=distribution))


@pytest.mark.parametrize(("module", "distribution", "drop_in"), PACKAGES)
def test_a_package_is_presented_only_while_rerouted(module, distribution, drop_in):
    with install():
        assert importlib.util.find_spec(module)
        assert is_installed(distribution)
        presented = importlib.import_module(module)
        assert presented is importlib.import_module(f"rapt.compat.{drop_in}")
    assert not is_installed(distribution)
    assert "__getattr__" not in vars(presented)
    with pytest.raises(ModuleNotFoundError, match="No module named"):
        importlib.import_module(module)


@pytest.mark.parametrize("name", ["flash_attn", "xformers"])
def test_a_package_and_its_metadata_agree(name):
    with install():
        assert importlib.import_module(name).__version__ == importlib.metadata.version(name)


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ((False,), {"xformers": False}, []),
        ((False,), {}, ["xformers"]),
        ((), {"xformers": False}, MODULES[:4]),
        ((), {"flash_attn_version": "2.7.4"}, ["flash_attn", "xformers"]),
    ],
)
def test_the_arguments_choose_the_packages(args, kwargs, expected):
    def is_found(module):
        return importlib.util.find_spec(module.split(".")[0]) and importlib.util.find_spec(module)

    with install(*args, **kwargs):
        assert list(filter(is_found, MODULES)) == expected
        assert [module for module, name, _ in PACKAGES if is_installed(name)] == expected


def test_a_checkpoint_presents_nothing_when_it_recomputes():
    found = []

    def layer(x):
        found.append(is_installed("flash-attn") or is_installed("xformers"))
        return x.sin()

    with install(flash_attn=False, xformers=False):
        checkpoint(layer, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    assert found == [False, False]


def test_xformers_must_be_a_bool():
    with pytest.raises(rapt.ArgumentTypeError, match="xformers is of type str"):
        install(xformers="yes")


@pytest.mark.parametrize("module", [*MODULES, "flash_attn.bert_padding", "xformers.ops.fmha"])
def test_a_missing_name_is_an_error_that_names_rapt(module):
    message = "absent is not available.*Rapt"
    with install():
        with pytest.raises(ModuleNotFoundError, match=message):
            exec(f"from {module} import absent", {})
        with pytest.raises(AttributeError, match=message):
            exec(f"import {module}; {module}.absent", {})
        assert not hasattr(sys.modules[module], "absent")
        exec(f"from {module} import *", {})


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="this PyTorch has no such choice")
@pytest.mark.parametrize("name", ["FA3", "FA4"])
def test_pytorch_looks_for_the_real_kernels(name):
    with install(), pytest.raises(ModuleNotFoundError, match="No module named"):
        torch.nn.attention.activate_flash_attention_impl(name)


def test_pkg_resources_knows_the_presented_distributions(monkeypatch):
    """Setuptools no longer ships the module, so this is the part of it that finds a name."""
    module = types.ModuleType("pkg_resources")
    module.working_set = types.SimpleNamespace(by_key={"xformers": "the real one"})
    module.Distribution = lambda location, metadata, name, version: (name, version)
    monkeypatch.setitem(sys.modules, "pkg_resources", module)
    with install(flash_attn_version="2.6.3"):
        assert module.working_set.by_key["flash-attn"] == ("flash-attn", "2.6.3")
    assert module.working_set.by_key == {"xformers": "the real one"}


@pytest.fixture
def real_xformers(tmp_path, monkeypatch):
    """Like the real one, it has more than attention, and reads flash-attn's compiled module."""
    sources = {
        "__init__.py": "",
        "info.py": "name = __name__",
        "broken.py": "raise OSError('undefined symbol')",
        "ops/__init__.py": "from .fmha import private\nfrom .experts import Experts",
        "ops/experts.py": "class Experts: ...",
        "ops/fmha.py": "import importlib.util\n"
        "private = 1\n"
        "if importlib.util.find_spec('flash_attn'):\n"
        "    from flash_attn import compiled_kernels",
    }
    (tmp_path / "xformers/ops").mkdir(parents=True)
    for name, source in sources.items():
        (tmp_path / "xformers" / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "xformers"
    for name in [name for name in sys.modules if name.split(".")[0] == "xformers"]:
        del sys.modules[name]


def test_what_a_drop_in_lacks_comes_from_the_real_package(real_xformers):
    with install():
        from xformers.ops import Experts, experts, memory_efficient_attention

        assert memory_efficient_attention.__module__.startswith("rapt.")
        assert importlib.import_module("xformers.ops.experts") is experts
        assert type(pickle.loads(pickle.dumps(Experts()))) is experts.Experts
        assert runpy.run_module("xformers.info", run_name="__main__")["name"] == "__main__"
        with pytest.raises(ModuleNotFoundError, match="Rapt") as caught:
            from xformers import broken  # noqa: F401
        assert "undefined symbol" in str(caught.value.__cause__)
    assert importlib.import_module("xformers.ops").Experts is Experts
    assert not hasattr(rapt.compat.xformers.ops, "experts")


def test_a_real_package_that_is_not_rerouted_sees_no_drop_in(real_xformers):
    with install(xformers=False):
        real = importlib.import_module("xformers.ops")
        assert importlib.reload(real).__path__ == [str(real_xformers / "ops")]
