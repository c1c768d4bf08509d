"""The command that an error gives for a missing extra."""

import ast
import shlex
import sys
import tomllib
from pathlib import Path

from difftest.errors import MissingExtra

ROOT = Path(__file__).parents[1]


def test_the_command_installs_into_this_interpreter(monkeypatch):
    def command():
        return shlex.split(str(MissingExtra.of("It needs peft.", "peft>=0.18")).partition("with: ")[2])

    assert command() == [sys.executable, "-m", "pip", "install", "peft>=0.18"]
    monkeypatch.setitem(sys.modules, "pip", None)
    assert command() == ["uv", "pip", "install", "-p", sys.executable, "peft>=0.18"]


def test_every_hint_names_what_an_extra_requires():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    sources = [file.read_text() for file in (ROOT / "difftest").rglob("*.py")]
    hinted = {
        argument.value
        for source in sources
        if "MissingExtra.of" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "MissingExtra.of"
        for argument in node.args[1:]
        if isinstance(argument, ast.Constant)
    }
    assert {"peft>=0.18", "ray>=2.49"} <= hinted <= {each for name in extras.keys() - {"dev"} for each in extras[name]}
    assert not [source for source in sources if "llm-difftest[" in source]
