"""Shards, through the commands and pytest. The runner is stubbed, since only the division of runs is tested."""

import json
import shutil
from pathlib import Path
from random import Random

import pytest
from typer.testing import CliRunner

from difftest import api
from difftest.cli.app import app
from difftest.errors import BadUsage
from difftest.findings import CaseResult, EngineResult, Verdict
from difftest.report.shards import divide
from difftest.runner import Runner

GATE = ("gate", "--baseline", "baseline.json")
IDS = ["a-bfloat16", "a-float32", "b-bfloat16", "c-float32"]
CONFTEST = """
from difftest.runner import Runner
from {module} import matching

Runner.run = matching
"""


def matching(runner, case, dtype, only=None):
    dtype = dtype or "bfloat16"
    names = [setup.name for setup in case.candidates if only in (None, setup.name)]
    engines = [EngineResult(name=name, engine=name, verdict=Verdict.MATCH) for name in names]
    return CaseResult(id=f"{case.name}-{dtype}", name=case.name, model="a/b", dtype=dtype, engines=engines)


@pytest.fixture
def project(pytester, monkeypatch):
    def last_first(runner, runs):
        return reversed([(index, matching(runner, *run)) for index, run in enumerate(runs)])

    monkeypatch.setattr(Runner, "run", matching)
    monkeypatch.setattr(Runner, "run_all", last_first)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    pytester.makeini("[pytest]")
    cases = {"a": "dtype: [bf16, fp32]", "b": "", "c": "dtype: fp32\ntags: [late]"}
    pytester.makefile(".yaml", **{f"cases/{name}": f"model: a/b\n{text}" for name, text in cases.items()})
    assert difftest(*GATE, "cases", "--update").exit_code == 0
    return pytester


def difftest(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def shards(count, *arguments, name="s", command=("run",)):
    folders = [f"{name}{index}" for index in range(1, count + 1)]
    for index, folder in enumerate(folders, 1):
        done = difftest(*command, "cases", "--shard", f"{index}/{count}", "--out", folder, *arguments)
        assert done.exit_code == 0, done.stdout
    return folders


def report(folder):
    return json.loads(Path(folder, "report.json").read_text())


def ids(folder):
    return [case["id"] for case in report(folder)["cases"]]


@pytest.mark.parametrize("count", [1, 2, 5, 14, 20])
def test_every_run_is_in_one_shard_in_any_order(count):
    runs, random = {(name, dtype) for name in "abcdeAé" for dtype in (None, "float32")}, Random(0)
    parts = [divide(random.sample(list(runs), len(runs)), [], index + 1, count) for index in range(count)]
    sizes = [len(assigned) for _, assigned in parts]
    assert (set().union(*(assigned for _, assigned in parts)), sum(sizes)) == (runs, len(runs))
    assert max(sizes) - min(sizes) <= 1
    assert sizes == [shard.size for shard, _ in parts]
    assert len({shard.digest for shard, _ in parts}) == 1


@pytest.mark.parametrize("command", [("run",), GATE])
@pytest.mark.parametrize("count", [1, 3, 6])
def test_shards_merge_into_the_full_run(project, command, count):
    folders = shards(count, command=command)
    assert difftest("gate", "--baseline", "merged.json", "--update", "--out", "all", "--from", *folders).exit_code == 0
    assert (sorted(ids("all")), report("all")["shard"]) == (IDS, None)
    assert Path("merged.json").read_text() == Path("baseline.json").read_text()


@pytest.mark.parametrize("update", [(), ("--update",)])
def test_anything_but_one_complete_set_is_refused(project, update, monkeypatch):
    shards(6)
    shards(2, name="half")
    shards(2, "--dtype", "fp16", name="other")
    shards(2, "--engines", "vllm", name="vllm")
    shards(2, "--layers", "1", "--timeout", "5", name="short")
    shards(2, "--served", name="served")
    with monkeypatch.context() as older:
        older.setattr("difftest.report.shards.__version__", "0.0.1")
        shards(2, name="older")
    shutil.copytree("half1", "copy")
    shutil.copytree("half2", "cut")
    Path("cut/report.json").write_text(json.dumps(report("cut") | {"cases": report("cut")["cases"][:1]}))
    before = Path("baseline.json").read_text()
    refused = {
        "half1": "lacks shard 2/2",
        "s1 s2 s3 s4 s5": "lacks shard 6/6",
        "half1 half2 copy": "half1 and copy are both shard 1/2",
        "half1 half2 half1": "both shard 1/2",
        "half1 s2": "the same N",
        "half1 other2": "different lists of cases",
        "half1 older2": "version of difftest",
        "half1 short2": "half1 ran with no flags, and short2 with --layers 1[.]",
        "served1 half2": "served1 ran with --served, and half2 with no flags",
        "half1 vllm2": "lacks shard 2/2 for sglang, vllm",
        "half1 cut": "not all of shard 2/2",
    }
    for folders, message in refused.items():
        with pytest.raises(BadUsage, match=message):
            difftest(*GATE, *update, "--from", *folders.split())
    assert Path("baseline.json").read_text() == before


def test_a_matrix_of_engines_and_shards(project):
    folders = [folder for name in ("vllm", "sglang") for folder in shards(2, "--engines", name, name=name)]
    assert difftest(*GATE, "--from", *folders).exit_code == 0


def test_the_gate_says_which_results_were_reused(project):
    folders, content = shards(2), report("s2")
    content["cases"][0]["engines"][0]["reused"] = "2030-01-01T00:00:00+00:00"
    Path("s2/report.json").write_text(json.dumps(content))
    done = difftest(*GATE, "--out", "all", "--from", *folders)
    assert (done.exit_code, "a-float32, vllm: Judged from a stored trace" in done.stdout) == (0, True)
    assert [(change["level"], change["code"]) for change in report("all")["gate"]["changes"]] == [("note", "reused")]


def test_a_gate_on_one_shard_reports_its_missing_runs_and_deleted_cases(project):
    def missed(*arguments):
        assert difftest(*GATE, "cases", "--shard", "1/2", "--out", "o", *arguments).exit_code == 1
        return [(change["case"], change["engine"]) for change in report("o")["gate"]["changes"]]

    assert missed("--engines", "vllm") == [("a-bfloat16", "sglang"), ("b-bfloat16", "sglang")]
    Path("cases/c.yaml").unlink()
    assert missed() == [("c-float32", "sglang"), ("c-float32", "vllm")]
    with pytest.raises(BadUsage, match="only a part"):
        difftest(*GATE, "cases", "--shard", "1/2", "--update")
    with pytest.raises(BadUsage, match="runs nothing"):
        difftest(*GATE, "--from", "o", "--shard", "1/2")


@pytest.mark.parametrize("text", ["0/2", "3/2", "1/0", "1", "a/b", "", "1/2/3", "-1/2"])
def test_a_bad_shard(project, text):
    with pytest.raises(BadUsage, match="--shard: expected I/N"):
        difftest("run", "cases", "--shard", text)
    assert project.runpytest(f"--difftest-shard={text}").ret == pytest.ExitCode.USAGE_ERROR


def test_a_capture_keeps_its_order_and_its_shard(project):
    for index, expected in {"1/2": ["a-bfloat16", "b-bfloat16"], "5/5": []}.items():
        assert difftest("capture", "cases", "--shard", index, "--out", "capture").exit_code == 0
        assert difftest("compare", "capture", "--out", "judged").exit_code == 0
        assert ids("judged") == expected
        with pytest.raises(BadUsage, match="lacks shard"):
            difftest(*GATE, "--update", "--from", "judged")


def test_the_api_keeps_the_order_given(project):
    assert [case["id"] for case in api.run("cases").cases] == IDS


def test_pytest_divides_as_the_command_does(project, monkeypatch):
    folders = shards(5)
    for index, folder in enumerate(folders, 1):
        assert project.runpytest("--difftest-shard", f"{index}/5", "--difftest-out", f"p{index}").ret == 0
        assert (ids(f"p{index}"), report(f"p{index}")["shard"]) == (ids(folder), report(folder)["shard"])
    assert project.runpytest("-m", "not late", "--difftest-shard", "2/2", "--difftest-out", "some").ret == 0
    assert (ids("some"), report("some")["shard"]["runs"]) == (["a-float32"], 3)

    project.makeconftest(CONFTEST.format(module=__name__))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    for index in (4, 5):
        shutil.rmtree(f"p{index}")
        options = ("--difftest-shard", f"{index}/5", "--difftest-out", f"p{index}")
        assert project.runpytest_subprocess("-n", "1", *options).ret == 0
    assert difftest(*GATE, "--from", "p1", "p2", "p3", "p4", "p5").exit_code == 0


def test_only_run_the_api_and_pytest_reuse_traces(project, monkeypatch):
    asked, opened = [], Runner.__init__

    def recording(runner, out, options, **callbacks):
        asked.append(options.reuse)
        opened(runner, out, options, **callbacks)

    monkeypatch.setattr(Runner, "__init__", recording)
    difftest("run", "cases"), api.run("cases"), project.runpytest()
    difftest("run", "cases", "--no-cache"), api.run("cases", cache=False), project.runpytest("--difftest-no-cache")
    difftest(*GATE, "cases"), difftest("capture", "cases")
    assert asked == [True] * 3 + [False] * 5
