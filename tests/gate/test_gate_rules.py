import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from difftest import gate
from difftest.cli.app import app
from difftest.errors import BadUsage
from difftest.findings import CaseResult, EngineResult, Finding, Gap, Stage, Verdict
from difftest.gate.baseline import write_baseline
from difftest.gate.changes import compare, exit_code
from difftest.gate.entries import entries_of
from difftest.judge import routing
from difftest.judge.evidence import Evidence
from difftest.report.json_file import read_report
from difftest.report.results import merge_reports
from difftest.trace.plan import Plan
from difftest.trace.replay import Replay, Routing, Series
from tests.support.reports import write_report

COVERAGE = {"weights": 47, "activations": 200, "logits": 20}
EXTENT = {"inputs": 4, "tokens": 90, "tensors": 50}


def case(*findings, name="vllm", margin=0.1, extent=EXTENT, served=None, of_case=None, **fields):
    crashed = any(finding.code == "exception" for finding in findings)
    verdict = Verdict.CRASHED if crashed else Verdict.DIVERGED if findings else Verdict.MATCH
    measures = {"activations": {"clean_margin": {"rms": margin, "token": 0.0}}, "profile": {"extent": extent}}
    measures["logits"] = {"served": served}
    usual = {"version": "1", "device": "cuda", "verdict": verdict, "coverage": COVERAGE, "measures": measures}
    engine = EngineResult(name=name, engine="vllm", findings=list(findings), **usual | fields)
    result = CaseResult(id="q-float32", name="q", model="a/b", dtype="float32", revision="abc", engines=[engine])
    return replace(result, **of_case or {})


def fault(layer, position=8, **fields):
    usual = {"code": "output", "stage": Stage.ACTIVATIONS, "phase": "prefill", "message": "Off."}
    return Finding(location=f"model.layers.{layer}.mlp", layer=layer, position=position, **usual | fields)


def crash(message):
    return Finding(code="exception", stage=Stage.LOAD, message=message, exception_type=message.partition(":")[0])


def gate_result(old, new):
    changes = compare(entries_of(filter(None, [old])), list(filter(None, [new])))
    return int(exit_code(changes, filter(None, [new]))), [change.code for change in changes]


SKIPPED, ERROR = case(verdict=Verdict.SKIPPED, reason="No GPU."), case(verdict=Verdict.ERROR, reason="No disk.")
RULES = {
    "the same": (case(), case(), 0, []),
    "a known divergence": (case(fault(2)), case(fault(2, message="Other words.")), 0, []),
    "a known crash": (case(crash("KeyError: 0x1")), case(crash("KeyError: 0x2")), 0, []),
    "a new divergence": (case(), case(fault(2)), 1, ["new-divergence"]),
    "one behind a known one": (case(fault(2)), case(fault(2), fault(3)), 1, ["new-divergence"]),
    "another kind in the same place": (case(fault(2)), case(fault(2), fault(2, code="x")), 1, ["new-divergence"]),
    "excused only by a new expect": (case(), case(fault(2), verdict=Verdict.EXPECTED), 1, ["new-divergence"]),
    "a verdict with no finding": (case(), case(verdict=Verdict.DIVERGED), 1, ["new-divergence"]),
    "an earlier layer": (case(fault(2)), case(fault(1), fault(2)), 1, ["moved-earlier"]),
    "an earlier position": (case(fault(2)), case(fault(2, 0)), 1, ["moved-earlier"]),
    "from decode to prefill": (case(fault(2, phase="decode")), case(fault(2, 9)), 1, ["moved-earlier"]),
    "a later position": (case(fault(2)), case(fault(2, 9)), 0, []),
    "a new crash is no fix": (case(fault(2)), case(crash("KeyError"), coverage={}), 1, ["new-crash"]),
    "another exception": (case(crash("KeyError: a")), case(crash("TypeError: a")), 1, ["new-crash"]),
    "a fix": (case(fault(2)), case(), 0, ["fixed"]),
    "a fixed crash": (
        case(crash("E"), coverage={}),
        case(gaps=[Gap(stage="cache", location="a", reason="")]),
        0,
        ["fixed"],
    ),
    "a stale expect": (case(fault(2)), case(fault(0, code="expect-not-met")), 0, ["expect-not-met", "fixed"]),
    "removed": (case(), None, 1, ["not-run"]),
    "skipped": (case(), SKIPPED, 1, ["not-run"]),
    "untestable": (case(), ERROR, 1, ["not-run"]),
    "nothing but skips": (SKIPPED, SKIPPED, 3, []),
    "new and matching": (None, case(), 0, ["new-case"]),
    "new and wrong": (None, case(fault(2)), 1, ["new-divergence", "new-case"]),
    "wrong where it was skipped": (SKIPPED, case(fault(2)), 1, ["new-divergence", "new-case"]),
    "new and untestable": (None, ERROR, 3, ["not-run"]),
    "scheduling": (case(), case(coverage=COVERAGE | {"activations": 190}), 0, []),
    "far fewer activations": (case(), case(coverage=COVERAGE | {"activations": 150}), 1, ["lost-coverage"]),
    "one weight fewer": (case(), case(coverage=COVERAGE | {"weights": 46}), 1, ["lost-coverage"]),
    "one tensor fewer is no fix": (case(fault(2)), case(extent=EXTENT | {"tensors": 49}), 1, ["lost-coverage"]),
    "no longer served": (case(served="match"), case(served="not exercised"), 1, ["lost-coverage"]),
    "a new gap": (case(), case(gaps=[Gap(stage="cache", location="a", reason="Packed.")]), 1, ["lost-coverage"]),
    "a new tolerance": (case(), case(of_case={"tolerance": {"kl": 1}}), 1, ["lost-coverage"]),
    "a tighter one": (case(of_case={"tolerance": {"kl": 2}}), case(of_case={"tolerance": {"kl": 1}}), 0, []),
    "a broken driver": (case(), case(device="cpu"), 1, ["device"]),
    "growth": (case(), case(margin=0.6), 0, ["error-grew"]),
    "growth from nothing to little": (case(margin=0.01), case(margin=0.05), 0, []),
    "versions": (case(), case(version="2", of_case={"revision": "def"}), 0, ["revision", "version"]),
}


@pytest.mark.parametrize("name", RULES)
def test_rules(name):
    old, new, code, changes = RULES[name]
    assert gate_result(old, new) == (code, changes)


def test_idle_experts_are_not_lost_coverage():
    rows = {"input": "a", "point": "mlp", "positions": [0], "steps": [0]}
    routed = Routing(**rows, experts=4, reached=[0], margin=[1.0], flipped=[False], noise_flipped=[False])
    series = Series(**rows, side="out", order=0, dtype="float32", error=[0.0], noise=[0.0])
    evidence = Evidence(plan=Plan(dtype="float32", inputs=[]), replay=Replay(series=[series], routings=[routed]))
    (gap,) = routing.judge(evidence).gaps
    assert gate_result(case(), case(gaps=[gap])) == (0, [])


def test_the_file_is_sorted_and_reads_back(tmp_path):
    results = [case(fault(2), fault(3), name="z\x1b世"), case(name="a")]
    write_baseline(tmp_path / "one", entries_of(results))
    write_baseline(tmp_path / "two", entries_of(reversed(results)))
    assert (tmp_path / "one").read_text() == (tmp_path / "two").read_text()
    assert gate.read_baseline(tmp_path / "one") == entries_of(results)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no baseline"),
        ("model: a/b", ":1: not a baseline"),
        ('{"format": 1,\n<<<<<<< HEAD', ":2: not a baseline"),
        ('{"format": 3}', "has format 3"),
        ('{"format": 1, "cases": []}', "not a baseline: cases"),
        ('{"format": 1, "cases": {"q": {"v": {"verdict": "fine"}}}}', "cases.q.v.verdict"),
    ],
)
def test_a_bad_baseline_is_refused_with_its_path(tmp_path, text, message):
    (tmp_path / "base").write_text(text)
    with pytest.raises(BadUsage, match=f"base.*{message}"):
        gate.read_baseline(tmp_path / "base")


def test_update_refuses_an_untested_engine_and_a_file_that_is_no_baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    report = write_report(tmp_path, [ERROR]).read_text()
    update = ["gate", "--from", "report.json", "--update", "--baseline"]
    assert CliRunner().invoke(app, [*update, "new.json"]).exit_code == 3
    assert not (tmp_path / "new.json").exists()
    assert isinstance(CliRunner().invoke(app, [*update, "report.json"]).exception, BadUsage)
    assert (tmp_path / "report.json").read_text() == report


def test_jobs_of_a_matrix_merge():
    skipped = replace(SKIPPED, id="q", dtype=None)
    (merged,) = merge_reports([("a", [skipped]), ("b", [case(), case(name="rc")]), ("c", [SKIPPED])])
    assert [(engine.name, engine.verdict) for engine in merged.engines] == [("vllm", "match"), ("rc", "match")]
    with pytest.raises(BadUsage, match="a and b both hold vllm"):
        merge_reports([("a", [case(fault(1))]), ("b", [case()])])
    with pytest.raises(BadUsage, match="two revisions"):
        merge_reports([("a", [case()]), ("b", [case(name="rc", of_case={"revision": "def"})])])


def test_an_incomplete_or_damaged_report_is_refused(tmp_path):
    path = write_report(tmp_path, [case(verdict=Verdict.ERROR, unfinished=True)])
    whole = path.read_text()
    damaged = {
        "ended before q-float32": whole,
        "truncated": whole[:100],
        "has format 2": json.dumps({"format": 2}),
        "not a report": json.dumps({"format": 1, "cases": [3]}),
    }
    for message, text in damaged.items():
        path.write_text(text)
        with pytest.raises(BadUsage, match=f"report.json.*{message}"):
            read_report(tmp_path)
