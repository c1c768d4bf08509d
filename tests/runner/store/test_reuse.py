"""A stored trace replaces a run only while nothing that it depends on has changed."""

import json
import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from benchmarks.speed.checkout import editable_copy
from difftest.case import load_case
from difftest.cli.app import app
from difftest.findings import Verdict
from difftest.runner import Runner, RunOptions
from tests.support.planted import case_file

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hard-links")]


def difftest(*arguments):
    ended = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    report = json.loads((arguments[arguments.index("--out") + 1] / "report.json").read_text())
    return ended, {engine["name"]: engine for engine in report["cases"][0]["engines"]}


def test_an_edit_to_an_engines_source_invalidates_only_its_trace(tmp_path):
    python, package = editable_copy("vllm", tmp_path)
    model = package / "model_executor/models/qwen3.py"
    text = model.read_text()
    for link in (model, *model.parent.glob("__pycache__/qwen3.*")):
        link.unlink()
    model.write_text(text)
    case = case_file(tmp_path, {"branch": {"engine": "vllm", "python": str(python)}, "other": {"engine": "hf"}})
    out = tmp_path / "out"

    ended, first = difftest("run", case, "--out", out)
    assert (ended.exit_code, first["branch"]["reused"], first["other"]["reused"]) == (0, None, None), ended.output

    shutil.rmtree(out)
    ended, second = difftest("run", case, "--out", out)
    assert ended.exit_code == 0
    assert not (out / "logs").exists(), "nothing was started"
    for name, engine in second.items():
        assert engine["reused"]
        assert engine | {key: first[name][key] for key in ("reused", "log", "seconds")} == first[name]
    for shown in (ended.stdout, (out / "summary.md").read_text(), (out / "report.html").read_text()):
        assert "match (reused)" in shown
    assert "Reused the trace" in (out / "junit.xml").read_text()

    assert text.count("self.head_dim**-0.5") == 1
    model.write_text(text.replace("self.head_dim**-0.5", "self.head_dim**-0.4"))
    ended, third = difftest("run", case, "--out", out)
    assert ended.exit_code == 1
    assert (third["branch"]["verdict"], third["branch"]["reused"]) == ("diverged", None)
    assert third["branch"]["first_divergence"]["location"] == "model.layers.0.self_attn"
    assert (third["other"]["verdict"], third["other"]["reused"]) == ("match", second["other"]["reused"])
    assert not list(out.glob("logs/*/other.log"))


@pytest.fixture
def reusing(tmp_path):
    with Runner(tmp_path / "out", RunOptions(reuse=True)) as runner:
        yield lambda path: runner.run(load_case(path), "float32").engines[0]


PATCH = """
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "elsewhere"))
from factors import FIRST

def apply(model):
    def scale(module, args, output):
        return output * FIRST * float(Path(__file__).with_name("second.txt").read_text())

    model.model.layers[1].mlp.register_forward_hook(scale)
"""


def test_what_a_patch_reads_counts_a_crash_is_tried_again_and_the_verdict_is_fresh(reusing, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "fix.py").write_text(PATCH)
    setups = {"hf": {"patch": "fix.py:apply"}}
    case = case_file(tmp_path, setups)

    def run_with(first, second):
        for path, text in ((tmp_path / "elsewhere/factors.py", f"FIRST = {first}"), (tmp_path / "second.txt", second)):
            path.write_text(text)
        result = reusing(case)
        return result.verdict, bool(result.reused)

    assert [run_with("1", "1") for _ in range(2)] == [(Verdict.MATCH, False), (Verdict.MATCH, True)]
    assert run_with("1.1", "1") == (Verdict.DIVERGED, False)
    assert [run_with("1", "no number") for _ in range(2)] == [(Verdict.CRASHED, False)] * 2
    assert [run_with("1", "1.1") for _ in range(2)] == [(Verdict.DIVERGED, False), (Verdict.DIVERGED, True)]

    diverged = reusing(case)
    expected = reusing(case_file(tmp_path, setups, expect=[{"engine": "hf", "location": "model.layers.1.mlp"}]))
    assert expected.verdict is Verdict.EXPECTED
    assert replace(expected, verdict=Verdict.DIVERGED, reason=None) == diverged


def test_no_cache_and_the_gate_do_not_reuse(tmp_path):
    case, out = case_file(tmp_path, {"hf": {}}), tmp_path / "out"
    assert [bool(difftest("run", case, "--out", out)[1]["hf"]["reused"]) for _ in range(2)] == [False, True]
    for command in (["run", "--no-cache"], ["gate", "--baseline", tmp_path / "baseline.json", "--update"]):
        ended, engines = difftest(*command, case, "--out", out)
        assert (ended.exit_code, engines["hf"]["verdict"], engines["hf"]["reused"]) == (0, "match", None)
