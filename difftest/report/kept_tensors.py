"""Read the tensors that `--keep-tensors` saved, for `difftest.api.Report.tensors`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from difftest.errors import BadUsage
from difftest.trace import records
from difftest.trace.kept import INDEX, KeptFile, KeptIndex

if TYPE_CHECKING:
    from torch import Tensor

_MOST_LISTED = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class Tensors:
    """One module's tensors for one input. Row `i` of each belongs to `positions[i]`."""

    module: str
    input: str
    kind: str
    positions: Tensor
    token_ids: Tensor | None
    """None in a vision tower, whose rows are image patches."""
    engine: Tensor
    """[rows, ...], in float32."""
    reference: Tensor
    """What transformers computes in float32 from `engine_input`."""
    engine_input: Tensor | None
    """What the module was given in the engine. None if that was not recorded for all of the rows, or has others."""
    reference_input: Tensor | None
    """What transformers computes for that input, from the engine's earlier values."""


def read_tensors(
    cases: list[dict[str, Any]],
    *,
    case: str | None,
    engine: str | None,
    module: str | None,
    input: str | None,
    kind: str | None,
) -> Tensors:
    from safetensors.torch import load_file

    folder = _folder(cases, case, engine)
    index = records.read(folder / INDEX, KeptIndex)
    chosen = _file(index, module, input, kind)
    found = load_file(folder / chosen.file)
    wanted = found["positions"].tolist()
    given: dict[str, Tensor] = {}
    call = chosen.kind.removeprefix("output") if chosen.kind.startswith("output") else ""
    for kept in index.files:
        if (kept.module, kept.input, kept.kind) == (chosen.module, chosen.input, f"input{call}"):
            inputs = load_file(folder / kept.file)
            rows = {position: row for row, position in enumerate(inputs["positions"].tolist())}
            # In a vision tower a position is only a row's number, and a module may merge several patches into one.
            merges = "token_ids" not in found and len(rows) != len(wanted)
            if rows.keys() >= set(wanted) and not merges:
                given = {name: tensor[[rows[position] for position in wanted]] for name, tensor in inputs.items()}
    return Tensors(
        module=chosen.module,
        input=chosen.input,
        kind=chosen.kind,
        positions=found["positions"],
        token_ids=found.get("token_ids"),
        engine=found["engine"],
        reference=found["reference"],
        engine_input=given.get("engine"),
        reference_input=given.get("reference"),
    )


def _folder(cases: list[dict[str, Any]], case: str | None, engine: str | None) -> Path:
    kept = [(run, setup) for run in cases for setup in run["engines"] if setup.get("tensors")]
    if not kept:
        raise BadUsage("No tensors were kept. Call run() with keep_tensors=True and a divergence, or with a glob.")
    found = [s for run, s in kept if case in (None, run["id"], run["name"]) and engine in (None, s["name"])]
    if len(found) != 1:
        choices = _listed(f'case="{run["id"]}", engine="{setup["name"]}"' for run, setup in kept)
        problem = "Tensors were kept for several runs" if found else "No tensors were kept for that case and engine"
        raise BadUsage(f"{problem}. Give one of: {choices}.")
    return Path(found[0]["tensors"])


def _file(index: KeptIndex, module: str | None, input: str | None, kind: str | None) -> KeptFile:
    files, first = index.files, index.first_divergence
    if module is None and first is None and len({kept.module for kept in files}) > 1:
        raise BadUsage(f"None of the kept modules diverges first. Name one of: {_listed(k.module for k in files)}.")
    for field, value in (("module", module or (first and first.module)), ("input", input), ("kind", kind)):
        matching = [kept for kept in files if value in (None, getattr(kept, field))]
        if not matching:
            choices = _listed(getattr(kept, field) for kept in files)
            raise BadUsage(f'No tensors were kept for the {field} "{value}". Give one of: {choices}.')
        files = matching
    usual = first.kind if first and module is None else "output"
    return min(files, key=lambda k: (k.kind != usual, k.kind != "logits", not first or k.input != first.input))


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    return "; ".join(unique[:_MOST_LISTED]) + (
        f"; and {len(unique) - _MOST_LISTED} more" * (len(unique) > _MOST_LISTED)
    )
