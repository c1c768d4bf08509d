"""These tests install old releases, of several gigabytes each, so they run only when this folder is named."""

from pathlib import Path

import pytest

from difftest.runner import Runner

HERE = Path(__file__).resolve().parent


def pytest_ignore_collect(collection_path, config):
    named = ((config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args)
    return None if any(path.is_relative_to(HERE) for path in named) else True


@pytest.fixture(scope="session")
def installing_runner(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("runs"), consent=lambda question: True, progress=lambda line: None) as shared:
        yield shared
