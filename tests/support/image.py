"""A stand-in for the makers' Docker image of an engine: a virtual environment that sees the engine's packages.

pip counts those as installed, and writes only to the new environment.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import uv

from difftest.case import Setup
from difftest.environments import find

ROOT = Path(__file__).parents[2]


def build_wheel(folder):
    subprocess.run([uv.find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


class Image:
    def __init__(self, engine, folder):
        original = find(Setup(name=engine, engine=engine), consent=lambda _: False, progress=print).python
        (self.original,) = original.parents[1].glob("lib/*/site-packages")
        venv.create(folder, symlinks=True)
        (self.packages,) = folder.glob("lib/*/site-packages")
        (self.packages / "engine.pth").write_text(f"{self.original}\n")
        self.python = folder / "bin" / "python"

    def replace_nccl(self):
        """Install another NCCL than torch asks for, as the images do."""
        (info := self.packages / "nvidia_nccl_cu13-2.99.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: nvidia-nccl-cu13\nVersion: 2.99.0\n")

    def pip_install(self, *arguments, stdin=None):
        """Run pip, and return the names of the packages that it installs."""
        command = [sys.executable, "-m", "pip", "--python", self.python, "install", "--no-compile", "--quiet"]
        env = os.environ | {"PIP_CONSTRAINT": os.devnull}  # this machine's constraints are not the image's
        report = subprocess.check_output([*command, "--report", "-", *arguments], input=stdin, env=env, text=True)
        return {_plain(item["metadata"]["name"]) for item in json.loads(report)["install"]}

    def install_as_documented(self, wheel, *flags):
        self.pip_install("--no-deps", wheel)
        listed = subprocess.check_output([self.python, "-Im", "difftest.image_requirements"], text=True)
        return self.pip_install(*flags, "-r", "/dev/stdin", stdin=listed)

    def engines_packages(self):
        return {_plain(info.name.partition("-")[0]) for info in self.original.glob("*.dist-info")}


def _plain(name):
    return name.lower().replace("_", "-").replace(".", "-")
