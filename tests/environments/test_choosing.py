import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

from difftest.case import Setup
from difftest.cli.engines import app
from difftest.environments import available, cache_dir, catalogue, find
from difftest.environments.recipe import recipe_for
from difftest.environments.uv_settings import uv_environment
from difftest.errors import BadUsage, CouldNotTest


def chosen(engine="gadget", consent=False, **keys):
    return find(Setup(name="mine", engine=engine, **keys), consent=lambda _: consent, progress=lambda _: None)


@pytest.fixture
def bare(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare" / "bin" / "python"


def test_interpreter_precedence(monkeypatch):
    own = chosen(version="1.0", consent=True).python
    assert chosen("hf").python == Path(sys.executable)
    monkeypatch.setenv("DIFFTEST_HF_PYTHON", str(own))
    with pytest.raises(CouldNotTest, match=r"does not have transformers.*DIFFTEST_HF_PYTHON"):
        chosen("hf")
    assert chosen("hf", python=sys.executable).python == Path(sys.executable)
    with pytest.raises(CouldNotTest, match=r"transformers 5\.1\.0 is not installed"):
        chosen("hf", version="5.1.0")
    monkeypatch.setenv("DIFFTEST_GADGET_PYTHON", str(own))
    assert (chosen().python, chosen().origin) == (own, "DIFFTEST_GADGET_PYTHON")


def test_the_running_interpreter_serves_its_own_release_unless_that_was_edited(monkeypatch):
    version = metadata.version("transformers")
    assert chosen("hf", version=version).python == Path(sys.executable)
    monkeypatch.setattr("difftest.environments.lookup.source_build", lambda *_: "edited")
    with pytest.raises(CouldNotTest, match="is not installed"):
        chosen("hf", version=version)


@pytest.mark.parametrize(
    ("name", "problem"),
    [("gone", "does not exist"), (".", "is a folder"), ("text", "does not start"), ("script", "not a working.*oops")],
)
def test_a_broken_interpreter_is_an_error_and_never_left_out(name, problem, tmp_path, monkeypatch):
    (tmp_path / "text").touch()
    (tmp_path / "script").write_text("#!/bin/sh\necho oops >&2")
    (tmp_path / "script").chmod(0o755)
    assert available(Setup(name="mine", engine="gadget", python=tmp_path / name))
    with pytest.raises(CouldNotTest, match=f'{problem}.*"python" of mine'):
        chosen(python=tmp_path / name)
    monkeypatch.setenv("DIFFTEST_GADGET_PYTHON", str(tmp_path / name))
    assert available(Setup(name="mine", engine="gadget"))


def test_a_checkout_counts_on_pythonpath_but_not_in_the_current_folder(bare, tmp_path, monkeypatch):
    (tmp_path / "gadget").mkdir()
    (tmp_path / "gadget" / "__init__.py").write_text("raise RuntimeError('imported')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CouldNotTest, match="does not have gadget"):
        chosen(python=bare)
    assert chosen(python=bare, env={"PYTHONPATH": str(tmp_path)}).python == bare


def test_another_engine_has_no_default_version():
    assert not available(Setup(name="gadget", engine="gadget"))
    with pytest.raises(CouldNotTest, match=r"no default version.*DIFFTEST_GADGET_PYTHON"):
        chosen(consent=True)


@pytest.mark.parametrize("text", ["--pre", "a\n--pre", "", "./gone.whl"])
def test_a_bad_package_is_named(text):
    with pytest.raises(CouldNotTest, match='"packages"'):
        recipe_for("gadget", None, [text], gpu=False)


def test_whatever_defines_an_environment_changes_its_name():
    requests = [("0.35.0", []), ("0.34.0", []), ("0.35.0", ["a"]), ("0.35.0", ["a==1"]), (None, ["a"])]
    names = {recipe_for("vllm", *request, gpu=gpu).name for request in requests for gpu in (False, True)}
    assert len(names) == 10
    assert recipe_for("vllm", None, [], gpu=False) == recipe_for("vllm", "0.35.0", [], gpu=False)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_shipped_pins_fit_the_catalogue(engine):
    recipe = recipe_for(engine, None, [], gpu=False)
    pins = {pin.name: str(pin.specifier) for pin in map(Requirement, recipe.pins)}
    assert pins[engine] == f"=={recipe.version}"
    assert {"triton", "torch", "transformers", "numpy", *recipe.companions} <= set(pins)
    assert all(version.startswith("==") for version in pins.values())
    assert not set(recipe.left_out) & set(pins)


def test_a_managed_reference_takes_the_running_torch():
    assert f"torch=={metadata.version('torch').partition('+')[0]}" in catalogue.pins("hf", gpu=False)


def test_pips_certificates_reach_uv(tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("PIP_CERT", "company.pem")
    monkeypatch.chdir(tmp_path)
    assert uv_environment()["SSL_CERT_FILE"] == str(tmp_path / "company.pem")


def test_the_commands_install_list_and_remove(index, monkeypatch):
    index.publish("gadget", "2.0")
    monkeypatch.setattr("difftest.environments.commands.known_engines", lambda: {"gadget": "gadget"})

    def engines(*arguments):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0
        return result.output

    def listed():
        return [line.split()[:2] for line in engines().partition("Installed in")[2].splitlines()[1:]]

    assert "gadget 2.0 is ready" in engines("install", "gadget==1.0", "Gadget==2.0")
    (cache_dir() / "environments" / "gadget-3.0-0123456789ab").mkdir()
    assert "unfinished" in engines()
    engines("remove", "gadget==1")
    assert listed() == [["gadget", "2.0"], ["gadget", "3.0"]]
    engines("remove", "gadget")
    assert listed() == []
    assert "has no gadget" in engines("remove", "gadget")


@pytest.mark.parametrize("command", ["install", "remove"])
@pytest.mark.parametrize(
    ("name", "message"), [("vlm", 'Did you mean "vllm"'), ("vllm==new", "not a version"), ("../..", "unknown engine")]
)
def test_a_bad_name_stops_the_whole_command(command, name, message):
    with pytest.raises(BadUsage, match=message):
        CliRunner().invoke(app, [command, "sglang", name], catch_exceptions=False)
    assert not cache_dir().exists()


@pytest.mark.parametrize("module", ["difftest.cli.engines", "difftest.environments.devices", "difftest.environments"])
def test_no_torch_is_imported(module):
    subprocess.run([sys.executable, "-c", f"import sys, {module}; assert 'torch' not in sys.modules"], check=True)
