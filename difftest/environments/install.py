"""Install a recipe into the cache atomically, one process at a time, after checking disk space and consent."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from difftest.environments import add_ons, catalogue, store
from difftest.environments.cache import cache_dir, unwritable
from difftest.environments.interpreter import installed_version
from difftest.environments.recipe import Recipe
from difftest.environments.resolve import install_arguments
from difftest.environments.uv_process import Uv, uv_cache_dir
from difftest.errors import CouldNotTest

GIGABYTE = 10**9


def install(recipe: Recipe, *, consent: Callable[[str], bool], progress: Callable[[str], None]) -> store.Environment:
    """Return the recipe's environment, installing it first if necessary."""
    if environment := store.finished(recipe.name):
        return environment
    check_disk(recipe)
    # Ask before taking the lock, so that an unanswered prompt does not block other runs.
    agreed = consent(f"Install {_describe(recipe)}?")
    if not agreed and not store.folder(recipe.name).exists():
        raise _not_installed(recipe)
    with store.lock(recipe.name, progress):
        if environment := store.finished(recipe.name):
            return environment
        if not agreed:
            raise _not_installed(recipe)
        try:
            return _build(recipe, progress)
        except OSError as error:
            raise unwritable(error) from error
        finally:
            if not store.finished(recipe.name):
                shutil.rmtree(store.folder(recipe.name), ignore_errors=True)


def _describe(recipe: Recipe) -> str:
    size = f"about {recipe.gigabytes} GB" if recipe.gigabytes else "size unknown; with torch, several GB"
    flavour = ", without its GPU kernels" if recipe.left_out else ""
    return f"{recipe} ({size}{flavour}) into {store.folder(recipe.name)}"


def _not_installed(recipe: Recipe) -> CouldNotTest:
    wanted = recipe.engine if recipe.is_default else f"{recipe.engine}=={recipe.version}"
    command = "" if recipe.packages else f', or run "difftest engines install {wanted}"'
    own = f" To use your own, set {catalogue.variable(recipe.engine)} to its Python." if recipe.is_default else ""
    size = f" (about {recipe.gigabytes} GB)" if recipe.gigabytes else ""
    return CouldNotTest(f"{recipe} is not installed. To install it{size}, pass --install{command}.{own}")


def check_disk(recipe: Recipe) -> None:
    """Check both caches for space: packages are unpacked in uv's, then linked, or copied across disks."""
    needed = recipe.gigabytes or 1
    for place, variable in ((cache_dir(), "DIFFTEST_CACHE_DIR"), (uv_cache_dir(), "UV_CACHE_DIR")):
        if place is None:
            continue
        try:
            free = shutil.disk_usage(next(path for path in (place, *place.parents) if path.exists())).free
        except OSError as error:
            raise CouldNotTest(f"Cannot use {place}: {error.strerror}. Set {variable} to another folder.") from error
        if free < needed * GIGABYTE:
            raise CouldNotTest(
                f"Installing {recipe} needs about {needed} GB, and {place} has {free / GIGABYTE:.1f} GB free. "
                f'Make room ("difftest engines" lists what can be removed), or set {variable} to a larger disk.'
            )


def _build(recipe: Recipe, progress: Callable[[str], None]) -> store.Environment:
    progress(f"Installing {_describe(recipe)}")
    home = store.folder(recipe.name)
    (home / store.RECEIPT).unlink(missing_ok=True)
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True, exist_ok=True)
    # A unique folder per install: the uv of a killed run can outlive it and keep writing to the old folder.
    venv = Path(tempfile.mkdtemp(prefix="venv-", dir=home))
    venv.chmod(home.stat().st_mode)
    python = venv / "bin" / "python"
    uv = Uv(str(recipe), cache_dir() / "logs" / f"{recipe.name}.log", progress)
    base = sys.executable if recipe.python == sys.version_info[:2] else "{}.{}".format(*recipe.python)
    uv.run("venv", "--no-project", "--python", base, str(venv))
    try:
        arguments = install_arguments(recipe, uv, python, venv)
        uv.run("pip", "install", "--python", str(python), "--compile-bytecode", *arguments)
    except CouldNotTest as error:
        if recipe.gpu and (image := catalogue.IMAGES.get(recipe.engine)):
            raise CouldNotTest(
                f"{error}\nIf your package index lacks its GPU kernels, use the makers' Docker image, {image}: "
                "difftest runs the engine that it finds there. docs/docker.md has the commands."
            ) from error
        raise
    version = installed_version(python, recipe.distribution, pythonpath="")
    if not version:
        raise CouldNotTest(f'Installing {recipe} did not provide {recipe.distribution}. Add it to "packages".')
    add_ons.install(recipe.engine, python, progress)
    environment = store.finish(recipe, python, version)
    progress(f"Installed {recipe.distribution} {version}")
    return environment
