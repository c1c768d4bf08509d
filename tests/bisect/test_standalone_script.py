"""The stand-alone script and issue.md. test_bisect_on_engines.py runs the script on a real divergence."""

import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from difftest.bisect import issue
from difftest.bisect.answer import Answer, Details, Fault
from difftest.bisect.standalone import offer, script, trial
from difftest.case import Case, Setup, load_case
from difftest.findings import CaseResult, EngineResult, Finding, SourceBuild, Stage, Verdict

VALUE = Finding(code="output", stage=Stage.ACTIVATIONS, location="l.0.mlp", message="It differs.")
CRASH = Finding(code="exception", stage=Stage.LOAD, message="KeyError: 'lm_head'\nRaised in load_weights.")


def test_the_script_prints_agreement_on_a_clean_model(runner, write_case, tmp_path):
    keys = {"inputs": [{"token_ids": list(range(5, 29))}], "paths": [], "effort": "quick", "dtype": "bfloat16"}
    case = load_case(write_case("qwen3", "vllm", config={"num_hidden_layers": 2}, **keys))
    (setup,), reference = case.engines, runner.reference(case, "bfloat16")
    cpu_route = offer.machine(runner, setup, "clean").cpu_route
    written = script.write(tmp_path, reference, setup, reference.plan.inputs[0], cpu_route=cpu_route)
    reference.release_gpu()
    ran = trial.run(written, runner.resources, setup, tmp_path / "script.log", 900)
    assert ran.outcome == "matched", ran.output
    assert ran.result[-1].startswith("MATCH: every position agrees.")
    assert "difftest" not in written.text


@pytest.mark.parametrize(("overflows", "error"), [(False, 0), (False, 1), (True, 1)])
def test_the_script_does_not_agree_because_transformers_overflows(monkeypatch, overflows, error):
    import torch

    class Model:
        narrow = True

        def eval(self):
            return self

        def float(self):
            self.narrow = False
            return self

        def __call__(self, input_ids):
            value = torch.inf if overflows and self.narrow else 0.0
            return SimpleNamespace(logits=torch.full((*input_ids.shape, 4), value))

    loader = SimpleNamespace(from_pretrained=lambda model: Model())
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(Auto=loader, __version__="5"))
    blanks = {"engine_arguments": {}, "transformers_arguments": {}, "env": {}}
    given = {"model": "''", "prompt": [1, 2], "steps": 2, "narrow": True, "ratio": 3, "floor": 0.01, "run_engine": ""}
    text = script._template().render(
        **script.OUTPUT, **blanks, **given, engine="vllm", file_name="a", auto_class="Auto"
    )
    names = {"__name__": "script"}
    exec(text, names)
    names["version"] = lambda name: "1"
    names["run_engine"] = lambda *_: ([0, 0], [{0: error - math.log(4)}] * 3)
    assert names["main"]() == error


def test_the_cpu_plugin_has_all_that_it_imports_and_no_hooks(engine, tmp_path):
    script.write_cpu_plugin(tmp_path, script.engine_part(Setup(name=engine, engine=engine)), {})
    files = list(tmp_path.rglob("*.py"))
    imported = {name for file in files for name in re.findall(r"from (difftest[\w.]*) import", file.read_text())}
    assert "difftest.cpu.kernels" in imported
    paths = [tmp_path / name.replace(".", "/") for name in imported]
    assert [path for path in paths if not (path.is_dir() or path.with_suffix(".py").exists())] == []
    assert not {"hooks.py", "probe.py"} & {file.name for file in files}


@pytest.mark.parametrize(
    ("finding", "outcome", "output", "shown"),
    [
        (VALUE, "diverged", "", True),
        (VALUE, "matched", "", False),
        (VALUE, "engine-failed", "It differs.", False),
        (CRASH, "engine-failed", "ERROR KeyError: 'lm_head'", True),
        (CRASH, "engine-failed", "KeyError: 'another'", False),
        (CRASH, "failed", "KeyError: 'lm_head'", False),
        (CRASH, "diverged", "", False),
    ],
)
def test_a_script_is_offered_only_if_it_showed_the_same_finding(finding, outcome, output, shown):
    ran = trial.Trial(outcome=outcome, result=["DIVERGED"], output=output)
    if shown:
        assert offer.evidence(ran, finding, Path("a.log"))[-1] == (output or "DIVERGED")
    else:
        with pytest.raises(offer.NoScript):
            offer.evidence(ran, finding, Path("a.log"))


def test_no_engine_is_started_for_a_script_that_cannot_work_or_would_replace_the_model(tmp_path):
    def refusal(model="a/b", finding=VALUE, **setup):
        case = Case(name="c", model=model, engines=(Setup(**{"name": "e", "engine": "vllm"} | setup),))
        with pytest.raises(offer.NoScript) as raised:
            offer.offer(None, case, None, finding, tmp_path, cpu_route=True, redact=lambda value: value)
        return str(raised.value)

    (model := tmp_path / script.MODEL_FOLDER).mkdir()
    assert "has a patch" in refusal(patch="/fault.py:apply")
    assert "none for hf" in refusal(engine="hf")
    assert "token ids" in refusal(finding=Finding(code="chat-ids", stage=Stage.PROCESSOR, message="Other text."))
    assert "another --out" in refusal(model=str(model))
    assert model.exists()


def test_the_issue_names_the_build_and_says_the_finding_once():
    faults = [
        Fault(location=f"l.{n}.mlp.up_proj", part="up_proj", within=f"l.{n}.mlp", proof=f"Proof {n}.") for n in (0, 1)
    ]
    faults[0].evidence = ["It is 1.5 times the reference's."]
    message = "\n".join(["The fault is in l.0.mlp: up_proj.", *faults[0].evidence, faults[0].proof])
    engine = EngineResult(name="mine", engine="vllm", version="0.35.0", verdict=Verdict.DIVERGED, args={"seed": 3})
    engine.findings = [Finding(code="output", stage=Stage.ACTIVATIONS, location=faults[0].location, message=message)]
    engine.source = SourceBuild(path="/src/vllm", commit="abc123", dirty=True, edited=["vllm/a.py"])
    result = CaseResult(id="c", name="c", model="a/b", dtype="float32", reference="transformers 5", engines=[engine])
    answer = Answer(result=result, details=Details(over="layers", faults=faults))
    text = issue.text(answer, "model: a/b\n", issue.Extras(machine={"torch": "2.9"}))
    assert text.startswith("# `vllm 0.35.0` (source build) differs from `transformers 5` at `l.0.mlp.up_proj`")
    assert [text.count(line) for line in (*message.splitlines(), "l.1.mlp: up_proj", "Proof 1.")] == [1] * 5
    assert "vllm: 0.35.0, from /src/vllm at abc123, dirty: vllm/a.py\ntorch: 2.9\n" in text
    assert "engine arguments: seed=3" in text
