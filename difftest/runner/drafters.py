"""Find or build the drafter of a setup that speculates, and add it to the launch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from difftest.case import Setup
from difftest.case.speculation import speculation_of
from difftest.checkpoint.files import headers, local_folder, read_config
from difftest.checkpoint.layers import DRAFT, layer_count, text_layers, text_section
from difftest.errors import BadUsage, CouldNotTest
from difftest.runner.reference_client import ReferenceClient
from difftest.trace.capture import Launch

_BUILD = "difftest.checkpoint.tiny.drafters:build"
_SMALL_BYTES = 200 << 20
"""The largest checkpoint for which a drafter is built."""


def with_speculation(launch: Launch, reference: ReferenceClient, setup: Setup) -> Launch:
    """Return `launch` with the setup's speculation, if it has any."""
    found, key = speculation_of(reference.case, setup), reference.case.speculative
    if found is None or found.method == "ngram":
        return replace(launch, speculation=found)
    if key is not None and found.model is not None and found.model == key.model:
        found = replace(found, model=str(reference.folders["drafter"]))
    own = Path(launch.model)
    folder = own if found.model is None else _folder(found.model)
    # SGLang runs a checkpoint's own prediction layers under the name EAGLE too.
    if found.method == "eagle" and not found.from_key and folder and _prediction_tensors(folder):
        found = replace(found, method="mtp")
    if found.model is not None:
        _check_fit(found.method, found.model, folder, reference)
    if found.model is None and found.method != "mtp":
        folder = _built(reference, own, found.method, setup.engine)
        found = replace(found, model=str(folder), built=True)
    elif found.model is None and not _prediction_tensors(own):
        folder = _built(reference, own, found.method, setup.engine)
        found, launch = replace(found, built=True), replace(launch, model=str(folder))
    if folder is not None:
        tensors = (_prediction_tensors(folder) if found.method == "mtp" else []) or [*headers(folder)]
        found = replace(found, tensors=tensors)
    return replace(launch, speculation=found)


def without_speculation(launch: Launch) -> Launch:
    args = {name: value for name, value in launch.args.items() if not name.startswith(("spec_", "speculative_"))}
    return replace(launch, speculation=None, args=args)


def _check_fit(method: str, model: str, folder: Path | None, reference: ReferenceClient) -> None:
    """Refuse a drafter that was made for another model, since the engine would crash through no fault of its own."""
    if method == "eagle3" and reference.case.layers:
        raise CouldNotTest(f'{model} reads hidden states from layers that "layers" may cut off. Remove "layers".')
    config, target = text_section(read_config(folder)) if folder else {}, text_section(reference.config)
    width, wanted = config.get("target_hidden_size") or config.get("hidden_size"), target.get("hidden_size")
    if method in ("eagle", "eagle3") and width and wanted and width != wanted:
        raise CouldNotTest(f"The drafter {model} takes hidden states of size {width}, and the model's have {wanted}.")
    size, needed = (
        config.get("vocab_size"),
        min(filter(None, (reference.plan.tokens, target.get("vocab_size"))), default=0),
    )
    if type(size) is int and size < needed:
        raise CouldNotTest(f"The drafter {model} has a vocabulary of {size:,} tokens, and the model uses {needed:,}.")


def _folder(model: str) -> Path | None:
    """Return the drafter's folder, or None if only the engine can find it or say what is wrong with it."""
    with suppress(BadUsage, CouldNotTest):
        if (folder := local_folder(model)) is not None and read_config(folder):
            return folder
    return None


def _prediction_tensors(folder: Path) -> list[str]:
    """Return the tensors of a checkpoint's multi-token prediction layers."""
    names = [*headers(folder)]
    count, layers = layer_count(read_config(folder)), text_layers(names)
    return [name for name in names if DRAFT.search(name) or (count and layers.get(name, -1) >= count)]


def _built(reference: ReferenceClient, checkpoint: Path, method: str, engine: str) -> Path:
    if sum(path.stat().st_size for path in checkpoint.glob("*") if path.is_file()) > _SMALL_BYTES:
        if method != "mtp":
            raise CouldNotTest(
                f'Speculation by "{method}" needs a drafter, and difftest builds one only for a tiny model. '
                'Name it as "model" under "speculative".'
            )
        fix = 'Remove "layers", which cuts them off.' if reference.case.layers else "Choose another method."
        raise CouldNotTest(f'Speculation by "mtp" needs prediction layers, and the checkpoint has none. {fix}')
    out = reference.scratch / f"drafter-{method}-{engine}"
    reference.call(_BUILD, method=method, checkpoint=checkpoint, engine=engine, out=out)
    return out
