"""The implementation of `difftest engines` and its subcommands."""

from collections.abc import Callable, Iterator, Sequence

from packaging.version import InvalidVersion, Version

from difftest.case import Setup
from difftest.case.wording import unknown
from difftest.environments import add_ons, catalogue, checks, lookup, store
from difftest.environments.cache import cache_dir
from difftest.environments.install import install
from difftest.errors import BadUsage, CouldNotTest
from difftest.registry import known_engines


def listing() -> Iterator[str]:
    """Yield the lines that `difftest engines` prints."""
    yield "A case that names no environment uses:"
    yield from _aligned([_default_row(engine) for engine in sorted(set(known_engines().values()))])
    stored = store.stored()
    yield ""
    yield f"Installed in {cache_dir()}:{'' if stored else ' nothing'}"
    yield from _aligned([_stored_row(item) for item in stored])


def install_named(names: Sequence[str], progress: Callable[[str], None]) -> None:
    setups = [Setup(name=engine, engine=engine, version=version) for engine, version in map(_read_name, names)]
    recipes = [lookup.recipe_of(setup) for setup in setups]
    for setup in setups:
        checks.require(setup)
    for recipe in recipes:
        environment = install(recipe, consent=lambda _: True, progress=progress)
        with store.lock(recipe.name, progress):
            add_ons.install(recipe.engine, environment.python, progress)
        progress(f"{recipe} is ready: {environment.python}")


def remove_named(names: Sequence[str], progress: Callable[[str], None]) -> None:
    # An engine's environments can remain after the plugin that registered it is uninstalled.
    left_behind = [item.engine for item in store.stored()]
    for name, (engine, version) in [(name, _read_name(name, left_behind)) for name in names]:
        matches = [item for item in store.stored() if item.engine == engine and _is_version(item.version, version)]
        for item in matches:
            store.remove(item.name, progress)
            progress(f"Removed {store.folder(item.name)}")
        if not matches:
            progress(f"difftest's cache has no {name}.")


def _read_name(name: str, also: Sequence[str] = ()) -> tuple[str, str | None]:
    """Parse ``engine`` or ``engine==version``. `also` lists engines to accept besides the registered ones."""
    word, pinned, version = (part.strip() for part in name.partition("=="))
    engines = {engine.lower(): engine for engine in also} | known_engines()
    if word.lower() not in engines:
        raise BadUsage(f"{unknown('engine', word, engines)} Write one release as vllm==0.34.0.")
    try:
        return engines[word.lower()], str(Version(version)) if pinned else None
    except InvalidVersion as error:
        raise BadUsage(f"{name!r}: {version!r} is not a version. Write one release as vllm==0.34.0.") from error


def _is_version(found: str | None, wanted: str | None) -> bool:
    if found is None or wanted is None:
        return wanted is None
    try:
        return Version(wanted) in (Version(found), Version(Version(found).public))
    except InvalidVersion:
        return False


def _default_row(engine: str) -> tuple[str, str, str]:
    setup = Setup(name=engine, engine=engine)
    if not lookup.available(setup):
        wanted = engine if catalogue.default_version(engine) else f"{engine}==VERSION"
        return engine, "-", f'not installed: run "difftest engines install {wanted}"'
    try:
        interpreter = lookup.find(setup, consent=lambda _: False, progress=lambda _: None)
        version = lookup.version_in(interpreter, setup)
    except CouldNotTest as error:
        return engine, "-", str(error)
    return engine, version or "-", f"{interpreter.python} ({interpreter.origin})"


def _stored_row(item: store.Stored) -> tuple[str, str, str]:
    environment = item.environment
    if environment is None:
        return item.engine, item.version or "-", f"unfinished or broken: {store.folder(item.name)}"
    packages = f", with {', '.join(environment.packages)}" if environment.packages else ""
    return item.engine, environment.version, f"{environment.python} ({'GPU' if environment.gpu else 'CPU'}{packages})"


def _aligned(rows: Sequence[tuple[str, str, str]]) -> Iterator[str]:
    for engine, version, rest in rows:
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        yield f"  {engine:<{widths[0]}}  {version:<{widths[1]}}  {rest}"
