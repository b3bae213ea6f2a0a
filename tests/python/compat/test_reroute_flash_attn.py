"""`install` presents the drop-in as `flash_attn`, and undoes exactly what it did."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest
import torch
from torch.testing import assert_close

import rapt
from rapt.compat import flash_attn as drop_in
from rapt.compat import install
from support.processes import run_python
from support.rerouting import serving


@pytest.fixture
def real_flash_attn(tmp_path, monkeypatch):
    """Another package of that name on the path, as a real installation would be."""
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("__version__ = '2.1.0'")
    (tmp_path / "flash_attn/extra.py").write_text("")
    (tmp_path / "flash_attn-2.1.0.dist-info").mkdir()
    (tmp_path / "flash_attn-2.1.0.dist-info/METADATA").write_text(
        "Name: flash_attn\nVersion: 2.1.0\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("flash_attn", "flash_attn.extra"):
        sys.modules.pop(name, None)


def presented_version():
    version = importlib.import_module("flash_attn").__version__
    assert importlib.metadata.version("flash_attn") == version
    return version


def test_a_call_is_served():
    q = torch.randn(2, 5, 3, 8)
    with install(), serving(1):
        from flash_attn import flash_attn_func

        out = flash_attn_func(q, q, q, causal=True)
    assert_close(out, rapt.attention(q, q, q, causal=True))


@pytest.mark.parametrize(
    "suffix", ["", ".flash_attn_interface", ".bert_padding", ".layers.rotary", ".utils.distributed"]
)
def test_each_module_is_the_drop_ins_own(suffix):
    name = f"flash_attn{suffix}"
    with install():
        assert importlib.util.find_spec(name).name == name
        module = importlib.import_module(name)
        assert module is importlib.import_module(f"rapt.compat.{name}")
        assert importlib.util.find_spec(name) is module.__spec__
    assert module.__spec__.name == module.__name__ == f"rapt.compat.{name}"


def test_the_distribution_is_presented():
    own_version = drop_in.__version__
    with install():
        assert presented_version() == importlib.metadata.version("Flash-Attn") == own_version
        assert importlib.metadata.packages_distributions()["flash_attn"] == [
            "flash-attn",
            "flash-attn-4",
        ]
        assert importlib.metadata.packages_distributions()["flash_attn_interface"] == [
            "flash_attn_3"
        ]
        assert importlib.metadata.version("flash-attn-3") == "3.0.0"


def test_an_installer_is_not_misled(tmp_path):
    with install():
        assert list(importlib.metadata.distributions(path=[str(tmp_path)])) == []


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import flash_attn.models.gpt", "flash_attn.models is not available.*Rapt"),
        ("from flash_attn import absent", "flash_attn.absent is not available.*Rapt"),
        ("from flash_attn.layers import absent", "flash_attn.layers.absent is not available.*Rapt"),
        (
            "from flash_attn.bert_padding import absent",
            "bert_padding.absent is not available.*Rapt",
        ),
    ],
)
def test_a_missing_name_is_an_import_error_that_names_rapt(statement, message):
    with install(), pytest.raises(ModuleNotFoundError, match=message):
        exec(statement, {})


def test_probing_for_a_missing_name_does_not_raise():
    with install():
        assert importlib.util.find_spec("flash_attn.absent") is None
        assert not hasattr(importlib.import_module("flash_attn"), "absent")


def test_leaving_restores_everything_even_after_an_error():
    finders, version = list(sys.meta_path), drop_in.__version__

    def program():
        with install(flash_attn_version="2.5.0"):
            importlib.import_module("flash_attn.layers.rotary")
            raise KeyError

    with pytest.raises(KeyError):
        program()
    assert sys.meta_path == finders
    assert drop_in.__version__ == version
    assert [name for name in sys.modules if name.startswith("flash_attn")] == []
    assert importlib.util.find_spec("flash_attn") is None
    assert "flash-attn" not in {found.name for found in importlib.metadata.distributions()}


def test_a_real_package_is_set_aside_only_while_rerouted(real_flash_attn):
    real_extra = importlib.import_module("flash_attn.extra")
    real = sys.modules["flash_attn"]
    with install(flash_attn=False):
        assert importlib.import_module("flash_attn") is real
    with install():
        assert importlib.import_module("flash_attn") is drop_in
        assert presented_version() != "2.1.0"
        assert importlib.import_module("flash_attn.extra") is real_extra
    assert (sys.modules["flash_attn"], sys.modules["flash_attn.extra"]) == (real, real_extra)
    assert presented_version() == "2.1.0"


def test_the_version_chooses_what_unpad_input_returns():
    arguments = torch.ones(1, 2, 3), torch.tensor([[1, 0]])
    for version, values in [("2.6.3", 4), ("2.7.4.post1", 5)]:
        with install(flash_attn_version=version):
            from flash_attn.bert_padding import unpad_input

            assert len(unpad_input(*arguments)) == values


def test_calls_nest():
    with install(flash_attn_version="2.5.0"):
        with install(), install(flash_attn=False):
            assert presented_version() == "2.5.0"
            with install(flash_attn_version="2.6.1"):
                assert presented_version() == "2.6.1"
        assert presented_version() == "2.5.0"
    assert importlib.util.find_spec("flash_attn") is None


def test_calls_take_effect_at_once_and_end_in_any_order():
    first, second = install(flash_attn_version="2.5.0"), install(flash_attn_version="2.6.1")
    with second:
        with first:
            assert presented_version() == "2.6.1"
        assert presented_version() == "2.6.1"
    assert importlib.util.find_spec("flash_attn") is None
    with pytest.raises(rapt.ArgumentError, match="has ended"), first:
        pass


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"flash_attn": "2.6.3"}, TypeError, "flash_attn is of type str; expected True or False"),
        ({"sdpa": None}, TypeError, "sdpa is of type NoneType"),
        ({"flash_attn_version": 2.6}, TypeError, "flash_attn_version is of type float"),
        ({"flash_attn_version": "latest"}, ValueError, "flash_attn_version is 'latest'"),
        ({"flash_attn": False, "flash_attn_version": "2.6"}, ValueError, "not to be rerouted"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, error, message):
    finders = list(sys.meta_path)
    with pytest.raises(error, match=message) as caught:
        install(**arguments)
    assert isinstance(caught.value, rapt.Error)
    assert sys.meta_path == finders


def test_neither_installing_nor_probing_imports_pytorch():
    script = """
        import importlib.metadata, importlib.util, sys, rapt
        assert rapt.compat and importlib.util.find_spec("flash_attn") is None
        rapt.compat.install(flash_attn_version="2.6.3")
        assert importlib.util.find_spec("flash_attn") and importlib.util.find_spec("torch")
        print(importlib.metadata.version("flash_attn"), "torch" in sys.modules)
    """
    assert run_python(script) == "2.6.3 False"
