"""report.html in a real browser, and the other reports in real parsers."""

import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from difftest.errors import ExitCode
from difftest.findings import CaseResult, EngineResult, Finding, Gap, Stage, Verdict
from difftest.judge import Evidence
from difftest.judge.profile import profile
from difftest.report import markdown
from difftest.report.json_file import read_report
from difftest.report.results import Change, GateOutcome, with_arguments
from difftest.trace.capture import Processed
from difftest.trace.plan import Plan, PlannedInput, Point
from difftest.trace.replay import Replay, Series
from tests.support.reports import write_reports

MARKUP = '</code></title><u id="mine">a</u> | **b** [c](d) ``` ]]> &amp; [red]'
ODD = f"{MARKUP}\x1b[2J\x00\u202e\ud800\uffff\n```\n# heading"
SHOWN = MARKUP + r"\x1b[2J\x00\u202e\ud800\uffff"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


def result(text="plain", error=0.5):
    """Return a result with `text` in every free-text field, and `error` in the second of three layers."""
    points = [Point(name=f"{text}.{layer}", kind="block", layer=layer) for layer in range(3)]
    rows = {
        "input": text,
        "side": "out",
        "positions": [0, 1],
        "steps": [0, 1],
        "noise": [0.004] * 2,
        "dtype": "bfloat16",
    }
    series = [
        Series(point=point.name, order=point.layer, layer=point.layer, error=[0.004, off], **rows)
        for point, off in zip(points, (0.004, error, 0.004), strict=True)
    ]
    inputs = [PlannedInput(name=text, ids=[1], decode_ids=[3])]
    plan = Plan(dtype="bfloat16", inputs=inputs, points=points, reference=text, token_text={"1": text})
    measures = {
        "profile": profile(Evidence(plan=plan, replay=Replay(series=series), processed=Processed(ids={text: [2]}))),
        "settings": {"table": [{"setting": text, "layers": "0-2", "reference": "8", "engine": "none", "same": False}]},
        "cache": {
            "shapes": [{"kind": text, "layers": [0], "reference": [2, 8], "allocated": [2, 4], "expected": None}]
        },
    }
    finding = Finding(code=text, stage=Stage.ACTIVATIONS, location=text, input=text, message=text)
    facts = dict.fromkeys(("engine", "version", "device", "model_file", "log"), text) | {"notes": [text]}
    wrong = EngineResult(
        name=text, verdict=Verdict.DIVERGED, findings=[finding, replace(finding)], measures=measures, **facts
    )
    matching = EngineResult(name="matching", verdict=Verdict.MATCH, gaps=[Gap(stage=Stage.CACHE, reason=text)], **facts)
    case = CaseResult(
        id=text, name=text, model=text, dtype=text, reference=text, notes=[text], engines=[matching, wrong]
    )
    return with_arguments(case, [text])


def gate(text, *names):
    changes = [Change("failure", "not-run", text, name, text) for name in names]
    return GateOutcome(text, ExitCode.DIVERGED, "weighed", changes)


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
    assert chromium, "These tests need Chromium on the PATH. .ci/run installs it."
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as launched:
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    def open_page(results, outcome=None, **options):
        page, requests = browser.new_page(offline=True, **options), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := write_reports(tmp_path, results, outcome).as_uri())
        assert requests == [address]
        return page

    return open_page


@pytest.mark.parametrize("error", [0.5, float("inf")])
def test_the_page_shows_a_divergence_without_colour(show, tmp_path, error):
    write_reports(tmp_path, [result(error=error)])
    page = show(read_report(tmp_path))
    assert page.locator("#matrix .verdict").all_inner_texts() == ["✓ match", "✗ diverged"]
    assert page.locator("h3").first.inner_text() == "✗ plain first diverges at plain"
    assert page.locator(".command code").all_inner_texts() == [
        "difftest run plain",
        "difftest bisect plain --engine plain",
    ]
    assert page.locator(".depth .over").text_content().startswith("plain.1: ")
    over, limit, clean = (
        page.locator(f".depth {shape}").first.bounding_box() for shape in (".over", ".limit", "circle")
    )
    assert over["y"] < limit["y"] < clean["y"]
    assert page.locator(".heat > svg .hatched").is_visible()
    assert page.locator(".tokens td.differs small").all_inner_texts() == ["1", "2"]
    assert page.locator(".settings td").all_text_contents() == ["plain", "0-2", "8", "≠", "none"]
    assert page.locator(".caches td").all_text_contents() == ["plain", "0", "[2, 8]", "[2, 4]", ""]


CONTRASTS = r"""() => {
  const light = colour => colour.match(/[\d.]+/g).slice(0, 3).map(part => ((part / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, at) => sum + part * [0.2126, 0.7152, 0.0722][at], 0.05);
  const ground = light(getComputedStyle(document.body).backgroundColor);
  const inks = [...document.querySelectorAll("body *")].map(element => light(getComputedStyle(element).color));
  return [ground, Math.min(...inks.map(ink => Math.max(ink / ground, ground / ink)))];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_hundred_cases_are_readable_on_a_narrow_screen(show, scheme):
    cases = [replace(result(), id=f"case-{number}", engines=result().engines[:1]) for number in range(99)]
    page = show([*cases, result()], gate("a", "b"), color_scheme=scheme, viewport={"width": 400, "height": 700})
    assert page.locator("#matrix td:first-child").all_inner_texts()[:2] == ["plain", "case-0"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    ground, contrast = page.evaluate(CONTRASTS)
    assert (ground < 0.5, contrast >= 4.5) == (scheme == "dark", True)
    page.get_by_role("link", name="case-98").click()
    assert page.locator(":target h2").inner_text().startswith("case-98")


def test_text_is_escaped_in_the_page(show):
    page = show([result(ODD)], gate(ODD, ODD))
    assert page.locator("u, script").count() == 0
    assert page.locator("article .line").first.inner_text() == SHOWN
    assert page.locator(".depth .over").text_content().startswith(SHOWN)


def test_the_verdict_is_shown_when_the_figures_are_unreadable(show):
    case = result()
    case.engines[1].measures = {"profile": {"depth": [1]}}
    assert "cannot draw the figures" in show([case]).locator("article.diverged").inner_text()


def test_text_is_escaped_in_markdown():
    def tokens(text):
        parsed = MarkdownIt().enable("table").parse(markdown.summary([result(text)], gate(text, text)))
        return [token for block in parsed for token in (block, *(block.children or ()))]

    assert [token.type for token in tokens(ODD)] == [token.type for token in tokens("plain")]
    assert next(token.content for token in tokens(ODD) if token.type == "fence").startswith(SHOWN)


def test_the_step_summary_is_appended_to_and_stays_within_its_limit(tmp_path, monkeypatch):
    step = tmp_path / "step.md"
    step.write_text("Earlier.")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(step))
    case = result("\U0001f600" * 3000)
    case.engines[1].measures = {}
    write_reports(tmp_path, [case] * 60)
    assert step.read_text().startswith("Earlier.\n## difftest: 60 match, 60 diverged")
    assert step.read_text().endswith("The rest is in report.html.\n")
    assert step.stat().st_size < 2**20


def test_junit_follows_the_verdicts_or_else_the_gate(tmp_path):
    def outcomes(outcome):
        write_reports(tmp_path, [result(ODD)], outcome)
        suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
        assert (suite.get("failures"), suite.find("testcase").get("classname")[: len(SHOWN)]) == ("1", SHOWN)
        return [[child.tag for child in test] for test in suite]

    assert outcomes(None) == [[], ["failure"]]
    assert outcomes(gate(ODD, "removed")) == [[], ["skipped"], ["failure"]]
