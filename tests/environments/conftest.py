"""A private cache and a local index of tiny wheels, so that the real uv installs without the network."""

import os
import zipfile
from pathlib import Path

import pytest


class Index:
    def __init__(self, folder: Path):
        self.folder = folder
        folder.mkdir()

    def publish(self, name, version, requires=()):
        page = self.folder / name
        self.wheel(page, name, version, requires)
        links = "".join(f'<a href="{wheel.name}">{wheel.name}</a>\n' for wheel in page.glob("*.whl"))
        (page / "index.html").write_text(links)

    @staticmethod
    def wheel(folder, name, version, requires=(), source="raise RuntimeError('imported')"):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{name}-{version}-py3-none-any.whl"
        info = f"{name}-{version}.dist-info"
        needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
        files = {
            f"{name}/__init__.py": source,
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(path, "w") as archive:
            for file, text in files.items():
                archive.writestr(zipfile.ZipInfo(file), text)
        return path


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "DIFFTEST_")) or name.upper().endswith(("_PROXY", "_VISIBLE_DEVICES")):
            monkeypatch.delenv(name)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    index = Index(tmp_path / "index")
    index.publish("gadget", "1.0")
    monkeypatch.setenv("DIFFTEST_CACHE_DIR", str(tmp_path / "the cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", index.folder.as_uri())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return index
