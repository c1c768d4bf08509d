"""Module paths that are written in strings. No linter follows them, and some fail silently once a module moves."""

import ast
import re
from pathlib import Path

import pytest

import difftest

PACKAGE = Path(difftest.__file__).parent
PATH = re.compile(r"difftest(\.\w+)+(:\w+)?")
NOT_MODULES = {"difftest.yaml", "difftest.yml", "difftest.schema.json"}


def module_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def strings_in(file):
    """Yield each string constant, and each f-string that starts with the module's own `__name__`."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.JoinedStr):
            yield ast.unparse(node)[2:-1].replace("{__name__}", module_of(file))


FILES = {module_of(file): file for file in PACKAGE.rglob("*.py")}
WRITTEN = sorted({text for file in FILES.values() for text in strings_in(file) if PATH.fullmatch(text)} - NOT_MODULES)


def test_the_search_finds_each_kind_of_path():
    assert {
        "difftest.worker",
        "difftest.reference.jobs",
        "difftest.engines.vllm.adapter:VllmAdapter",
        "difftest.engines.vllm.cpu.platform.CpuRoutePlatform",
    } <= set(WRITTEN)


@pytest.mark.parametrize("path", WRITTEN)
def test_a_written_path_exists(path):
    """The source is read and not imported, since some of these modules import an engine."""
    if path not in FILES:
        module, name = re.fullmatch(r"(.*)[.:](\w+)", path).groups()
        assert name in {getattr(node, "name", None) for node in ast.parse(FILES[module].read_bytes()).body}
