"""Build and run the cases of the sweep, and score their results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.detection import clean
from benchmarks.detection.results import Result
from benchmarks.detection.workspace import Workspace
from benchmarks.quantised import formats
from benchmarks.quantised.schemes import MAIN, MODELS, SCHEMES
from difftest.case import Case
from difftest.findings import Verdict
from difftest.runner import Runner

DTYPE = "bfloat16"
SEEDS = range(11, 21)
"""The rule's constants were chosen on seeds up to 10."""
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Run:
    kind: str
    """``clean`` or ``faults``."""
    scheme: str
    seed: int
    effort: str
    engine: str

    @property
    def id(self) -> str:
        return f"{self.kind}/{self.scheme}/{self.effort}/{self.seed}/{self.engine}"


def runs() -> Iterator[Run]:
    """Yield every run, a seed at a time. Seed 0 has the default inputs and effort."""
    for seed, (name, scheme), kind in product((*SEEDS[:1], 0, *SEEDS[1:]), SCHEMES.items(), ("clean", "faults")):
        if name in MAIN or seed == SEEDS[0] or (seed, kind) == (0, "clean"):
            yield from (Run(kind, name, seed, "quick" if seed else "standard", engine) for engine in scheme.engines)


class QuantisedWorkspace(Workspace):
    def case(self, run: Run) -> Case:
        """Return the case of a scheme and seed. It has a setup named ``KIND-ENGINE`` for each run."""
        scheme, name = SCHEMES[run.scheme], f"{run.scheme}-{run.seed}"
        if not (folder := self._path("quantised", name)).exists():
            source = self._source(scheme.model, run.seed)
            formats.write(scheme.format, source, folder.with_suffix(".partial"), DTYPE).rename(folder)
        patch = self._path("patches", f"{run.scheme}.py")
        lines = ["import sys", f"sys.path.append({str(_ROOT)!r})", f"from {__package__}.planted import plant"]
        patch.write_text(
            "\n".join([*lines, f"apply = lambda model: plant(model, {scheme.faults!r})"]), encoding="utf-8"
        )
        setups = {
            f"{kind}-{engine}": {"engine": engine, "args": scheme.args.get(engine, {}), **planted}
            for kind, planted in {"clean": {}, "faults": {"patch": f"{patch}:apply"}}.items()
            for engine in scheme.engines
        }
        inputs = clean.seeded(scheme.model, DTYPE, run.seed).keys if run.seed and scheme.model in MODELS else {}
        return self._case(name, model=str(folder), dtype=DTYPE, effort=run.effort, engines=setups, **inputs)

    def _source(self, model: str, seed: int) -> Path:
        """Return the float checkpoint. A trained one keeps its weights, and gets the default inputs, at any seed."""
        if model in MODELS:
            return self._reseeded(self._tiny(model, MODELS[model]), seed)
        return Path(snapshot_download(clean.TRAINED[model], allow_patterns=["*.json", "model.safetensors"]))

    def execute(self, runner: Runner, run: Run) -> Result:
        (result,) = runner.run(self.case(run), DTYPE, only=f"{run.kind}-{run.engine}").engines
        return Result.of(run.id, run.scheme, DTYPE, result)


def blamed(result: Result) -> set[str | None]:
    """Return the modules of the causes. A crash places nothing, since a faulty patch would be blamed on its module."""
    return {cause.location for cause in result.causes} if result.verdict is Verdict.DIVERGED else set()


def margin(result: Result) -> float:
    """Return the largest error of any tensor that passed, as a share of its limit."""
    return max((stage[test] for stage in result.margins.values() for test in ("rms", "token")), default=0.0)
