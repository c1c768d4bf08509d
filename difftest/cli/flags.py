"""The flags and helpers that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from difftest.case import Overrides
    from difftest.runner import RunOptions


def option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


def say(*lines: str) -> None:
    """Print lines with non-printable characters escaped, since they may quote names from untrusted files."""
    from difftest.report.screen import escaped

    for line in lines:
        typer.echo(escaped("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)))


Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="TARGET", help="A case file, a folder of cases, a checkpoint folder or a hub id."),
]
Out = Annotated[Path | None, option("--out", "DIR", "Folder for the results and logs. Default: reports/TIMESTAMP.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Also print every finding, the gaps and the figures.")]
Served = Annotated[bool, typer.Option("--served", help="Also run each engine with its own defaults and no hooks.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Neither reuse stored traces nor store new ones.")]
ShardFlag = Annotated[str | None, option("--shard", "I/N", "Run only the I-th of N equal parts, counting from 1.")]
RayFlag = Annotated[str | None, option("--ray", "ADDRESS", "Run the cases on a Ray cluster: HOST:PORT, or auto.")]


@dataclass(frozen=True)
class CaseFlags:
    """The flags of every command that runs cases. A field named like one of `Overrides` is passed on to it."""

    engines: Annotated[
        list[str] | None,
        option("--engines", "NAME,...", "Engines or setups. Default: whichever of vllm and sglang are available."),
    ] = None
    commands: Annotated[
        list[str] | None,
        option("--command", "LINE", "A vllm serve or SGLang launch line to test. It can replace TARGET. Repeatable."),
    ] = None
    dtypes: Annotated[
        list[str] | None,
        option("--dtype", "DTYPE,...", "float32, bfloat16 or float16, one run each. Default: the checkpoint's."),
    ] = None
    layers: Annotated[int | None, option("--layers", "N", "Load only the first N layers of the model.")] = None
    tensor_parallel: Annotated[int | None, option("--tp", "N", "Tensor-parallel size.")] = None
    pipeline_parallel: Annotated[int | None, option("--pp", "N", "Pipeline stages.")] = None
    expert_parallel: Annotated[int | None, option("--ep", "N", "Ranks that the experts are split over.")] = None
    data_parallel: Annotated[int | None, option("--dp", "N", "Data-parallel replicas.")] = None
    prompts: Annotated[
        list[str] | None, option("--prompt", "TEXT", "A prompt that replaces the case's inputs. Repeatable.")
    ] = None
    inputs: Annotated[
        Path | None,
        option("--inputs", "FILE", "JSON Lines, JSON, CSV, Parquet or text that replaces the case's inputs."),
    ] = None
    column: Annotated[str | None, option("--column", "NAME", "The column of --inputs that holds the input.")] = None
    limit: Annotated[int | None, option("--limit", "N", "Read only the first N rows of --inputs.")] = None
    args: Annotated[
        list[str] | None, option("--arg", "ENGINE.KEY=VALUE", "An argument to an engine's constructor. Repeatable.")
    ] = None
    lora: Annotated[
        list[str] | None, option("--lora", "ADAPTER", "A LoRA adapter's folder or hub id, or tiny. Repeatable.")
    ] = None
    reload: Annotated[
        str | None, option("--reload", "MODEL", "Update the running engine to this checkpoint, and compare with it.")
    ] = None
    reference_model: Annotated[
        str | None, option("--reference-model", "MODEL", "The original to compare a quantised checkpoint with.")
    ] = None
    revision: Annotated[str | None, option("--revision", "REF", "A branch, tag or commit on the hub.")] = None
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the checkpoint.")
    ] = False
    decode_steps: Annotated[int | None, option("--decode-steps", "N", "Decode steps per input. Default: 8.")] = None
    effort: Annotated[
        str | None, option("--effort", "LEVEL", "How wide a workload: quick, standard or deep. Default: standard.")
    ] = None
    timeout: Annotated[float | None, option("--timeout", "SECONDS", "Limit without progress. Default: 900.")] = None
    install: Annotated[bool, typer.Option("--install", help="Install missing engines without asking.")] = False
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Fail rather than run on a CPU.")] = False

    def options(self, **more: Any) -> "RunOptions":
        from difftest.runner import RunOptions

        return RunOptions(install=self.install, require_gpu=self.require_gpu, **more)

    def overrides(self) -> "Overrides":
        # Imported here, so that --help stays quick.
        from difftest.case import Overrides

        # A flag that was not given is None or False, and must not override the case.
        given = {key: value for key, value in vars(self).items() if value is not None and value is not False}
        return Overrides(**{field.name: given[field.name] for field in fields(Overrides) if field.name in given})


def with_case_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Expose the fields of `CaseFlags` to Typer as options, and pass them to `command` as its `flags` argument."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        flags = CaseFlags(**{field.name: given.pop(field.name) for field in fields(CaseFlags)})
        command(flags=flags, **given)

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "flags"]
    parameters = [*own, *inspect.signature(CaseFlags).parameters.values()]
    by_keyword = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    gathered.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered
