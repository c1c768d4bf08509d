"""Turn a recipe into the requirements, constraints and overrides that uv installs."""

import re
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from difftest.environments import catalogue
from difftest.environments.recipe import Recipe
from difftest.environments.uv_process import Uv


def install_arguments(recipe: Recipe, uv: Uv, python: Path, folder: Path) -> list[str]:
    """Return the arguments for `uv pip install`, and write the files that they name to `folder`."""
    compile_ = ["pip", "compile", "--python", str(python), "--no-header", "--no-annotate"]
    given, local = _package_names(recipe, uv, compile_, folder)
    requirements = [package.requirement for package in recipe.packages]
    version = recipe.version or (None if canonicalize_name(recipe.distribution) in given else recipe.default_version)
    if version:
        requirements.append(f"{recipe.distribution}=={version}")
    wanted = str(_write(folder / "requirements.txt", [*requirements, *recipe.companions]))
    # No platform has this name, so uv drops these requirements and any dependency that only they need.
    dropped = [f'{name} ; sys_platform == "never"' for name in recipe.left_out if name not in given]
    # Overrides and constraints are passed as URLs, because uv splits these two options at spaces.
    overrides = ["--overrides", _write(folder / "overrides.txt", dropped).as_uri()] if dropped else []
    pins = _write(folder / "constraints.txt", recipe.pins)
    prereleases = ["--prerelease=allow"] if recipe.gpu and recipe.engine in catalogue.NEEDS_PRERELEASES else []
    # The GPU pins lack some kernel packages, whose own requirements must be able to move the others.
    if recipe.pins and (recipe.gpu or not recipe.is_default):
        # uv keeps the versions in its output file wherever the requirements allow, and moves only the rest.
        resolved = uv.run(*compile_, *overrides, *prereleases, "--output-file", str(pins), wanted)
        _write(pins, re.findall(r"^[\w.-]+==\S+", resolved, re.MULTILINE))
    constraints = ["--constraints", pins.as_uri()] if recipe.pins else []
    # uv would otherwise reuse its build of a folder whose sources, but not whose pyproject.toml, have changed.
    rebuild = [f"--reinstall-package={name}" for name in sorted(local)]
    return ["--requirements", wanted, *overrides, *prereleases, *constraints, *rebuild]


def _package_names(recipe: Recipe, uv: Uv, compile_: list[str], folder: Path) -> tuple[set[str], set[str]]:
    """Return the names of all the user's packages and of the local ones. Only uv can name a folder or a URL."""
    if not recipe.packages:
        return set(), set()
    packages = _write(folder / "packages.txt", (package.requirement for package in recipe.packages))
    found = re.findall(r"^([\w.-]+)( @ file:)?", uv.run(*compile_, "--no-deps", str(packages)), re.MULTILINE)
    return {name for name, _ in found}, {name for name, is_local in found if is_local}


def _write(path: Path, lines: Iterable[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path
