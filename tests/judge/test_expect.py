"""An entry of `expect` covers one cause, and hides no other."""

import pytest
import yaml
from pydantic import ValidationError

from difftest.case import Expectation
from difftest.judge import expect
from difftest.trace.capture import Crash
from tests.support.evidence import evidence_of, judged

ATTENTION = {"location": "h.*.attn"}
OUTPUTS = {"quick|h.0.attn|out": [0.1], "quick|h.1.attn|out": [0.1]}
TWO_CAUSES = {"quick|h.0.attn|out": [0.1], "quick|h.1.attn|key": [0.1]}
SHAPES = Crash(exception="AssertionError: cannot load [64, 128] into [128, 128]", exception_type="AssertionError")
OTHER = Crash(exception="AssertionError: no such layer", exception_type="AssertionError")


@pytest.mark.parametrize(
    ("wrong", "entries", "verdict"),
    [
        (OUTPUTS, [ATTENTION], "expected"),
        (OUTPUTS, [{"location": "h.0.attn"}, {"location": "h.1.attn"}], "expected"),
        (OUTPUTS, [{"code": "output"}], "expected"),
        (OUTPUTS, [ATTENTION | {"code": "routing"}], "diverged"),
        (OUTPUTS, [{"message": "off by up to 0.1,"}], "expected"),
        (OUTPUTS, [{"message": "*off by*0.2*"}], "diverged"),
        (TWO_CAUSES, [ATTENTION], "diverged"),
        (TWO_CAUSES, [ATTENTION, ATTENTION], "expected"),
        (TWO_CAUSES, [ATTENTION, ATTENTION | {"code": "output"}], "expected"),
    ],
)
def test_an_entry_covers_one_cause_wherever_it_matches(wrong, entries, verdict):
    assert judged(evidence_of(wrong), *entries).verdict == verdict


def test_a_second_cause_in_the_same_module_is_named():
    evidence = evidence_of({"quick|h.0.attn|key": [0.1], "quick|h.0.attn|out": [3.0]})
    result = judged(evidence)
    result.findings = [type(finding)(**vars(finding) | {"consequence": False}) for finding in result.findings]
    expect.apply(result, [Expectation(engine="vllm", location="h.0.attn")], evidence.plan)
    assert result.verdict == "diverged"
    assert "h.0.attn (activations), with code output" in result.reason


def test_a_pinned_crash_covers_no_other():
    pinned = {"stage": "load", "code": "exception", "message": "cannot load [64, 128] into"}
    known = judged(evidence_of(crash=SHAPES), pinned)
    assert (known.verdict, known.notes) == ("expected", [])
    assert judged(evidence_of(crash=OTHER), pinned).verdict == "crashed"
    assert judged(evidence_of(crash=Crash(kind="killed", exception=SHAPES.exception)), pinned).verdict == "crashed"
    assert 'with code exception whose message has "cannot' in judged(evidence_of(), pinned).reason


def test_a_crash_that_follows_from_a_known_cause_can_be_pinned_too():
    def after_nan(text):
        return evidence_of({"quick|h.0.attn|out": [float("nan")]}, crash=Crash(during="run", exception=text))

    entries = [{"code": "not-finite"}, {"code": "exception", "message": "probability"}]
    assert judged(after_nan("RuntimeError: probability tensor"), *entries).verdict == "expected"
    assert judged(after_nan("KeyError: 1"), *entries).verdict == "crashed"


def test_a_crash_that_is_not_pinned_is_covered_and_the_note_pins_it():
    result = judged(evidence_of(crash=SHAPES), {"stage": "load"})
    assert result.verdict == "expected"
    (note,) = result.notes
    pinned = yaml.safe_load("{" + note.partition("add: ")[2] + "}")
    assert [judged(evidence_of(crash=crash), pinned).verdict for crash in (SHAPES, OTHER)] == ["expected", "crashed"]


def test_a_misspelt_code_is_refused():
    with pytest.raises(ValidationError, match='Did you mean "sliding-window"'):
        Expectation(engine="vllm", code="sliding_window")
