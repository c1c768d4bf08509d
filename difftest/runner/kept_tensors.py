"""Choose the modules that `--keep-tensors` asks for, and have the reference save their tensors."""

from __future__ import annotations

import difflib
import shutil
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from difftest.errors import BadUsage
from difftest.findings import Code, EngineResult, Finding, Stage, Verdict
from difftest.judge import Evidence, conclude
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import Resources
from difftest.trace import records
from difftest.trace.capture import Capture
from difftest.trace.kept import INDEX, KeptFile, KeptIndex
from difftest.trace.plan import Plan, within

_SAVE = "difftest.reference.kept_tensors:save"
_KIND_OF_CODE: dict[str, str] = {
    Code.BETWEEN_MODULES: "input",
    Code.CACHE_KEY: "key",
    Code.CACHE_VALUE: "value",
    Code.CACHE_CROSS_KEY: "cross-key",
    Code.CACHE_CROSS_VALUE: "cross-value",
    Code.CACHE_LATENT: "latent",
    Code.CACHE_CONV: "conv",
    Code.CACHE_STATE: "state",
}
"""The findings that show in another tensor than the module's output."""


def keep(
    resources: Resources,
    reference: ReferenceClient,
    evidence: Evidence,
    capture: Capture,
    globs: Sequence[str],
    result: EngineResult,
) -> None:
    """Save the tensors while `capture` exists. Record their folder in `result`, or a note on why there is none."""
    plan, out = evidence.plan, resources.tensors_of(reference.id, result.name)
    if plan.reference is None or plan.peer is not None:
        result.notes.append("No tensors were kept: that needs transformers as the reference.")
        return
    judged = EngineResult(name=result.name, engine=result.engine, verdict=Verdict.ERROR)
    conclude(replace(evidence, tolerance=reference.case.tolerance), judged)
    located = [(f, module) for f in judged.findings if f.severity == "error" and (module := _module_of(f, plan))]
    modules = {name for glob in globs if glob for name in _matching(glob, plan)}
    modules.update(module for _, module in located[:1] if "" in globs)
    if not modules:
        result.notes.append("No tensors were kept: no module diverges. To name some, give --keep-tensors a glob.")
        return
    resources.progress(f"{reference.id}: {result.name}: saving tensors")
    index = KeptIndex()
    if evidence.replay.series:
        plan_file = reference.plan_of(capture)
        where = {"folder": reference.scratch, "plan": plan_file, "root": capture.root, "job": capture.job}
        reference.call(_SAVE, released=sorted(evidence.misaligned), modules=sorted(modules), out=out, **where)
        index = records.read(out / INDEX, KeptIndex)
    if not index.files:
        shutil.rmtree(out, ignore_errors=True)
        result.notes.append(f"No tensors were kept: none was captured for {min(modules)}.")
        return
    _mark_first_divergence(index, located, out)
    result.tensors = str(out)


def _matching(glob: str, plan: Plan) -> list[str]:
    names = [*(point.name for point in plan.points), plan.head]
    if found := [name for name in names if fnmatchcase(name, glob)]:
        return found
    around = plan.point_of(glob)
    similar = [around.name] if around else difflib.get_close_matches(glob, names, n=1, cutoff=0) or names
    raise BadUsage(f'--keep-tensors: "{glob}" matches none of the compared modules. Did you mean "{similar[0]}"?')


def _module_of(finding: Finding, plan: Plan) -> str | None:
    """Return the compared module that holds the finding's location, which may be a weight."""
    if finding.stage is Stage.LOGITS or within(finding.location or "", plan.head):
        return plan.head
    names = plan.parameters.get(finding.location or "") or [finding.location or ""]
    point = plan.point_of(names[0])
    return point.name if point else None


def _mark_first_divergence(index: KeptIndex, located: list[tuple[Finding, str]], out: Path) -> None:
    """Record the file that shows the first divergence. A wrong setting or weight shows in a later finding's input."""
    if not located:
        return
    module = located[0][1]
    shown = next((finding for finding, other in located if other == module and finding.input), located[0][0])
    kind = _KIND_OF_CODE.get(shown.code)

    def rank(kept: KeptFile) -> tuple[bool, bool, bool]:
        return kept.input != shown.input, kept.kind != kind, kept.kind not in ("output", "logits")

    index.first_divergence = min((kept for kept in index.files if kept.module == module), key=rank, default=None)
    records.write(out / INDEX, index)
