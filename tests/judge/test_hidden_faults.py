"""A known fault, a warning or a tolerance hides no other fault, from `expect` or from the gate."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from difftest.case import Tolerance
from difftest.findings import Finding, Stage
from difftest.gate.changes import compare, exit_code
from difftest.gate.entries import entries_of
from difftest.judge import sizes, verdict
from difftest.trace.capture import Crash, Processed
from difftest.trace.replay import Agreement, Mismatch, Served
from difftest.trace.sampling import Outputs, WrongOutput
from tests.support.evidence import TOKENS, as_case, evidence_of, judged

STANDARD = ("quick", "standard")
NAN = [float("nan")]
IN_SAMPLER = Crash(during="output", exception="IndexError: penalties")
KNOWN_CRASH = {"code": "exception", "message": "penalties"}


def causes(evidence):
    return [f.code for f in judged(evidence).findings if f.severity == "error" and not f.consequence]


def gate(old, new):
    results = [as_case(judged(new))]
    changes = compare(entries_of([as_case(judged(old))]), results)
    return int(exit_code(changes, results)), [change.code for change in changes]


def cut(evidence, name, length):
    evidence.replay.fed[name] = evidence.replay.fed[name][:length]
    evidence.replay.incomplete[name] = "it ran in part"
    return evidence


def test_a_tolerance_does_not_excuse_a_wrong_prefix_hit(monkeypatch):
    monkeypatch.setattr("difftest.judge.logits._compare_distributions", lambda *_: None)
    monkeypatch.setattr("difftest.judge.profile.profile", lambda _: {})
    evidence = evidence_of({"quick|h.0.attn|out": [0.1]}, efforts=STANDARD, tolerance=Tolerance(kl=1))
    evidence.replay.agreements = [object.__new__(Agreement)]
    evidence.replay.wrong_hits = {"standard": 16}
    assert causes(evidence) == ["wrong-prefix-hit"]


def test_a_warning_about_one_input_does_not_hide_wrong_ids_in_another():
    evidence = evidence_of(efforts=STANDARD, processed=Processed(ids={"quick": [7], "standard": [8]}))
    evidence.plan.inputs[0].file_ids = [7]
    result = judged(evidence)
    assert (result.verdict, result.first_divergence.input) == ("diverged", "standard")


def test_known_wrong_ids_do_not_hide_those_of_another_input():
    old, new = (evidence_of(efforts=STANDARD, processed=Processed(ids={"quick": [7]})) for _ in "ab")
    new.processed.ids["standard"] = [8]
    assert gate(old, new) == (1, ["new-divergence"])


@pytest.mark.parametrize("known", ["key", "out"])
def test_a_known_error_does_not_hide_a_nan_in_its_module(known):
    evidence = evidence_of({f"quick|h.0.attn|{known}": [0.01], "standard|h.0.attn|out": NAN}, efforts=STANDARD)
    assert causes(evidence)[1:] == ["not-finite"]
    assert judged(evidence, {"location": "h.0.attn"}).verdict == "diverged"


def test_known_wrong_logits_hide_no_other_fault_of_the_head():
    def head(sampled=0.01, **more):
        evidence = evidence_of({"quick|lm_head|logits": [0.01] * TOKENS} | more, efforts=STANDARD)
        logits = next(series for series in evidence.replay.series if series.side == "logits")
        evidence.replay.series.append(replace(logits, side="sampled", error=[0.0] * (TOKENS - 1) + [sampled]))
        return evidence

    assert gate(head(), head()) == (0, [])
    assert gate(head(), head(sampled=1.4)) == (1, ["divergence-grew"])
    assert causes(head(**{"standard|lm_head|logits": NAN})) == ["logits", "not-finite"]
    narrow = head()
    narrow.replay.mismatches = [Mismatch(input="quick", point="lm_head", side="logits", engine="8", reference="9")]
    assert causes(narrow) == ["logits", "vocabulary"]


@pytest.mark.parametrize("served", [False, True], ids=["in the output stage", "in the served run"])
def test_a_known_crash_outside_the_capture_hides_nothing_in_it(served):
    def crashed():
        crash = replace(IN_SAMPLER, during="run") if served else IN_SAMPLER
        return evidence_of(crash=crash, served=Served(crash=crash, failure="It crashed.") if served else None)

    assert judged(crashed(), KNOWN_CRASH).verdict == "expected"
    assert sorted(causes(cut(crashed(), "quick", 5))) == ["exception", "stopped-early"]
    unseen = crashed()
    unseen.replay.series = [series for series in unseen.replay.series if series.layer != 1]
    assert judged(unseen, KNOWN_CRASH).verdict == "error"


def test_a_crash_excuses_only_the_requests_that_it_ended():
    def crashed():
        return evidence_of(efforts=STANDARD, crash=Crash(during="run", exception="KeyError", input="standard"))

    assert causes(cut(crashed(), "standard", 5)) == ["exception"]
    assert causes(cut(cut(crashed(), "standard", 0), "quick", 5)) == ["exception"]
    assert causes(cut(crashed(), "quick", 5)) == ["stopped-early", "exception"]
    other_ids = cut(crashed(), "standard", 5)
    other_ids.replay.fed["standard"][2] = 99
    assert causes(other_ids) == ["fed-ids", "exception"]


def test_a_crash_in_the_output_stage_is_covered_only_by_name():
    assert judged(evidence_of(crash=IN_SAMPLER), {"stage": "output"}).verdict == "crashed"
    in_files = Finding(code="missing-tensor", stage=Stage.CHECKPOINT, message="")
    result = judged(evidence_of(crash=IN_SAMPLER, checkpoint=[in_files]), {"stage": "checkpoint"})
    assert (result.verdict, result.findings[-1].at_fault) == ("crashed", "unknown")


def test_a_known_fault_in_the_output_stage_may_not_reach_more_requests():
    def stopping(*names):
        wrong = [WrongOutput(code="stopping", request=name, message="") for name in names]
        return evidence_of(efforts=STANDARD, outputs=Outputs(requests=9, wrong=wrong), greedy_requests=[*"abcd"])

    assert gate(stopping("a"), stopping("a", "sampled")) == (0, [])
    assert gate(stopping("a"), stopping("a", "b")) == (1, ["divergence-grew"])
    assert gate(stopping("sampled"), stopping("sampled", "b")) == (1, ["divergence-grew"])
    assert gate(evidence_of(efforts=STANDARD), stopping("a")) == (0, ["newly-covered"])


def test_a_request_that_is_known_to_end_early_does_not_excuse_those_of_a_lower_effort():
    old, new = (cut(evidence_of(efforts=STANDARD), "standard", 5) for _ in "ab")
    new.plan.inputs.reverse()
    assert gate(old, cut(new, "quick", 5)) == (1, ["divergence-grew"])


def test_a_figure_of_the_whole_run_is_compared_across_efforts():
    assert [*sizes.of_figure(0.5)] == ["quick"]


def test_screening_is_not_trusted_beside_a_divergence_that_the_case_may_accept():
    def needed(wrong, expect, gated=False):
        evidence = evidence_of({f"{wrong}|h.0.attn|out": [0.1]}, efforts=STANDARD)
        evidence.plan.inputs[1].group, evidence.replay.screened = "wide-batch", ["wide-0"]
        return verdict.needs_full_replay(evidence, SimpleNamespace(expect=expect, tolerance=None), gated)

    assert needed("quick", [], gated=True)
    assert [needed("quick", ["one"]), needed("quick", []), needed("standard", ["one"])] == [True, False, False]
