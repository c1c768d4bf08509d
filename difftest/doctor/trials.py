"""The doctor's checks that start an interpreter: its imports, a tiny clean case and a planted fault."""

from pathlib import Path

import yaml

from difftest.case import Case, Setup, load_case
from difftest.doctor import planted
from difftest.doctor.diagnosis import Diagnosis, Margins
from difftest.environments.checks import Check
from difftest.errors import CouldNotTest
from difftest.findings import EngineResult, Stage, Verdict
from difftest.registry import DEFAULT_ENGINES
from difftest.runner import Runner
from difftest.runner.process.session import JobFailed

_MODULES = {
    "hf": ["transformers.modeling_utils", "torchvision"],
    "vllm": ["vllm.entrypoints.llm"],
    "sglang": ["sglang.srt.entrypoints.engine"],
}
_PLANTED_AT = f"model.layers.{planted.LAYER}.mlp"
_REPORT = "Report this output as a bug in difftest. Until it is fixed, do not rely on verdicts from this machine."
_RETRY = "Do what the message says, or read the engine's log."


def imports(runner: Runner, setup: Setup) -> Check:
    """Import the engine as a run does, and list its packages."""
    try:
        with runner.resources.session(setup, runner.resources.log("imports", setup.name)) as session:
            facts = session.call("difftest.worker.machine:describe", imports=_MODULES[setup.engine])["facts"]
    except (JobFailed, CouldNotTest) as error:
        return Check("imports", "failed", str(error), "Repair its environment, or install it again.", setup.engine)
    listed = ", ".join(f"{name} {value}" for name, value in facts.items() if name not in ("platform", "GPUs"))
    return Check("imports", "ok", f"{listed}.", engine=setup.engine)


def tiny_case(folder: Path, dtype: str) -> Case:
    """Write and load a case that has each engine twice: as it is, and with the fault."""
    setups: dict[str, dict[str, str]] = {engine: {} for engine in DEFAULT_ENGINES}
    setups |= {f"{name}-planted": {"engine": name, "patch": f"{planted.__file__}:apply"} for name in DEFAULT_ENGINES}
    content = {"model": {"tiny": "llama"}, "dtype": dtype, "effort": "quick", "engines": setups}
    (path := folder / "doctor.yaml").write_text(yaml.safe_dump(content), encoding="utf-8")
    return load_case(path)


def run_both(runner: Runner, case: Case, engine: str, diagnosis: Diagnosis) -> None:
    """Run the clean case and, if the engine got through it, the planted fault."""
    (dtype,) = case.dtypes
    (clean,) = runner.run(case, dtype, only=engine).engines
    diagnosis.add(judge_clean(clean))
    if clean.verdict not in (Verdict.MATCH, Verdict.DIVERGED):
        return
    stages = {str(stage): m for stage in Stage if (m := clean.measures.get(stage, {}).get("clean_margin"))}
    diagnosis.margins.append(
        Margins(
            engine=engine,
            version=clean.version,
            device=clean.device,
            dtype=str(dtype),
            attention_backend=clean.attention_backend,
            verdict=str(clean.verdict),
            stages=stages,
        )
    )
    (faulty,) = runner.run(case, dtype, only=f"{engine}-planted").engines
    diagnosis.add(judge_planted(faulty))


def judge_clean(result: EngineResult) -> Check:
    if result.verdict is Verdict.MATCH:
        return Check("clean case", "ok", "A tiny Llama matches.", engine=result.engine)
    return _failed("clean case", "A tiny Llama should match", result)


def judge_planted(result: EngineResult) -> Check:
    first, fault = result.first_divergence, "An output that is 10% too large"
    if result.verdict is Verdict.DIVERGED and first and first.location == _PLANTED_AT:
        return Check("planted fault", "ok", f"{fault} is caught at {first.location}.", engine=result.engine)
    return _failed("planted fault", f"{fault} should be caught at {_PLANTED_AT}", result)


def _failed(name: str, expected: str, result: EngineResult) -> Check:
    first = result.first_divergence
    where = f" at {first.location}" if first and first.location else ""
    lines = [
        f"{expected}, and the verdict is {result.verdict}{where}.",
        result.reason,
        first.message if first else None,
    ]
    misjudged = result.verdict in (Verdict.MATCH, Verdict.DIVERGED)
    return Check(name, "failed", "\n".join(filter(None, lines)), _REPORT if misjudged else _RETRY, result.engine)
