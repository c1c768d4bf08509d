"""Read a setup's `command` or `url`, and the flag --command."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import urlsplit

from difftest.case.command.line import read_line
from difftest.case.model import Setup
from difftest.case.place import Place
from difftest.case.wording import quote
from difftest.registry import KEY_VARIABLE, known_engines

URL_ENGINE = "openai"
"""The engine of a `url` whose setup names none."""
_NOT_WITH_URL = ("command", "python", "version", "packages", "patch")


def with_command(name: str, body: dict[str, Any], base: Setup | None, place: Place) -> tuple[str, dict[str, Any]]:
    """Return the engine of a setup that has a command, and its keys with those that the line implies."""
    line = read_line(body["command"], place / "command")
    named = base.engine if base else known_engines().get(str(body.get("engine", name)).lower(), body.get("engine"))
    if named not in (None, line.engine):
        raise (place / "command").invalid(f"this line starts {line.engine}, and the setup is one of {named}.")
    implied: dict[str, Any] = {"command": line.command}
    if isinstance(env := body.get("env", {}), dict):
        implied["env"] = line.env | env
    if line.python and not body.keys() & {"python", "version", "packages"}:
        implied["python"] = line.python
    return line.engine, body | implied


def with_url(body: dict[str, Any], place: Place) -> dict[str, Any]:
    """Return the keys of a setup that has a url, which is made the base that OpenAI's clients take."""
    for key in (key for key in _NOT_WITH_URL if key in body):
        raise (place / key).error(f'"url" is a server that already runs, so {quote(key)} cannot apply. Keep one.')
    if isinstance(args := body.get("args", {}), dict) and args.keys() - {"model"}:
        raise (place / "args").invalid('with "url", the only argument is "model": the name that the server uses.')
    text = str(body["url"]).strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and text.isprintable()
    except ValueError:
        valid = False
    # The text is not quoted, since it may hold a key.
    if not valid or " " in text:
        raise (place / "url").invalid('expected the address of an OpenAI API, such as "http://127.0.0.1:8000/v1".')
    if url.username or url.password or url.query:
        raise (place / "url").invalid(f"this must not hold a key or a query. Give the key as {KEY_VARIABLE}.")
    path = url.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/models")
    return body | {"url": f"{url.scheme}://{url.netloc}{path or '/v1'}"}


def flag_setups(lines: Sequence[str], place: Place) -> dict[str, dict[str, str]]:
    """Return the lines of --command as the key `engines` would give them. Each is named after its engine."""
    counts: Counter[str] = Counter()
    setups = {}
    for text in lines:
        counts[engine := read_line(text, place).engine] += 1
        setups[engine if counts[engine] == 1 else f"{engine}-{counts[engine]}"] = {"command": text}
    return setups


def model_of(setups: Iterable[Setup], given: object, place: Place) -> str | None:
    """Return the model that the setups' commands name. They must agree, also with a `given` one."""
    models = {setup.command.model: setup.name for setup in setups if setup.command and setup.command.model}
    for model, name in models.items():
        if model != (other := given or next(iter(models))):
            problem = f"the command of {name} serves {quote(model)}, and the case's model is another"
            shown = f": {quote(other)}" if isinstance(other, str) else ""
            raise place.error(f"{problem}{shown}. Name one model, or leave it out of the command.")
    return next(iter(models), None)
