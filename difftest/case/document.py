"""Parse YAML into plain values and their line numbers, with limits on size, depth and alias expansion."""

import copy
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from difftest.case.place import Keys, Place
from difftest.case.text_file import read_text, shown
from difftest.case.wording import quote
from difftest.case.yaml_checks import (
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    TOO_MANY,
    YamlError,
    check_commas,
    check_size,
    line_of,
)
from difftest.errors import BadUsage

MAX_MIB = 1

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 1e-3 as text, 010 as 8 and 1:30 as 90. Users expect YAML 1.2's numbers.
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*|0x[0-9a-fA-F]+", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TEXT_KEYS = {"model", "revision", "version", "versions", "packages", "python", "patch", "engine", "engines", "name"}
_TEXT_KEYS |= {"prompt", "content", "text", "file", "images", "location", "reason", "tags", "tiny"}
_TEXT_KEYS |= {"command", "url", "audio", "videos"}
_TEXT_KEYS_OF_INPUTS = (["inputs", "column"], ["inputs", "sampling", "stop"])
_JSON_KEYS = (["inputs", "tools"], ["inputs", "chat_template_kwargs"])
"""The parts of an input whose keys are the user's own, so that a "name" or "text" in them may be a number."""


class _Composer(yaml.SafeLoader):
    """A YAML loader that limits the nesting depth, and refuses text that a comma has cut."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise YamlError(line_of(self.peek_event()), TOO_DEEP)
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(node, yaml.ScalarNode):
            node.value = _join_surrogates(node)
        elif isinstance(node, yaml.MappingNode) and not is_alias:
            check_commas(node)
        return node


class Dumper(yaml.SafeDumper):
    """A YAML writer that also quotes the text which `parse_yaml`, unlike PyYAML, would read as a number."""


Dumper.add_implicit_resolver(
    _TAG + "float", re.compile(rf"({_INTEGER.pattern}|{_FLOAT.pattern}|[-+]?\.(?i:inf|nan))$"), list("-+.0123456789")
)


def _join_surrogates(node: yaml.ScalarNode) -> str:
    """Join surrogate pairs in a scalar's text. JSON escapes an emoji as a pair, and PyYAML does not join it."""
    try:
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise YamlError(line_of(node), "an escape from \\ud800 to \\udfff is half a pair. Give both halves.") from None


def _is_text_key(keys: Keys) -> bool:
    """Return whether the value at `keys` is always text: ``version: 0.30`` is not 0.3, ``prompt: no`` not false."""
    names = [key for key in keys if isinstance(key, str)]
    if names[:1] == ["engines"] and len(names) > 1:
        names = names[2:]
    elif names[:1] in (["reference"], ["model"]) and len(names) > 1:
        names = names[1:]
    if not names or names[0] in ("args", "config") or names[:2] in _JSON_KEYS:
        return False
    return names[0] == "env" or names[-1] in _TEXT_KEYS or names in _TEXT_KEYS_OF_INPUTS


def _scalar(node: yaml.ScalarNode, keys: Keys) -> Any:
    text, kind = node.value, node.tag.removeprefix(_TAG)
    if kind == "null":
        return None
    if node.style or _tagged_as_text(node) or _is_text_key(keys) or len(text) > 100:
        return text
    if kind == "bool":
        return text.lower() in ("true", "yes", "on")
    if _INTEGER.fullmatch(text):
        return int(text, 16 if text.startswith("0x") else 10)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if text.lower().lstrip("+-") in (".inf", ".nan") else text


def _tagged_as_text(node: yaml.Node) -> bool:
    return "!!str" in (node.start_mark.buffer or "")[node.start_mark.index : node.end_mark.index]


class _Builder:
    """A converter from YAML nodes to plain values, which records the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[Keys, int] = {}
        self.count = 0

    def build(self, node: yaml.Node, keys: Keys = ()) -> Any:
        self._check_node(node, len(keys))
        self.lines.setdefault(keys, line_of(node))
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node, keys)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*keys, index)) for index, item in enumerate(node.value)]
        entries = self._entries(node, len(keys))
        self.lines.update({(*keys, name): line_of(key) for name, (key, _) in entries.items()})
        return {name: self.build(value, (*keys, name)) for name, (_, value) in entries.items()}

    def _check_node(self, node: yaml.Node, depth: int) -> None:
        self.count += 1
        if self.count > MAX_VALUES:
            raise YamlError(line_of(node), TOO_MANY)
        if depth > MAX_DEPTH:
            raise YamlError(line_of(node), f"aliases nest deeper than the limit of {MAX_DEPTH} levels.")
        plain = ("null", "bool", "int", "float", "str", "seq", "map", "timestamp", "value", "merge")
        if node.tag.removeprefix(_TAG) not in plain:
            raise YamlError(line_of(node), f'a case takes no YAML tag. Quote text that starts with "!": {node.tag}')

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Return a mapping's key and value nodes by name, with ``<<`` merges applied."""
        if not isinstance(node, yaml.MappingNode):
            raise YamlError(line_of(node), '"<<" merges only mappings.')
        explicit: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._check_node(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                raise YamlError(line_of(key), 'a key must be text. Quote a value that starts with "{" or "[".')
            if key.tag == _TAG + "merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._check_node(source, depth + 1)
                    for name, entry in self._entries(source, depth + 1).items():
                        merged.setdefault(name, entry)
            elif key.value in explicit:
                first = line_of(explicit[key.value][0])
                raise YamlError(line_of(key), f"duplicate key {quote(key.value)}, also on line {first}. Keep one.")
            else:
                explicit[key.value] = key, value
        return merged | explicit


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> YamlError:
    # PyYAML's own message quotes the line, which may contain a secret.
    mark = error.problem_mark or error.context_mark
    assert mark is not None
    if text[mark.index : mark.index + 1] == "\t":
        return YamlError(mark.line + 1, "found a tab, which YAML does not allow here. Use spaces.")
    lines = enumerate(text.split("\n")[: mark.line + 1], start=1)
    if number := next((n for n, line in lines if re.match(r" *(-|[\w.-]+:)?\xa0", line)), None):
        return YamlError(number, "found a no-break space, often pasted from a web page. Use a plain space.")
    if error.context and error.context_mark and error.context_mark.line != mark.line:
        problem = f"{error.context} (line {error.context_mark.line + 1}), {error.problem}"
    else:
        problem = str(error.problem)
    return YamlError(mark.line + 1, f'not valid YAML: {problem}. Check indentation, and quote text with ": " or "*".')


def _only_document(text: str) -> yaml.Node | None:
    check_size(text)
    try:
        nodes = [node for node in yaml.compose_all(text, _Composer) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    if len(nodes) > 1:
        raise YamlError(line_of(nodes[1]), "a second YAML document. Put each case in a separate file.")
    return nodes[0] if nodes else None


def parse_yaml(text: str, origin: str) -> tuple[Any, dict[Keys, int]]:
    """Return the value in `text`, and the line number of each key path. `origin` names the source in errors."""
    builder = _Builder()
    try:
        node = _only_document(text)
        return None if node is None else builder.build(node), builder.lines
    except YamlError as error:
        raise BadUsage(f"{origin}:{error.line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        code = f"{error.character:04X}"
        raise BadUsage(f'{origin}:{line}: the character U+{code} must be written "\\u{code}", in quotes.') from None
    except (ValueError, OverflowError) as error:
        raise BadUsage(f"{origin}: not valid YAML: {error}.") from None


_parsed = lru_cache(maxsize=16)(parse_yaml)
"""A cache, because every case rereads its defaults. It is keyed by the text, so it never hides an edit."""


def read_document(path: Path) -> tuple[Any, Place]:
    """Return the value in the YAML file at `path`, and the `Place` of its root."""
    origin = shown(path)
    value, lines = _parsed(read_text(path, MAX_MIB), origin)
    return copy.deepcopy(value), Place(origin, path.parent.resolve(), {(): 1} | lines)
