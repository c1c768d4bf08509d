"""`difftest doctor`."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from difftest.case import Setup
from difftest.cli.app import app
from difftest.doctor import Diagnosis, trials
from difftest.doctor.examination import try_engines
from difftest.environments.checks import Check
from difftest.errors import BadUsage
from difftest.findings import EngineResult, Finding, Stage, Verdict
from tests.support.fake_machine import FakeMachine, build_libcuda, forget_the_driver


def doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    return result.exit_code, result.stdout


def failures(output):
    return {(c["engine"], c["name"]): c["fix"] for c in json.loads(output)["checks"] if c["status"] == "failed"}


def test_both_engines_pass_the_clean_case_and_show_the_fault(runner, tmp_path):
    diagnosis = Diagnosis()
    try_engines(runner, [Setup(name=name, engine=name) for name in ("vllm", "sglang")], tmp_path, diagnosis)
    assert diagnosis.can_test, diagnosis.as_text()
    for engine, margins in zip(("vllm", "sglang"), diagnosis.margins, strict=True):
        assert [c.name for c in diagnosis.checks if c.engine == engine] == ["imports", "clean case", "planted fault"]
        assert {"activations", "cache", "logits"} <= set(margins.stages)
        assert 0 < (token := margins.stages["activations"]["token"]) < 1
        assert f"| bfloat16 | {margins.attention_backend} | match | activations |" in diagnosis.as_text()
        assert f" {token} |" in diagnosis.as_text()


def test_an_engine_that_cannot_be_imported_fails(runner, tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("raise ImportError('libnuma.so.1: cannot open shared object file')")
    env = {"PYTHONPATH": str(tmp_path), "DIFFTEST_START": "spawn"}
    python = runner.resources.python(Setup(name="vllm", engine="vllm"))
    check = trials.imports(runner, Setup(name="broken", engine="vllm", python=python, env=env))
    assert check.status == "failed"
    assert "libnuma.so.1" in check.detail


def test_a_machine_without_an_engine_cannot_test():
    code, output = doctor("--json")
    assert (code, json.loads(output)["can_test"]) == (3, False)
    assert set(failures(output)) == {("vllm", "installed"), ("sglang", "installed")}
    assert {"driver", "CUDA", "compiler", "shared memory", "disk"} <= {c["name"] for c in json.loads(output)["checks"]}


def test_every_problem_is_listed_with_its_fix_and_nothing_is_installed(tmp_path, monkeypatch, request):
    request.addfinalizer(forget_the_driver)
    machine = FakeMachine(tmp_path, build_libcuda(tmp_path), monkeypatch)
    monkeypatch.setenv("FAKE_CUDA", "12080")
    (machine.tools / "c++").unlink()
    monkeypatch.setattr("difftest.environments.lookup.install", lambda *_, **__: pytest.fail("installed"))
    code, output = doctor("--json", "--install", "--engines", "SGLang")
    found = failures(output)
    assert code == 3
    assert found["sglang", "CUDA"].startswith("Update the driver to 580")
    assert found["sglang", "compiler"].startswith("Install g++")


def test_what_an_engine_that_is_not_in_use_lacks_is_only_a_warning(tmp_path, monkeypatch, request):
    request.addfinalizer(forget_the_driver)
    machine = FakeMachine(tmp_path, build_libcuda(tmp_path), monkeypatch)
    monkeypatch.setenv("DIFFTEST_VLLM_PYTHON", str(machine.interpreter("vllm", "13.0")))
    (machine.tools / "c++").unlink()
    tried = []
    monkeypatch.setattr("difftest.doctor.examination._try", lambda setups, *_: tried.extend(setups))
    assert failures(doctor("--json")[1]) == {}
    assert [setup.engine for setup in tried] == ["vllm"]


def test_an_unknown_engine_is_bad_usage():
    with pytest.raises(BadUsage, match='Did you mean "vllm"'):
        doctor("--engines", "vlm")


@pytest.mark.parametrize(
    ("verdict", "location", "status"),
    [
        (Verdict.DIVERGED, "model.layers.1.mlp", "ok"),
        (Verdict.DIVERGED, "model.layers.0.mlp", "failed"),
        (Verdict.CRASHED, "model.layers.1.mlp", "failed"),
        (Verdict.MATCH, None, "failed"),
    ],
)
def test_the_planted_fault_must_be_caught_in_its_place(verdict, location, status):
    findings = [Finding(code="output", stage=Stage.ACTIVATIONS, location=location, message="Off.")] if location else []
    result = EngineResult(name="vllm", engine="vllm", verdict=verdict, findings=findings)
    assert trials.judge_planted(result).status == status
    assert trials.judge_clean(result).status == ("ok" if verdict is Verdict.MATCH else "failed")


def test_the_output_has_no_secret_and_no_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/data/ada")
    monkeypatch.setenv("HF_TOKEN", "correct-horse-battery")
    detail = f"{Path.home()}/.cache /home/ada/venv correct-horse-battery https://ada:pw@example.com/simple"
    diagnosis = Diagnosis([Check("installed", "failed", detail)], logs="/data/ada/tmp")
    for output in (diagnosis.as_text(), diagnosis.as_json()):
        assert "~/.cache ~/venv [redacted] https://****@example.com/simple" in output
        assert "ada" not in output
