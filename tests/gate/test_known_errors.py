"""What a baseline accepts hides nothing else, and what it never tested is no regression."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from difftest.cli.app import app
from difftest.findings import Finding, Stage
from difftest.gate import scope
from difftest.gate.changes import compare, exit_code
from difftest.gate.entries import entries_of
from difftest.trace.capture import Crash, Processed
from tests.support.evidence import TOKENS, as_case, evidence_of, judged
from tests.support.reports import write_report

OUT, KEY, LATER = "quick|h.0.attn|out", "quick|h.0.attn|key", "quick|h.1.attn|out"
STANDARD = ("quick", "standard")


def run(wrong=None, model="a/b", **fields):
    return as_case(judged(evidence_of(wrong, **fields)), model)


def crashed(text, frame="load, vllm/a.py:1", **fields):
    return run(crash=Crash(exception=text, exception_type=text.partition(":")[0], frame=frame, **fields))


def tokenised(ids):
    return run(processed=Processed(ids={"quick": ids}))


def gate(old, new, *, format_1=False):
    baseline = entries_of([old])
    if format_1:
        lacks = {"model": None, "config": {}, "effort": None, "errors": [], "added_by": {}}
        baseline = {key: entry.model_copy(update=lacks) for key, entry in baseline.items()}
    changes = compare(baseline, [new])
    return int(exit_code(changes, [new])), [change.code for change in changes if change.code != "old-format"]


IDS = [*range(TOKENS - 2)]
GREW, CRASH, MODEL, SAME = (1, ["divergence-grew"]), (1, ["new-crash"]), (1, ["model"]), (0, [])
RULES = {
    "the same error": (run({OUT: [0.01]}), run({OUT: [0.011]}), SAME),
    "a smaller one": (run({OUT: [0.5] * TOKENS}), run({OUT: [0.01]}), SAME),
    "1% on one token, then -5x on all": (run({OUT: [0.01]}), run({OUT: [6.0] * TOKENS}), GREW),
    "larger on the same token": (run({OUT: [0.01]}), run({OUT: [0.02]}), GREW),
    "as large on more tokens": (run({OUT: [0.01]}), run({OUT: [0.01] * 3}), GREW),
    "from most tokens to all": (run({OUT: [0.1] * 30}), run({OUT: [0.1] * TOKENS}), GREW),
    "a larger consequence": (run({KEY: [0.1], OUT: [0.1]}), run({KEY: [0.1], OUT: [4.0]}), GREW),
    "a new consequence": (run({KEY: [0.1]}), run({KEY: [0.1], OUT: [4.0]}), GREW),
    "a consequence at the limit": (run({KEY: [0.1]}), run({KEY: [0.1], OUT: [1.1e-4]}), SAME),
    "the same ids": (tokenised([9, *IDS]), tokenised([9, *IDS]), SAME),
    "more wrong ids": (tokenised([9, *IDS]), tokenised([9, *IDS[:-5]]), GREW),
    "the same crash elsewhere": (
        crashed("KeyError: 0xa1 of 64 in /home/a/b.json, {'a', 'b'}"),
        crashed("KeyError: 0xff of 128 in /ci/c.json, {'b', 'a'}", "load, vllm/a.py:90"),
        SAME,
    ),
    "another text": (crashed("ValueError: no head"), crashed("ValueError: no norm"), CRASH),
    "another function": (crashed("AssertionError"), crashed("AssertionError", "pack, vllm/a.py:1"), CRASH),
    "another model": (run(), run(model="a/larger"), MODEL),
    "another config": (run(), run(config={"hidden_size": 128}), MODEL),
    "another checkout": (run(model="/home/a/q"), run(model="/ci/q"), SAME),
    "saved again": (
        run(config={"a": 1, "transformers_version": "5", "text": {"_name_or_path": "x"}}),
        run(config={"a": 1, "b": 2, "transformers_version": "6", "text": {"_name_or_path": "y"}}),
        SAME,
    ),
    "a lower effort": (run(efforts=STANDARD), run(), (1, ["lost-coverage"])),
    "new at the same effort": (
        run(efforts=STANDARD),
        run({"standard|h.0.attn|out": [1.0]}, efforts=STANDARD),
        (1, ["new-divergence"]),
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_rules(name):
    old, new, outcome = RULES[name]
    assert gate(old, new) == outcome


@pytest.mark.parametrize("format_1", [True, False])
def test_what_a_higher_effort_finds_is_newly_covered_and_hides_no_regression(format_1):
    def against(wrong, **fields):
        return gate(run({OUT: [0.01]}), run({OUT: [0.01]} | wrong, efforts=STANDARD, **fields), format_1=format_1)

    assert against({"standard|h.0.attn|out": [0.0, 9.0]}) == SAME
    assert against({"standard|h.1.attn|out": [1.0]}) == (0, ["newly-covered"])
    assert against({LATER: [1.0], "standard|h.1|out": [1.0]}) == (1, ["new-divergence", "newly-covered"])
    assert against({}, crash=Crash(during="run", exception="KeyError", input="standard")) == (0, ["newly-covered"])
    assert against({}, crash=Crash(during="run", exception="KeyError", input="quick")) == CRASH


def test_a_newly_covered_cause_does_not_excuse_its_module_on_the_old_inputs():
    cause = {"code": "cache-key", "stage": Stage.CACHE, "location": "h.0.attn", "effort": "standard"}
    new = with_cause(run({OUT: [1.0]}, efforts=STANDARD), **cause)
    assert gate(run(), new, format_1=True) == (1, ["new-divergence"])


def test_more_inputs_do_not_make_up_for_one_that_the_baseline_covered():
    evidence = evidence_of(efforts=STANDARD, crash=Crash(during="run", exception="KeyError", input="standard"))
    evidence.replay.series = [series for series in evidence.replay.series if series.input == "standard"]
    assert gate(run(), as_case(judged(evidence)), format_1=True) == (1, ["lost-coverage", "newly-covered"])


def test_an_input_that_agrees_and_is_not_replayed_is_no_lost_coverage():
    evidence = evidence_of(efforts=STANDARD)
    evidence.replay.series = [series for series in evidence.replay.series if series.input == "quick"]
    assert gate(run({"standard|h.0.attn|out": [1.0]}, efforts=STANDARD), as_case(judged(evidence))) == (0, ["fixed"])


def test_the_output_stage_is_newly_covered_until_a_baseline_has_it():
    old, new = run(), with_cause(run(), code="text", stage=Stage.OUTPUT)
    assert gate(old, new, format_1=True) == (0, ["newly-covered"])
    old.engines[0].coverage["output"] = new.engines[0].coverage["output"] = 9
    assert gate(old, new) == (1, ["new-divergence"])


def with_cause(case, **fields):
    (result,) = case.engines
    effects = [replace(finding, consequence=True) for finding in result.findings]
    return as_case(replace(result, findings=[Finding(message="", **fields), *effects]))


def test_a_cause_that_the_first_release_could_not_name_is_newly_covered_unless_values_are_newly_wrong():
    key = {"code": scope.NEW_CODES[0], "stage": Stage.SETTINGS, "location": "h.0.attn"}
    assert gate(run(), with_cause(run(), **key), format_1=True) == (0, ["newly-covered"])
    assert gate(run({OUT: [1.0]}), with_cause(run({OUT: [1.0]}), **key), format_1=True) == (0, ["newly-covered"])
    assert gate(run(), with_cause(run({OUT: [1.0]}), **key), format_1=True) == (1, ["new-divergence"])
    assert gate(run(), with_cause(run(), **key)) == (1, ["new-divergence"])


def test_a_larger_model_fails_a_baseline_of_format_1():
    old, new = run(), run()
    old.engines[0].coverage |= {"checkpoint": 18, "weights": 12}
    new.engines[0].coverage |= {"checkpoint": 27, "weights": 21}
    assert gate(old, new, format_1=True) == MODEL


def test_a_failing_gate_lists_what_is_new_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    command = ["gate", "--from", "report.json", "--baseline", "baseline.json", "--out", "out"]
    write_report(tmp_path, [run({OUT: [0.01]})])
    assert CliRunner().invoke(app, [*command, "--update"]).exit_code == 0
    (error,) = json.loads((tmp_path / "baseline.json").read_text())["cases"]["q-float32"]["vllm"]["errors"]
    assert (error["location"], error["worst"], error["wrong"], error["tokens"]) == ("h.0.attn", 0.01, 1, TOKENS)

    write_report(tmp_path, [run({OUT: [0.01], LATER: [0.5]})])
    done = CliRunner().invoke(app, command)
    lines = [line.strip() for line in done.stdout.splitlines()]
    assert (done.exit_code, lines[1]) == (
        1,
        "failure: q-float32, vllm: New divergence: h.1.attn (activations, output).",
    )
    assert "off by up to 0.5" in " ".join(lines[2:-3])
    assert lines[-3:-1] == [
        "Accepted in the baseline, and still there:",
        "q-float32, vllm: h.0.attn (activations, output).",
    ]
    for page in ("summary.md", "report.html"):
        text = (tmp_path / "out" / page).read_text()
        assert text.index("h.1.attn") < text.index("h.0.attn")
