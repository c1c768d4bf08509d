"""Write a checkpoint as an engine's arguments redefine it, with links to the files that they leave alone."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from difftest.checkpoint.folder import CONFIG, listing, read_json, side_files, write_json
from difftest.errors import CouldNotTest

_TOKENIZER_FILE = re.compile(
    r"tokenizer.*|vocab.*|merges\.txt|(special_tokens_map|added_tokens|tekken)\.json|.*\.(model|tiktoken)"
    r"|chat_template\.jinja|additional_chat_templates/.*"
)
_TEMPLATE_FILE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
_ROTARY = ("rope_parameters", "rope_scaling")


@dataclass(frozen=True, kw_only=True)
class Overlay:
    config: dict[str, Any] = field(default_factory=dict)
    """Keys that replace those of config.json."""
    config_from: str | None = None
    tokenizer: str | None = None
    """A folder or a hub id, as is `config_from`."""
    tokenizer_revision: str | None = None
    chat_template: str | None = None
    """The template's text."""
    image_settings: dict[str, Any] = field(default_factory=dict)

    def write(self, checkpoint: Path, out: Path) -> Path:
        """Return the folder of the redefined checkpoint: `out`, or `checkpoint` if nothing changes."""
        if self == Overlay():
            return checkpoint
        links = {name: checkpoint / name for name in listing(checkpoint)}
        if self.tokenizer:
            folder = small_files(self.tokenizer, self.tokenizer_revision)
            links = {name: path for name, path in links.items() if not _TOKENIZER_FILE.fullmatch(name)}
            links |= {name: folder / name for name in listing(folder) if _TOKENIZER_FILE.fullmatch(name)}
        if self.config_from:
            links[CONFIG] = small_files(self.config_from) / CONFIG
        edited = self._edited(links)
        for name, path in links.items():
            if name not in edited and not (self.chat_template and _TEMPLATE_FILE.fullmatch(name)):
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (out / name).symlink_to(path.resolve())
        for name, content in edited.items():
            write_json(out / name, content)
        if self.chat_template:
            (out / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
        return out

    def _edited(self, files: dict[str, Path]) -> dict[str, Any]:
        def read(name: str) -> dict[str, Any]:
            try:
                return read_json(files[name])
            except ValueError as error:
                raise CouldNotTest(f"{files[name]} {error}.") from None

        edited = {CONFIG: overridden(read(CONFIG), self.config)} if self.config and CONFIG in files else {}
        for name in {"preprocessor_config.json", "processor_config.json"} & files.keys() if self.image_settings else ():
            content = edited[name] = read(name)
            content.get("image_processor", content if name.startswith("pre") else {}).update(self.image_settings)
        return edited


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with `overrides` as a user means them, however the config spells its rotary keys."""
    result = dict(config)
    rotary = next((key for key in _ROTARY if isinstance(config.get(key), dict)), None)
    for key, value in overrides.items():
        if key in _ROTARY and isinstance(value, dict):
            kind = {"rope_type": value["type"]} if "type" in value else {}
            result[rotary or key] = overridden(result.get(rotary or key) or {}, kind | value)
        elif key in _ROTARY and rotary:
            kept = {name: item for name, item in result[rotary].items() if name == "rope_theta"}
            result[rotary] = kept | {"rope_type": "default"}
        elif isinstance(value, dict) and isinstance(config.get(key), dict):
            result[key] = overridden(config[key], value)
        else:
            result[key] = value
            if rotary and key in ("rope_theta", "partial_rotary_factor") and key in result[rotary]:
                result[rotary] = result[rotary] | {key: value}
    return result


def small_files(model: str, revision: str | None = None) -> Path:
    """Return a folder, or download everything but the weights of a hub id."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.absolute()
    if model.startswith((".", "/", "~")):
        raise CouldNotTest(f"{model}: no such folder.")
    from difftest.checkpoint import hub

    try:
        repository = hub.repository(model, revision)
        return repository.download(side_files(repository.files))
    except hub.Unreachable:
        if cached := hub.cached(model, revision):
            return cached
        raise
