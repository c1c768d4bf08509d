"""``junit.xml``: one test for each case, dtype and engine. Under the gate, a test fails only if the gate says so."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from difftest.findings import CaseResult, Verdict
from difftest.report import wording
from difftest.report.results import GateOutcome
from difftest.report.screen import escaped

_OUTCOMES = {
    Verdict.DIVERGED: "failure",
    Verdict.CRASHED: "failure",
    Verdict.ERROR: "error",
    Verdict.EXPECTED: "skipped",
    Verdict.SKIPPED: "skipped",
}


def document(results: Sequence[CaseResult], gate: GateOutcome | None = None) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="difftest")
    rejections: dict[tuple[str, str], tuple[str, list[str]]] = {}
    for change in gate.changes if gate else ():
        if change.level in ("failure", "error"):
            rejections.setdefault((change.case, change.engine), (change.level, []))[1].append(change.message)
    for result in results:
        for engine in result.engines:
            outcome = _OUTCOMES.get(engine.verdict)
            lines = [wording.headline(engine), *wording.answer(engine), *wording.other_findings(engine)]
            if rejection := rejections.pop((result.id, engine.name), None):
                outcome, lines = rejection[0], rejection[1] + lines
            elif gate and outcome == "failure":
                known = any((one.case, one.engine) == (result.id, engine.name) for one in gate.accepted)
                lead = "Known to the baseline" if known else "Not a regression"
                outcome, lines = "skipped", [f"{lead}: {lines[0]}", *lines[1:]]
            test = _add(suite, result.id, engine.name, outcome, lines)
            test.set("time", str(engine.seconds or 0))
            for line in wording.reuse(engine):
                SubElement(test, "system-out").text = escaped(line)
    for (case, name), (level, lines) in rejections.items():
        _add(suite, case, name, level, lines)
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode") + "\n"


def _add(suite: Element, case: str, name: str, outcome: str | None, lines: list[str]) -> Element:
    test = SubElement(suite, "testcase", classname=escaped(case), name=escaped(name))
    if outcome:
        SubElement(test, outcome, message=escaped(lines[0])).text = "\n".join(map(escaped, lines))
    return test
