"""`difftest run`: its flags."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


def run(
    targets: Annotated[
        list[str],
        typer.Argument(metavar="TARGET", help="A case file, a folder of cases, a checkpoint folder or a hub id."),
    ],
    out: Annotated[
        Path | None, _option("--out", "DIR", "Where report.json and the logs go. Default: reports/TIMESTAMP.")
    ] = None,
    engines: Annotated[
        list[str] | None,
        _option("--engines", "NAME,...", "Engines or set-ups. Default: those of vllm and sglang that are available."),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        _option("--dtype", "DTYPE,...", "float32, bfloat16 or float16, one run each. Default: the checkpoint's."),
    ] = None,
    layers: Annotated[int | None, _option("--layers", "N", "Load only the first N layers, on every side.")] = None,
    tp: Annotated[int | None, _option("--tp", "N", "Tensor-parallel size.")] = None,
    prompt: Annotated[
        list[str] | None, _option("--prompt", "TEXT", "A prompt, in place of the case's inputs. Repeatable.")
    ] = None,
    inputs: Annotated[
        Path | None, _option("--inputs", "FILE", "A JSON Lines file of inputs, in place of the case's.")
    ] = None,
    arg: Annotated[
        list[str] | None, _option("--arg", "ENGINE.KEY=VALUE", "An argument to an engine's constructor. Repeatable.")
    ] = None,
    reference_model: Annotated[
        str | None, _option("--reference-model", "MODEL", "The original that a quantised checkpoint is held against.")
    ] = None,
    revision: Annotated[str | None, _option("--revision", "REF", "A branch, tag or commit on the hub.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the checkpoint.")
    ] = False,
    decode_steps: Annotated[int | None, _option("--decode-steps", "N", "Decode steps per input. Default: 8.")] = None,
    timeout: Annotated[float | None, _option("--timeout", "SECONDS", "Time limit per engine. Default: 900.")] = None,
    install: Annotated[bool, typer.Option("--install", help="Install missing engines without asking.")] = False,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Exit with 3 rather than run on a CPU.")] = False,
) -> None:
    """Compare engines with transformers, and name the first divergence.

    Exit codes: 0 match, 1 diverged or crashed, 2 bad usage, 3 could not test.
    """
    # Imported here, so that --help stays quick.
    from difftest.case import Overrides
    from difftest.cli.batch import run_targets

    overrides = Overrides(
        engines=engines or (),
        dtypes=dtype or (),
        layers=layers,
        tensor_parallel=tp,
        prompts=prompt or (),
        inputs=inputs,
        args=arg or (),
        reference_model=reference_model,
        revision=revision,
        trust_remote_code=trust_remote_code or None,
        decode_steps=decode_steps,
        timeout=timeout,
    )
    raise typer.Exit(int(run_targets(targets, overrides, out, install=install, require_gpu=require_gpu)))
