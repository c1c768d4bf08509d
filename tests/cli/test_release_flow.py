"""The release workflow on the real engines: the gate, capture and compare, pytest and the Python API."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from difftest import api
from difftest.cli.app import app

pytestmark = pytest.mark.slow

MLP = "model.layers.1.mlp"
SECRET = "s3cret-value-of-mine"
NO_OP = "def apply(model):\n    pass\n"
FAULTY = """
def apply(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 1.5)
"""
CASE = """
model: {tiny: llama, config: {num_hidden_layers: 2}}
dtype: float32
inputs: [{name: "<b>first</b>", token_ids: [5, 9, 11, 7, 3, 8]}]
decode_steps: 2
effort: quick
"""


@pytest.fixture
def project(request, runner, monkeypatch):
    """A user's repository. Commands reuse the session's runner, so that the engines are imported only once."""
    home = str(Path.home())
    pytester = request.getfixturevalue("pytester")
    monkeypatch.setenv("HOME", home)  # pytester changes HOME, which would hide the cached engine environments

    def shared_runner(*arguments, **options):
        return contextlib.nullcontext(runner)

    monkeypatch.setattr("difftest.suite.Runner", shared_runner)
    monkeypatch.setattr(runner, "on_evidence", runner.on_evidence)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    (pytester.path / ".git").mkdir()
    (pytester.path / "cases").mkdir()
    return pytester


def difftest(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def write(path, text):
    Path(path).write_text(text, encoding="utf-8")


def cases_in(folder):
    return json.loads(Path(folder, "report.json").read_text())["cases"]


def verdicts(cases):
    return {
        (case["id"], engine["name"]): (engine["verdict"], (engine["first_divergence"] or {}).get("location"))
        for case in cases
        for engine in case["engines"]
    }


def test_the_gate_records_a_baseline_and_reports_regressions_and_fixes(project):
    write("cases/q.yaml", CASE + "engines: {vllm: {patch: ../change.py:apply}, sglang: }")
    write("change.py", NO_OP)
    gate = ("gate", "--baseline", "baseline.json")
    assert difftest(*gate, "cases", "--update").exit_code == 0
    recorded = Path("baseline.json").read_bytes()
    assert json.loads(recorded)["cases"]["q-float32"]["vllm"]["coverage"]["tensors"] > 0
    assert difftest(*gate, "cases").exit_code == 0

    write("change.py", FAULTY)
    failed = difftest(*gate, "cases", "--out", "failed")
    assert failed.exit_code == 1
    assert f"failure: q-float32, vllm: New divergence: {MLP} " in failed.stdout

    without = difftest(*gate, "cases", "--engines", "sglang", "--out", "sglang")
    assert without.exit_code == 1
    assert "failure: q-float32, vllm: It is in the baseline, and not in this run." in without.stdout

    write("change.py", NO_OP)
    assert difftest("run", "cases", "--engines", "vllm", "--out", "vllm").exit_code == 0
    assert difftest(*gate, "--from", "vllm", "sglang/report.json").exit_code == 0
    assert Path("baseline.json").read_bytes() == recorded

    known = ("gate", "--baseline", "known.json")
    assert difftest(*known, "--from", "failed", "--update").exit_code == 0
    assert difftest(*known, "--from", "failed").exit_code == 0
    fixed = difftest(*known, "--from", "vllm", "sglang")
    assert (fixed.exit_code, f"Fixed: {MLP} " in fixed.stdout) == (0, True)


def test_a_capture_is_judged_elsewhere_without_torch_or_secrets(project, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    write("fault.py", FAULTY)
    write("crash.py", f"def apply(model):\n    raise ValueError('<i>{SECRET}</i>')\n")
    engines = "{sglang: {patch: ../fault.py:apply}, broken: {engine: vllm, patch: ../crash.py:apply}}"
    write("cases/q.yaml", f"{CASE}engines: {engines}")
    assert difftest("capture", "cases", "--out", "here").exit_code == 0
    shutil.move("here", "there")
    shutil.rmtree("cases")

    command = [sys.executable, "-X", "importtime", "-m", "difftest", "compare", "there", "--out", "judged"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert not {"torch", "transformers"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    (case,) = cases_in("judged")
    faulty, broken = case["engines"]
    assert (faulty["verdict"], faulty["first_divergence"]["location"]) == ("diverged", MLP)
    assert (broken["verdict"], "<i>[redacted]</i>" in broken["first_divergence"]["message"]) == ("crashed", True)
    assert not any(SECRET in file.read_text() for name in ("there", "judged") for file in Path(name).rglob("*.*"))

    profile = faulty["measures"]["profile"]
    assert [mark["location"] for mark in profile["depth"] if mark["share"] > 1] == [MLP]
    assert [(row["layer"], min(row["cells"]) > "2") for row in profile["heat"]["rows"]] == [(0, False), (1, True)]


def test_pytest_gives_the_same_verdicts_in_parallel_and_one_report(project, monkeypatch):
    write("fault.py", FAULTY)
    write("cases/q.yaml", CASE + "engines: {vllm: {patch: ../fault.py:apply}, clean: {engine: vllm}}")
    known = (
        f"engines: {{vllm: {{patch: ../fault.py:apply}}}}\nexpect: {{engine: vllm, location: {MLP}, reason: Known.}}"
    )
    write("cases/known.yaml", CASE + known)
    write("cases/large.yaml", CASE + "engines: [sglang]\nrequires: {gpus: 4096}")
    report = api.run("cases", out="direct")
    assert (report.exit_code, bool(report), report.cases) == (1, False, cases_in("direct"))
    assert verdicts(report.cases) == {
        ("known-float32", "vllm"): ("expected", MLP),
        ("large-float32", "sglang"): ("skipped", None),
        ("q-float32", "vllm"): ("diverged", MLP),
        ("q-float32", "clean"): ("match", None),
    }
    assert difftest("run", "cases", "--out", "command").exit_code == 1
    assert verdicts(cases_in("command")) == verdicts(report.cases)

    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.path / "step.md"))
    for workers in ("0", "2"):
        done = project.runpytest_subprocess(
            "cases/", "-n", workers, "--difftest-no-cache", "-v", "-rs", "--junitxml", "own.xml"
        )
        done.assert_outcomes(passed=1, failed=1, xfailed=1, skipped=1)
        assert done.ret == 1
        done.stdout.fnmatch_lines(
            [f"vllm first diverges at {MLP}", "In all: 1 match, 1 expected, 1 skipped, 1 diverged."]
        )
        done.stdout.fnmatch_lines(["SKIPPED*Needs 4096 GPUs*"])
        done.stdout.no_fnmatch_line("*Traceback*")
        assert f"vllm first diverges at {MLP}" in Path("own.xml").read_text()
        (folder,) = Path("reports").iterdir()
        assert len(list(folder.rglob("report.*"))) == 2
        assert verdicts(cases_in(folder)) == verdicts(report.cases)
        assert Path("step.md").read_text().strip() == (folder / "summary.md").read_text().strip()
        Path("step.md").unlink()
        shutil.rmtree(folder)
    assert len({line.split()[0] for line in done.outlines if line.startswith("[gw") and "q.yaml" in line}) == 1
