import json
import shutil

import pytest

from difftest.checkpoint.tiny import build


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    folders = {}

    def built(model_type, config):
        key = json.dumps([model_type, config], sort_keys=True)
        if key not in folders:
            folders[key] = tmp_path_factory.mktemp(model_type)
            build(model_type, config, folders[key])
        return folders[key]

    return built


@pytest.fixture
def make(_built, tmp_path):
    """Return a factory for tiny checkpoints that the test may edit."""

    def copy(model_type, **config):
        return shutil.copytree(_built(model_type, config), tmp_path / f"{model_type}-{len(list(tmp_path.iterdir()))}")

    return copy
