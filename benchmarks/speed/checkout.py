"""A copy of an installed engine that can be edited, as a contributor's checkout can. The tests use it too."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from difftest import environments
from difftest.case import Setup


def editable_copy(engine: str, folder: Path) -> tuple[Path, Path]:
    """Create an interpreter that imports the engine from a checkout of symlinks. Return it and the package."""
    python = environments.find(Setup(name=engine, engine=engine), consent=lambda question: False, progress=print).python
    question = f"import importlib.util; print(importlib.util.find_spec('{engine}').origin)"
    package = Path(subprocess.check_output([python, "-c", question], text=True).strip()).parent
    shutil.copytree(package, folder / "checkout" / engine, copy_function=os.symlink)
    subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    (site,) = folder.glob("venv/lib/*/site-packages")
    (site / "editable.pth").write_text(f"{folder / 'checkout'}\nimport site; site.addsitedir('{package.parent}')\n")
    return folder / "venv/bin/python", folder / "checkout" / engine


def edit(file: Path, old: str, new: str) -> None:
    """Replace the first `old` as an editor would, by renaming a new file over it. A link's target is not touched."""
    text = file.read_text()
    if old not in text:
        raise ValueError(f"{file} does not contain {old!r}")
    saved = file.with_name(f".{file.name}.new")
    saved.write_text(text.replace(old, new, 1))
    saved.replace(file)
