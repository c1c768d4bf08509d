import json
import re

import pytest

from difftest.findings import CaseResult, EngineResult, Finding, Stage, Verdict
from difftest.pytest_plugin.items import conclude

SKIP_ALL = """
import pytest

def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.skip)
"""


@pytest.fixture
def project(pytester):
    pytester.makeini("[pytest]")
    pytester.makefile(
        ".yaml",
        **{
            "cases/difftest": "engines: {vllm: , rc: {engine: sglang}}",
            "cases/a/q": "model: a/b\ndtype: [bf16, fp32]\nengines: [rc]\ntags: [slow-ish]",
            "cases/b/q": "model: a/b",
            "other/settings": "model: c/d",
        },
    )
    return pytester


def collected(pytester, *arguments):
    return [line for line in pytester.runpytest("--collect-only", "-q", *arguments).outlines if "::" in line]


def test_one_test_per_case_dtype_and_engine(project):
    tagged = ["cases/a/q.yaml::rc[bfloat16]", "cases/a/q.yaml::rc[float32]"]
    assert collected(project) == [*tagged, "cases/b/q.yaml::vllm", "cases/b/q.yaml::rc"]
    assert collected(project, "--strict-markers", "-m", "slow-ish") == tagged
    assert collected(project, "cases/b", "--difftest-engines", "sglang") == ["cases/b/q.yaml::sglang"]
    assert collected(project, "-o", "difftest_cases=other") == [
        "other/settings.yaml::vllm",
        "other/settings.yaml::sglang",
    ]
    assert not (project.path / "reports").exists()


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_bad_case_is_a_collection_error(project, workers):
    project.makeconftest(SKIP_ALL)
    project.makefile(".yaml", **{"cases/bad": "model: a/b\nengnies: [vllm]"})
    done = project.runpytest_subprocess("cases", "-n", workers)
    assert done.ret == 2
    done.stdout.fnmatch_lines(['cases/bad.yaml:2: unknown key "engnies". Did you mean "engines"?'])
    done.stdout.no_fnmatch_line("*BadUsage*")


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_session_that_compared_nothing_does_not_pass(project, workers):
    project.makeconftest(SKIP_ALL)
    assert project.runpytest_subprocess("cases", "-n", workers).ret == 3
    (report,) = project.path.glob("reports/*/report.json")
    cases = json.loads(report.read_text())["cases"]
    assert [(case["id"], case["name"], [engine["verdict"] for engine in case["engines"]]) for case in cases] == [
        ("a-q-bfloat16", "q", ["skipped"]),
        ("a-q-float32", "q", ["skipped"]),
        ("b-q", "q", ["skipped", "skipped"]),
    ]


@pytest.mark.parametrize("options", [(), ("--dist", "loadgroup")])
def test_the_engines_of_one_run_go_to_one_worker(project, options):
    project.makeconftest(SKIP_ALL)
    project.makefile(".yaml", **{f"cases/c/{name}": "model: a/b\ndtype: [bf16, fp32]" for name in "wxyz"})
    done = project.runpytest_subprocess("cases/c", "-n", "2", "-v", *options)
    ran = re.findall(r"^\[(gw\d)\].* (cases/\S+)::\w+\[(\w+)\] *$", done.stdout.str(), re.MULTILINE)
    assert (len(ran), len(set(ran)), {worker for worker, *_ in ran}) == (16, 8, {"gw0", "gw1"})


def test_a_failure_is_found_again_by_its_id_and_by_last_failed(project):
    project.makefile(".yaml", **{"cases/b/q": "model: a/b\ndtype: [bf16, fp32]\nreference: {python: ./absent}"})
    done = project.runpytest("cases/b", "-k", "rc", "-x")
    done.assert_outcomes(failed=1, deselected=2)
    assert done.ret == 3
    failed = "cases/b/q.yaml::rc[bfloat16]"
    assert collected(project, "--lf") == collected(project, failed) == [failed]


def test_a_mixed_session_keeps_the_exit_code_of_pytest(project):
    project.makeconftest(SKIP_ALL)
    project.makepyfile("def test_own(): assert True")
    assert project.runpytest().ret == 0


def test_a_project_without_cases_is_left_alone(pytester):
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--require-gpu', type=int)")
    pytester.makefile(".yaml", settings="not: a case")
    pytester.makepyfile("""
        import sys

        def test_own(pytestconfig):
            assert pytestconfig.getoption("--require-gpu") == 2
            assert "difftest.pytest_plugin" in sys.modules and "difftest.case" not in sys.modules
    """)
    done = pytester.runpytest_subprocess("--require-gpu=2")
    done.assert_outcomes(passed=1)
    assert not (pytester.path / "reports").exists()


def test_cases_are_found_from_elsewhere_without_a_configuration_file(pytester, monkeypatch):
    pytester.makefile(".yaml", **{"cases/deep/q": "model: a/b\nengines: vllm"})
    monkeypatch.chdir(pytester.path / "cases")
    assert collected(pytester, "--require-gpu", "deep/q.yaml") == ["deep/q.yaml::vllm"]


def one_engine(verdict):
    finding = Finding(code="x", stage=Stage.WEIGHTS, location="lm_head.weight", message="Never written.")
    engine = EngineResult(name="vllm", engine="vllm", verdict=verdict, reason="Why.", findings=[finding])
    return CaseResult(id="q", name="q", model="a/b", dtype=None, engines=[engine])


@pytest.mark.parametrize(
    ("verdict", "outcome", "start"),
    [
        (Verdict.EXPECTED, pytest.xfail.Exception, "Why."),
        (Verdict.SKIPPED, pytest.skip.Exception, "Why."),
        (Verdict.DIVERGED, pytest.fail.Exception, "vllm first diverges at lm_head.weight"),
        (Verdict.CRASHED, pytest.fail.Exception, "vllm crashed"),
        (Verdict.ERROR, pytest.fail.Exception, "vllm could not be tested"),
    ],
)
def test_verdicts_as_outcomes(verdict, outcome, start):
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        conclude(one_engine(verdict))
    assert raised.type is outcome
    assert raised.value.msg.startswith(start)
