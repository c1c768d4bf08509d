"""Spell a command on one line that survives being printed and pasted into bash or zsh."""

import shlex
from collections.abc import Iterable

from difftest.report.screen import escaped

_NAMED = {"\n": r"\n", "\t": r"\t", "\\": "\\\\"}
_ALWAYS_ESCAPED = "'#!"
"""A quote would end the word, "#" can be part of a command to a CI runner, and "!" can start a history expansion."""


def join(words: Iterable[str], *, unicode: bool = True) -> str:
    """Quote each word. One that printing would alter is written with escapes, as in ``$'two\\nlines'``."""
    return " ".join(_quote(word, unicode) for word in words)


def _quote(word: str, unicode: bool) -> str:
    def printable(text: str) -> bool:
        return text.isprintable() and (unicode or text.isascii())

    def spell(character: str) -> str:
        if character in _NAMED:
            return _NAMED[character]
        if printable(character) and character not in _ALWAYS_ESCAPED:
            return character
        # Bytes, because bash reads \u escapes only in a UTF-8 locale. An undecodable argument holds lone surrogates.
        errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "surrogatepass"
        return "".join(f"\\x{byte:02x}" for byte in character.encode(errors=errors))

    quoted = shlex.quote(word)
    quoted = f"'{word}'" if quoted.startswith("=") else quoted  # zsh replaces "=name" with the path of that command
    return quoted if printable(word) and escaped(f"_{quoted}") == f"_{quoted}" else f"$'{''.join(map(spell, word))}'"
