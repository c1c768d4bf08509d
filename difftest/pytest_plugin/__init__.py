"""``pytest cases/``: one test per case, dtype and engine.

pytest imports this module wherever difftest is installed, so most imports are deferred until a case is found.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from difftest.errors import BadUsage
from difftest.pytest_plugin.recorder import Recorder

_FOLDERS = pytest.StashKey[list[Path]]()
_DEFAULT_FOLDER = "cases"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("difftest_cases", "Folders whose YAML files are difftest cases.", "args", [_DEFAULT_FOLDER])
    group = parser.getgroup("difftest")
    group.addoption("--difftest-out", metavar="DIR", type=Path, help="Folder for the reports and the logs.")
    group.addoption("--difftest-install", action="store_true", help="Install missing engines.")
    group.addoption("--difftest-engines", metavar="NAME,...", action="append", help="Engines or setups to run.")
    group.addoption("--difftest-command", metavar="LINE", action="append", help="A launch line to run the cases with.")
    group.addoption("--difftest-effort", metavar="LEVEL", help="The workload: quick, standard or deep.")
    group.addoption("--difftest-served", action="store_true", help="Also run each engine with its own defaults.")
    group.addoption("--difftest-no-cache", action="store_true", help="Neither reuse stored traces nor store new ones.")
    group.addoption("--difftest-shard", metavar="I/N", help="Run only the I-th of N equal parts of the cases.")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None]:
    """Add --require-gpu after the conftest files have loaded, unless the project defines that option itself."""
    yield
    # pytest has no public way to ask whether an option exists before it parses the command line.
    groups = [*parser._groups, parser._anonymous]
    if not any("--require-gpu" in option.names() for group in groups for option in group.options):
        parser.getgroup("difftest").addoption(
            "--require-gpu", action="store_true", help="Fail difftest's cases rather than run them on a CPU."
        )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_FOLDERS] = _case_folders(config)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config, config.stash[_FOLDERS]), "difftest-recorder")
    if (shard := config.getoption("difftest_shard")) is not None:
        from difftest.pytest_plugin.sharding import Sharding
        from difftest.report.shards import parse

        try:
            config.pluginmanager.register(Sharding(*parse(shard, "--difftest-shard")), "difftest-sharding")
        except BadUsage as error:
            raise pytest.UsageError(str(error)) from None


def _argument_paths(config: pytest.Config) -> list[Path]:
    return [config.invocation_params.dir / argument.partition("::")[0] for argument in config.args]


def _case_folders(config: pytest.Config) -> list[Path]:
    folders = [config.rootpath / name for name in config.getini("difftest_cases")]
    if config.inipath is None and config.getini("difftest_cases") == [_DEFAULT_FOLDER]:
        # With no configuration file, pytest derives its root from the arguments, so it may be cases/ itself.
        near = (path for start in _argument_paths(config) for path in (start, *start.parents))
        folders += [path for path in near if path.name == _DEFAULT_FOLDER and _no_project_between(path, config)]
    return list(dict.fromkeys(Path(os.path.normpath(folder)) for folder in folders))


def _no_project_between(folder: Path, config: pytest.Config) -> bool:
    """Return whether no project root is between `folder` and pytest's root directory.

    A project that happens to be checked out under a folder named "cases" must not have its YAML files collected.
    """
    inside = (path for path in (config.rootpath, *config.rootpath.parents) if path.is_relative_to(folder))
    return not any((path / name).exists() for path in inside if path != folder for name in (".git", "setup.py"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    """Return difftest's scheduler, or None if the session includes no case or uses another --dist mode."""
    given = [Path(os.path.normpath(path)) for path in _argument_paths(config)]
    reached = (f for f in config.stash[_FOLDERS] if any(p.is_relative_to(f) or f.is_relative_to(p) for p in given))
    if config.getoption("dist") not in ("load", "loadgroup") or not any(any(f.rglob("*.y*ml")) for f in reached):
        return None
    from difftest.pytest_plugin.scheduling import CaseScheduling

    return CaseScheduling(config, log)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    folders = parent.config.stash[_FOLDERS]
    if file_path.suffix.lower() not in (".yaml", ".yml") or not any(map(file_path.is_relative_to, folders)):
        return None
    from difftest.pytest_plugin.items import collect

    return collect(file_path, parent, folders)
