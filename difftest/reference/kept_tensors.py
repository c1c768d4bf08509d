"""Save the engine's and the reference's tensors for some modules, exactly as the replay compares them."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from difftest.reference import replay
from difftest.reference.captured import Rows
from difftest.reference.jobs import reference_in
from difftest.reference.tables import Table
from difftest.trace import records
from difftest.trace.capture import Capture
from difftest.trace.kept import INDEX, KeptFile, KeptIndex, kind_of
from difftest.trace.plan import Plan
from difftest.trace.replay import Series


def save(folder: str, plan: str, root: str, job: str, released: list[str], modules: list[str], out: str) -> None:
    """Replay a capture as `jobs.measure` does, and write the tensors of `modules` and their index into `out`."""
    planned = records.read(Path(plan), Plan)
    saver = _Saver(planned, set(modules), Path(out))
    measured = replay.measure(reference_in(folder), planned, Capture(Path(root), job), set(released), saver.see)
    records.write(Path(out, INDEX), saver.finish(measured.series))


class _Saver:
    """Writes each tensor as it is compared, so that none has to stay in memory."""

    def __init__(self, plan: Plan, modules: set[str], out: Path) -> None:
        self._plan, self._modules, self._out = plan, modules, out
        self._written: list[tuple[Series, KeptFile]] = []
        self._inputs = {planned.name: (number, planned) for number, planned in enumerate(plan.inputs, 1)}
        # The input of a later block is not compared again, since it is the output of the block before.
        blocks = [point for point in plan.points if point.kind == "block"]
        names = {(point.name.rpartition(".")[0], point.layer): point.name for point in blocks}
        self._next = {name: names.get((stack, (layer or 0) + 1)) for (stack, layer), name in names.items()}
        out.mkdir(parents=True, exist_ok=True)

    def see(self, series: Series, engine: Rows, reference: Table) -> None:
        uses = [(series.point, kind_of(series.side))]
        if series.side == "out" and (following := self._next.get(series.point)):
            uses.append((following, kind_of("in")))
        for module, kind in (use for use in uses if use[0] in self._modules):
            tensors = {"engine": engine.values[:].float(), "reference": reference[:].float()}
            tensors["positions"] = engine.positions
            point = self._plan.point_of(module)
            if series.side != "media" and not (point and point.tower):
                tensors["token_ids"] = torch.tensor(self._inputs[series.input][1].all_ids)[engine.positions]
            kept = KeptFile(module=module, input=series.input, kind=kind, file=f"{len(self._written)}.partial")
            copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
            save_file(copies, self._out / kept.file, {"module": module, "input": series.input, "kind": kind})
            self._written.append((series, kept))

    def finish(self, judged: list[Series]) -> KeptIndex:
        """Name the files, and delete those of any pass that the replay discarded and repeated."""
        index, valid = KeptIndex(), set(map(id, judged))
        repeats: Counter[tuple[str, str, str]] = Counter()
        for series, kept in self._written:
            if id(series) not in valid:
                (self._out / kept.file).unlink()
                continue
            repeats[kept.module, kept.input, kept.kind] += 1
            count = repeats[kept.module, kept.input, kept.kind]
            kind = kept.kind if count == 1 else f"{kept.kind}-{count}"
            file = f"{_safe(kept.module)}/{self._inputs[kept.input][0]}-{_safe(kept.input)[:40]}/{kind}.safetensors"
            (self._out / file).parent.mkdir(parents=True, exist_ok=True)
            (self._out / kept.file).rename(self._out / file)
            index.files.append(replace(kept, kind=kind, file=file))
        return index


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip(".")
