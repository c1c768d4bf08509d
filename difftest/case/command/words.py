"""Split a pasted line into words as a POSIX shell would, and refuse the syntax that needs a real one."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from difftest.case.place import Place
from difftest.case.wording import quote

_PIECE = re.compile(
    r"""
      (?P<joined>\\[ \t]*\n(?:[ \t]*>[ ](?=\s*-))?)  # a terminal shows "> " before a continued line
    | (?P<end>\n|;|&&)
    | (?P<space>[^\S\n]+)
    | (?P<operator>\|[|&]?|&>>?|>&\d|>>?|[&<()])
    | '(?P<single>[^']*)'
    | "(?P<double>(?:[^"\\]|\\.)*)"
    | \\(?P<escaped>.)
    | (?P<bare>(?:\$\{[^}]*\}|\$\(|[^\s\\'";&|<>()])+)
    """,
    re.VERBOSE | re.DOTALL,
)
_EXPANSION = re.compile(
    r"\\(?P<escaped>[$`\"\\\n])|\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)(?::?-(?P<default>[^}$`]*))?\}"
    r"|(?P<other>`|\$[({\d@*#?!$])"
)
_DECORATION = re.compile(r"^[ \t]*(```\w*[ \t]*$|\$[ \t]+)", re.MULTILINE)
_TYPOGRAPHIC = re.compile("^[\u2013\u2014\u2212]|(^|=)[\u2018\u2019\u201c\u201d]")


@dataclass
class Word:
    text: str = ""
    typed: str = ""
    """The word as it was written, with its quotes and variables."""
    unset: str | None = None
    """A variable in it that has no value. That matters only if the word is used."""
    operator: bool = False


def statements(line: str, variables: Mapping[str, str], place: Place) -> Iterator[list[Word]]:
    """Yield the words of each statement. The caller may add to `variables` between two of them, as `export` does."""
    text = _DECORATION.sub("", re.sub(r"\r\n?", "\n", line.replace("\ufeff", "").replace("\u200b", ""))) + "\n"
    if "\0" in text:
        raise place.invalid("a command cannot contain a NUL character.")
    if re.search(r"\s[`^][ \t]*$", text, re.MULTILINE):
        raise place.invalid("a line ends in ` or ^, as in a Windows shell. Continue lines with \\ instead.")
    words: list[Word] = []
    word, at = Word(), 0
    while at < len(text):
        if not word.typed and text[at] == "#":
            at = text.index("\n", at)
        if (piece := _PIECE.match(text, at)) is None:
            raise place.invalid(f"a {text[at]} is never closed. Check the quotes.")
        kind, at = piece.lastgroup, piece.end()
        # YAML folds a continued line into a backslash and a space.
        if kind == "escaped" and piece[kind].isspace() and (not word.typed or re.match(r"\s*--", text[at:])):
            kind = "space"
        if kind in ("end", "space", "operator"):
            descriptor = piece[0].startswith(">") and word.typed.isdecimal()
            words += [word] if word.typed and not descriptor else []
            words += [Word(piece[0], piece[0], operator=True)] if kind == "operator" else []
            word = Word()
            # No program's name starts with a dash, so such a line goes on with the one before it.
            if kind == "end" and words and not re.match(r"(\s|#.*\n)*-", text[at:]):
                yield words
                words = []
        elif kind != "joined":
            _extend(word, str(kind), piece, variables, place)
    if words := words + [word] * bool(word.typed):
        yield words


def _extend(word: Word, kind: str, piece: re.Match[str], variables: Mapping[str, str], place: Place) -> None:
    def expanded(found: re.Match[str]) -> str:
        if found["other"]:
            raise place.invalid(f"{quote(found['other'])} needs a shell, and difftest runs none. Write out its result.")
        if found["escaped"]:
            return found["escaped"].strip("\n")
        name = found["name"] or found["braced"]
        value = variables.get(name) or (variables.get(name) if found["default"] is None else found["default"])
        word.unset = word.unset or (name if value is None else None)
        return value or ""

    if kind == "bare" and (typographic := _TYPOGRAPHIC.search(piece[kind])):
        raise place.invalid(f"found {typographic[0][-1]}, as a word processor writes it. Use plain quotes and dashes.")
    word.text += _EXPANSION.sub(expanded, piece[kind]) if kind in ("bare", "double") else piece[kind]
    word.typed += piece[0]
