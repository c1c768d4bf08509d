"""The documented route from start to end. It starts every interpreter cold, so it runs only when this file is named."""

import json
import os
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.slow


def test_the_images_engine_and_transformers_are_used_and_nothing_else_is_installed(image, engine, wheel, tmp_path):
    image.replace_nccl()
    added = image.install_as_documented(wheel)
    assert "pytest" in added
    assert added & image.engines_packages() == set()

    env = {name: value for name, value in os.environ.items() if not name.endswith("_PYTHON")}
    (tmp_path / "lscpu").symlink_to(shutil.which("lscpu"))  # the CPU route needs no compiler, but SGLang runs this
    env |= {"DIFFTEST_CACHE_DIR": str(tmp_path / "cache"), "PATH": str(tmp_path)}
    command = [image.python.with_name("difftest"), "doctor", "--json"]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = {check["engine"]: check for check in json.loads(done.stdout)["checks"] if check["name"] == "installed"}
    for name in ("hf", engine):
        assert found.pop(name)["detail"].endswith("from the running interpreter.")
    assert [check["status"] for check in found.values()] == ["warning"]
    assert not (tmp_path / "cache" / "environments").exists()
