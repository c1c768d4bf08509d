"""Refuse YAML that is too large to parse quickly, or that parses to something its author did not mean."""

import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

import yaml

from difftest.case.wording import quote

MAX_DEPTH = 32
MAX_VALUES = 200_000
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels."
TOO_MANY = f"more than the limit of {MAX_VALUES} values, with aliases expanded."

_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PROSE_KEYS = ("content", "text", "prompt", "description", "reason")


class YamlError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        self.line, self.problem = line, problem


def line_of(node: Any) -> int:
    return node.start_mark.line + 1


def check_size(text: str) -> None:
    """Count the values with libyaml, which is many times faster than the parser that then reads them.

    A syntax error is left for that parser to report.
    """
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    # libyaml stops at an escaped surrogate, which is how JSON writes an emoji.
    events = yaml.parse(re.sub(r"\\u[dD]", r"\\u0", text), _FAST_LOADER)
    with suppress(yaml.YAMLError):
        for event in events:
            if isinstance(event, yaml.ScalarEvent):
                count += 1
            elif isinstance(event, yaml.AliasEvent):
                count += sizes.get(event.anchor, 1)
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, count))
                count += 1
                if len(opened) > MAX_DEPTH:
                    raise YamlError(line_of(event), TOO_DEEP)
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = count - before
            if count > MAX_VALUES:
                raise YamlError(line_of(event), TOO_MANY)


def check_commas(node: yaml.MappingNode) -> None:
    """Refuse unquoted text in ``{ }`` that a comma has cut. YAML reads the rest of the text as another key."""
    for (key, value), (rest, after) in pairwise(node.value if node.flow_style else ()):
        if not (isinstance(key, yaml.ScalarNode) and _is_unquoted(value) and isinstance(rest, yaml.ScalarNode)):
            continue
        if value.tag.endswith(":null"):  # as in {vllm: null, sglang}
            continue
        has_colon = after.value != "" or ":" in (rest.end_mark.buffer or "")[rest.end_mark.index : after.end_mark.index]
        # The rest may have a colon of its own, as in {content: Hello, translate this: Hallo}. A single word before it
        # cannot be told from a key, since a message may have any key that its template reads.
        is_key = key.value not in _PROSE_KEYS or not _is_unquoted(rest) or len(rest.value.split()) == 1
        if not (has_colon and is_key):
            problem = f"the value of {quote(key.value)} is cut at a comma, because it is inside {{ }}."
            raise YamlError(line_of(value), f"{problem} Put the whole value in quotes.")


def _is_unquoted(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style
