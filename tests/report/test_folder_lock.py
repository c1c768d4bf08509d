"""No two runs write to one folder at once."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from difftest import api
from difftest.cli.app import app
from difftest.errors import BadUsage
from difftest.findings import CaseResult, EngineResult, Verdict
from difftest.report.folder import locked_folder
from difftest.runner import Runner

TAKEN = "Another run of difftest is writing to"
GATE = "gate --baseline baseline.json --update"
COMMANDS = [
    "run cases",
    f"{GATE} cases",
    f"{GATE} --from finished",
    "capture cases",
    "compare captured",
    "bisect cases/a.yaml",
]


def difftest(command):
    return CliRunner().invoke(app, command, catch_exceptions=False)


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def is_free(folder):
    try:
        with locked_folder(folder, folder):
            return True
    except BadUsage:
        return False


@pytest.fixture
def project(pytester, monkeypatch):
    """A project in which every case matches, provided that its run has locked the folder."""

    def matching(runner, case, dtype, only=None):
        verdict = Verdict.ERROR if is_free(runner.resources.logs.parent) else Verdict.MATCH
        engines = [EngineResult(name="hf", engine="hf", verdict=verdict)]
        return CaseResult(id="a-float32", name="a", model="a/b", dtype=dtype, engines=engines)

    monkeypatch.setattr(Runner, "run", matching)
    monkeypatch.setattr(Runner, "run_all", lambda runner, runs: [(0, matching(runner, *runs[0]))])
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    pytester.makeini("[pytest]")
    case = "model: {tiny: llama}\ndtype: fp32\nengines: [hf]\nreference: {python: ./absent}"
    pytester.makefile(".yaml", **{"cases/a": case})
    return pytester


@pytest.fixture
def busy(project):
    """A folder that a run is writing to. Nothing in it may change."""
    with locked_folder(project.path / "busy", project.path) as folder:
        (folder / "logs").mkdir()
        for name in ("report.json", "capture.json", "repro.yaml", "logs/hf.log"):
            (folder / name).write_text("the first run's")
        before = files(folder)
        yield folder
        assert files(folder) == before


@pytest.mark.parametrize("command", COMMANDS)
def test_a_second_command_is_refused(busy, command):
    assert difftest("run cases --out finished").exit_code == 0
    difftest("capture cases --out captured")
    words = [sys.executable, "-m", "difftest", *command.split(), "--out", "busy"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 2, done.stderr
    assert f"{TAKEN} {busy}. Wait for it, or name another folder" in done.stderr
    assert not (busy.parent / "baseline.json").exists()


def test_git_is_not_told_that_a_refused_commit_is_bad(busy):
    done = difftest("bisect cases/a.yaml --git-bisect --out busy")
    assert (done.exit_code, TAKEN in done.output) == (125, True)


def test_a_second_call_is_refused(busy):
    with pytest.raises(api.DifftestError, match=TAKEN):
        api.run("cases", out="busy")


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_second_pytest_is_refused_before_any_case_starts(project, busy, workers):
    project.makeconftest("def pytest_runtest_call():\n    open('started', 'w').close()")
    done = project.runpytest_subprocess("cases", "-n", workers, "--difftest-out", "busy")
    assert (done.ret, TAKEN in done.stdout.str() + done.stderr.str()) == (2, True)
    assert not (project.path / "started").exists()


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_pytest_with_no_case_needs_no_folder(project, busy, workers):
    project.makepyfile(test_other="def test_other(): pass")
    assert project.runpytest_subprocess("-k", "test_other", "-n", workers, "--difftest-out", "busy").ret == 0


def test_each_run_locks_the_folder_and_releases_it(project):
    for _ in range(2):
        assert api.run("cases", out="out").passed
        assert project.runpytest("cases", "--difftest-out", "out").ret == 0
        for command in ("run cases", f"{GATE} cases", "bisect cases/a.yaml --git-bisect"):
            assert difftest(f"{command} --out out").exit_code == 0
    assert api.run("cases").passed


def test_a_failed_run_releases_the_lock(project, monkeypatch):
    monkeypatch.setenv("DIFFTEST_JOBS", "many")
    with pytest.raises(BadUsage, match="DIFFTEST_JOBS"):
        api.run("cases", out="out")
    assert is_free(project.path / "out")


def test_a_process_that_outlives_the_run_does_not_keep_the_lock(tmp_path, monkeypatch):
    descriptors, lock = [], fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda descriptor, how: (descriptors.append(descriptor), lock(descriptor, how)))
    with locked_folder(tmp_path, tmp_path):
        assert not os.get_inheritable(descriptors[0])
        # The child has a copy of the descriptor, as a forked process would.
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=descriptors)
    with child:
        assert is_free(tmp_path)


def test_a_file_system_without_locks_is_still_used(tmp_path, monkeypatch):
    def refuse(descriptor, how):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with locked_folder(tmp_path, tmp_path) as folder:
        assert folder == tmp_path
