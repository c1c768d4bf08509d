"""Fixtures that run the real engines. One runner serves a whole pytest process, so each engine is imported once."""

import textwrap

import pytest
import yaml

from difftest.case import load_case
from difftest.checkpoint.tiny import build
from difftest.runner import Runner
from difftest.runner.started_engine import StartedEngine
from tests.support.sockets import family, listening_beyond_loopback

ENGINES = ("vllm", "sglang")
SLOW_FIXTURES = {"runner", "installing_runner", "cluster", "browser"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES & set(getattr(item, "fixturenames", ())):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def no_engine_in_a_fast_test(request, tmp_path_factory, monkeypatch):
    """A test that starts vLLM or SGLang without the mark `slow` finds neither, and fails."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("DIFFTEST_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def own_store(tmp_path_factory, monkeypatch):
    """No test finds the traces of another, or of the user."""
    monkeypatch.setenv("DIFFTEST_STORE_DIR", str(tmp_path_factory.mktemp("store")))


@pytest.fixture(autouse=True, scope="session")
def engines_listen_on_loopback_only():
    """After each job of each engine that this process starts, none of the engine's processes listens elsewhere."""
    call = StartedEngine.call

    def call_and_look(engine, job, /, **arguments):
        value = call(engine, job, **arguments)
        pid = getattr(engine._session, "_pid", None)
        if pid and job != "version" and (found := listening_beyond_loopback(family(pid))):
            pytest.fail(f'After the job "{job}", the engine listens beyond loopback: {found}')
        return value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StartedEngine, "call", call_and_look)
        yield


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    """A missing engine gives the verdict `error`, which fails the test that wanted it."""
    with Runner(tmp_path_factory.mktemp("runs")) as shared:
        yield shared


@pytest.fixture
def made(tmp_path):
    """Builds a tiny checkpoint, and gives its folder."""

    def make(model_type, **config):
        build(model_type, config, tmp_path / model_type)
        return tmp_path / model_type

    return make


@pytest.fixture
def write_case(tmp_path):
    """A case file for one engine. `model` is a model type to build small, a folder, or a hub id."""

    def write(model, engine, *, config=None, patch=None, setup=None, name="case", **keys):
        setup = dict(setup or {})
        if patch is not None:
            (tmp_path / f"{name}_patch.py").write_text("import torch\n" + textwrap.dedent(patch), encoding="utf-8")
            setup["patch"] = f"{name}_patch.py:apply"
        model = str(model) if "/" in str(model) else {"tiny": model, "config": config or {}}
        path = tmp_path / f"{name}.yaml"
        content = {"model": model, "dtype": "float32", "effort": "quick", "engines": {engine: setup}, **keys}
        path.write_text(yaml.safe_dump(content), encoding="utf-8")
        return path

    return write


@pytest.fixture
def run(runner, write_case):
    """Takes what `write_case` takes, and gives the engine's result."""

    def run_one(model, engine, **keys):
        case = load_case(write_case(model, engine, **keys))
        (result,) = runner.run(case, case.dtypes[0]).engines
        return result

    return run_one
