"""Build uv's environment. uv ignores pip's settings, which are often the only place where the index is configured."""

import configparser
import os
import sys
import tomllib
from pathlib import Path
from urllib.parse import unquote, urlsplit

from difftest.errors import CouldNotTest

# Each would change what is installed, or where, without changing the environment's name.
_IGNORED_VARIABLES = (
    *("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_RESOLUTION", "UV_TORCH_BACKEND", "UV_NO_DEPS"),
    *("UV_PROJECT", "UV_WORKING_DIR", "UV_WORKING_DIRECTORY", "UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_MANAGED_PYTHON"),
    *("UV_PYTHON_PREFERENCE", "UV_REQUIRE_HASHES", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PYTHONPYCACHEPREFIX"),
)
# These may be relative paths, and uv runs in a different directory.
_PATHS = ("UV_CACHE_DIR", "UV_CONFIG_FILE", "SSL_CERT_FILE", "SSL_CLIENT_CERT")
# pip trusts the system's certificates by default, and uv does not. Older uv releases use the second name.
_SYSTEM_CERTS = ("UV_SYSTEM_CERTS", "UV_NATIVE_TLS")
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL")
_INDEX_KEYS = {"index", "index-url", "extra-index-url", "no-index"}


def hub_offline() -> bool:
    return _is_true(os.environ.get("HF_HUB_OFFLINE", ""))


def uv_environment() -> dict[str, str]:
    pip = _pip_settings()
    from_pip = _connection(pip) | ({} if _uv_has_an_index() else _indexes(pip))
    env = {name: value for name, value in from_pip.items() if value}
    env |= {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES}
    env |= {name: str(Path(env[name]).absolute()) for name in _PATHS if env.get(name)}
    if env.get("UV_FIND_LINKS"):
        env["UV_FIND_LINKS"] = ",".join(map(_location, env["UV_FIND_LINKS"].split(",")))
    if hub_offline():
        env["UV_OFFLINE"] = "1"
    return env


def index_arguments() -> list[str]:
    """Return ``--no-index`` if pip is configured with it. It is the only pip setting with no uv variable."""
    return ["--no-index"] if _is_true(_pip_settings().get("no-index", "")) and not _uv_has_an_index() else []


def _connection(pip: dict[str, str]) -> dict[str, str]:
    bundle = pip.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE", "")
    timeout = pip.get("timeout") or pip.get("default-timeout", "")
    return {
        "SSL_CERT_DIR" if bundle and Path(bundle).is_dir() else "SSL_CERT_FILE": os.path.expanduser(bundle),  # noqa: PTH111
        "SSL_CLIENT_CERT": pip.get("client-cert", ""),
        **dict.fromkeys(_SYSTEM_CERTS, "" if bundle or os.environ.keys() & _SYSTEM_CERTS else "1"),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
        "UV_HTTP_TIMEOUT": timeout if timeout.isdecimal() else "",
        "HTTP_PROXY": pip.get("proxy", ""),
        "HTTPS_PROXY": pip.get("proxy", ""),
    }


def _indexes(pip: dict[str, str]) -> dict[str, str]:
    # pip skips a local path that does not exist, whereas uv fails.
    extra, links = (
        [_location(place) for place in pip.get(key, "").split() if _may_exist(place)]
        for key in ("extra-index-url", "find-links")
    )
    return {
        "UV_DEFAULT_INDEX": _location(pip.get("index-url", "")),
        "UV_INDEX": " ".join(extra),
        "UV_INDEX_STRATEGY": "unsafe-best-match" if extra else "",  # like pip: the best version on any index
        "UV_FIND_LINKS": ",".join(links),
    }


def _location(place: str) -> str:
    return place if not place or "://" in place else Path(os.path.expanduser(place)).absolute().as_uri()  # noqa: PTH111


def _may_exist(place: str) -> bool:
    url = urlsplit(_location(place))
    return url.scheme != "file" or Path(unquote(url.path)).exists()


def _pip_settings() -> dict[str, str]:
    """Read pip's config files and variables in pip's order. An environment made by uv has no pip to query."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    files = [Path(folder, "pip", "pip.conf") for folder in _system_config_folders()] + [Path("/etc/pip.conf")]
    if not (chosen and Path(chosen).exists()):
        files += [Path.home() / ".pip" / "pip.conf", _user_config_folder() / "pip" / "pip.conf"]
    files += [Path(sys.prefix, "pip.conf"), *([Path(chosen)] if chosen else [])]
    parser = configparser.RawConfigParser(strict=False)
    for file in [] if chosen == os.devnull else files:
        try:
            parser.read(file)
        except (configparser.Error, UnicodeDecodeError) as error:
            raise CouldNotTest(f"{file}: cannot read pip's settings ({type(error).__name__}). Correct it.") from error
    pairs = [pair for section in ("global", "install") if parser.has_section(section) for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-").removeprefix("--"): value.strip() for key, value in pairs if value}


def _uv_has_an_index() -> bool:
    if any(os.environ.get(name) for name in _INDEX_VARIABLES):
        return True
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return _names_an_index(Path(chosen))
    folders = [_user_config_folder(), *_system_config_folders(), Path("/etc")]
    ignored = _is_true(os.environ.get("UV_NO_CONFIG", ""))
    return not ignored and any(_names_an_index(folder / "uv" / "uv.toml") for folder in folders)


def _names_an_index(file: Path) -> bool:
    try:
        settings = tomllib.loads(file.read_text())
    except (OSError, ValueError):
        return False  # uv reports its own broken file
    return bool(_INDEX_KEYS & {*settings, *settings.get("pip", ())})


def _user_config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _system_config_folders() -> list[Path]:
    return [Path(folder) for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)]


def _is_true(value: str) -> bool:
    return value.lower() in {"1", "on", "yes", "true"}
