"""Write the stand-alone script, and the files that it needs beside it."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import inspect
import pprint
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2

import difftest
from difftest.bisect.repro import is_secret
from difftest.case import Setup, Tiny
from difftest.judge import served
from difftest.registry import spec
from difftest.report.folder import write_text
from difftest.runner.model_arguments import engine_args
from difftest.runner.process.workers import write_entry_points
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.started_engine import launch_for
from difftest.trace.plan import PlannedInput

FILE_NAME, MODEL_FOLDER, PLUGIN_FOLDER = "repro_standalone.py", "repro_model", "repro_cpu_plugin"
OUTPUT = {
    "loaded": "transformers loaded the model.",
    "heading": "Log-probabilities in",
    "diverged": "DIVERGED:",
    "matched": "MATCH:",
}
"""The starts of the lines by which the script reports its progress and its result."""

_LEAST_STEPS = 4
_OF_THIS_MACHINE = ("PYTHONPATH", "PATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@dataclass(frozen=True, kw_only=True)
class Script:
    folder: Path
    text: str
    has_model: bool
    """Whether the checkpoint is in `MODEL_FOLDER`, because difftest built it or cut it."""
    has_plugin: bool

    @property
    def command(self) -> str:
        """The command that runs the script from `folder`, in the engine's environment."""
        return f"PYTHONPATH={PLUGIN_FOLDER} " * self.has_plugin + f"python {FILE_NAME}"


def engine_part(setup: Setup) -> ModuleType | None:
    """Return the engine's `standalone` module, or None if it has none."""
    package = spec(setup.engine).adapter.partition(":")[0].rpartition(".")[0]
    name = f"{package}.standalone"
    return importlib.import_module(name) if package.startswith("difftest.") and importlib.util.find_spec(name) else None


def write(
    folder: Path,
    reference: ReferenceClient,
    setup: Setup,
    planned: PlannedInput,
    *,
    cpu_route: bool,
    redact: Callable[[Any], Any] = lambda value: value,
) -> Script:
    """Write the script that runs `planned` through `setup`. A variable with a secret is left out of it."""
    part, case, plan, launch = engine_part(setup), reference.case, reference.plan, launch_for(reference, setup)
    assert part is not None
    shared: dict[str, Any] = {"dtype": plan.dtype} | ({"trust_remote_code": True} if case.trust_remote_code else {})
    if has_model := isinstance(case.model, Tiny) or case.layers is not None:
        shutil.copytree(reference.checkpoint, folder / MODEL_FOLDER)
    elif reference.revision:
        shared["revision"] = reference.revision
    if cpu_route:
        write_cpu_plugin(folder / PLUGIN_FOLDER, part, part.cpu_environment(launch))
    no_tokenizer = {} if plan.has_tokenizer else {"skip_tokenizer_init": True}
    steps = max(_LEAST_STEPS, len(planned.decode_ids or ()) + 1)
    env = {name: text for name, text in setup.env.items() if name not in _OF_THIS_MACHINE}
    text = _template().render(
        **OUTPUT,
        engine=spec(setup.engine).distribution,
        file_name=FILE_NAME,
        model=f"os.path.join(os.path.dirname(__file__), {MODEL_FOLDER!r})" if has_model else ascii(case.model),
        prompt=planned.ids,
        steps=max(1, min(steps, launch.max_length - len(planned.ids))),
        engine_arguments=redact(shared | no_tokenizer | part.arguments(launch) | _args(setup)),
        # transformers' default attention ignores some settings, such as a soft cap.
        transformers_arguments=redact(shared | {"attn_implementation": "eager"} | _args(case.reference)),
        env={name: text for name, text in env.items() if not is_secret(name, text, redact)},
        auto_class="AutoModelForImageTextToText" if plan.multimodal else "AutoModelForCausalLM",
        run_engine=inspect.getsource(part.run_engine),
        narrow=plan.dtype != "float32",
        ratio=served.RATIO,
        floor=served.FLOOR[plan.dtype],
    )
    write_text(folder / FILE_NAME, text)
    return Script(folder=folder, text=text, has_model=has_model, has_plugin=cpu_route)


def remove(folder: Path) -> None:
    (folder / FILE_NAME).unlink(missing_ok=True)
    for name in (MODEL_FOLDER, PLUGIN_FOLDER):
        shutil.rmtree(folder / name, ignore_errors=True)


def _args(setup: Setup) -> dict[str, Any]:
    return {name: value for name, value in setup.model_dump(mode="json")["args"].items() if name in engine_args(setup)}


def write_cpu_plugin(folder: Path, part: ModuleType, environment: dict[str, str]) -> None:
    """Write a folder that runs the engine on a CPU when it is on PYTHONPATH. It has none of difftest's hooks."""
    source, engine = Path(difftest.__file__).parent, Path(inspect.getfile(part)).parent
    files = {file for package in (source, engine) for file in (package / "cpu").rglob("*.py")}
    entries = (entry for group in part.CPU_ENTRY_POINTS.values() for entry in group.values())
    files |= {Path(inspect.getfile(importlib.import_module(entry.partition(":")[0]))) for entry in entries}
    for file in _with_imports(files, source.parent):
        (copy := folder / file.relative_to(source.parent)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    write_entry_points(folder, part.CPU_ENTRY_POINTS)
    # Python imports this module at startup, so the variables are set before torch and Triton read them.
    write_text(folder / "sitecustomize.py", f"import os\n\nos.environ.update({_literal(environment, 18)})\n")


def _with_imports(files: set[Path], root: Path) -> set[Path]:
    """Return `files` with their packages and all that they import from difftest, directly or not."""
    found: set[Path] = set()
    while files:
        found |= files
        names = {name for file in files for name in _imported(ast.parse(file.read_bytes()))}
        modules = [root.joinpath(*name.split(".")) for name in names if name.startswith("difftest.")]
        packages = {*modules, *(folder for file in files for folder in file.parents if root in folder.parents)}
        paths = [*(path.with_suffix(".py") for path in modules), *(path / "__init__.py" for path in packages)]
        files = {path for path in paths if path.is_file()} - found
    return found


def _imported(node: ast.AST) -> Iterator[str]:
    """Yield the dotted names in the ``from`` imports that can run."""
    if isinstance(node, ast.ImportFrom):
        yield from (str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names))
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from _imported(child)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters["literal"] = _literal
    return environment.from_string(Path(__file__).with_name("script.py.jinja").read_text(encoding="utf-8"))


def _literal(value: Any, column: int) -> str:
    """Return `value` as Python source that starts at `column`."""
    return pprint.pformat(value, width=120 - column, compact=True, sort_dicts=False).replace("\n", "\n" + " " * column)
