"""External interruptions: signals, killed processes, no memory, a full disk, an unreachable hub and another run."""

import contextlib
import itertools
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from difftest.case import load_case
from difftest.cli.app import app
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Verdict
from difftest.report.json_file import read_report
from difftest.runner import Runner, started_engine
from difftest.runner.process import post_mortem
from difftest.runner.store import Store
from tests.support.planted import case_file, command, is_running, setup, wait_for, writing_to

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hard-links")]

HANG = "failures:say_hello_and_hang"


def cases(folder, **setups):
    """Write one case per name, with transformers as its engine."""
    for name, keys in setups.items():
        (folder / name).mkdir(parents=True)
        case_file(folder / name, {"hf": keys})
    return folder


def results(out):
    with contextlib.suppress(FileNotFoundError):
        return {case["name"]: case["engines"][0] for case in json.loads((out / "report.json").read_text())["cases"]}
    return {}


def hung_in(logs):
    texts = ((log, log.read_text(errors="replace")) for log in logs.glob("*/*.log"))
    found = ((log, re.search(r"planted hang in (\d+)", text)) for log, text in texts)
    return next(((log, psutil.Process(int(match[1]))) for log, match in found if match), None)


def driving(*arguments):
    return driving_program(*command(*arguments))


@contextlib.contextmanager
def driving_program(*words):
    with psutil.Popen(
        words,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as driver:
        try:
            yield driver
        finally:
            if driver.poll() is None:
                driver.kill()


@pytest.fixture
def temporary(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # short, for sockets
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_keeps_what_it_finished_and_leaves_nothing_else(tmp_path, temporary, monkeypatch, number):
    monkeypatch.setenv("DIFFTEST_JOBS", "2")
    folder, out = cases(tmp_path / "cases", hangs=setup("hf", HANG), sound={}), tmp_path / "out"
    with driving(folder, out) as driver:

        def finished():
            return results(out).get("sound", {}).get("verdict") == "match" and hung_in(out / "logs")

        assert wait_for(lambda: driver.poll() is not None or finished(), 600) is not True, driver.stdout.read()
        processes = driver.children(recursive=True)
        driver.send_signal(number)
        terminal = driver.communicate()[0]
    assert wait_for(lambda: not any(map(is_running, processes)), 5)
    assert {name: result["verdict"] for name, result in results(out).items()} == {"hangs": "error", "sound": "match"}
    assert len(Store().sizes()) == 1
    with pytest.raises(BadUsage, match="its run ended before hangs-float32 was tested"):
        read_report(out)
    if number == signal.SIGKILL:
        assert list(temporary.glob("difftest-*"))
        with Runner(out):
            pass
    else:
        assert (driver.returncode, terminal.splitlines()[-1]) == (128 + number, "Interrupted.")
        assert "Traceback" not in terminal
    assert list(temporary.glob("difftest-*")) == []


def test_a_stopped_pytest_keeps_what_it_finished_and_leaves_nothing_else(tmp_path, temporary):
    cases(tmp_path / "cases", first={}, second=setup("hf", HANG))
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    out = tmp_path / "out"
    with driving_program(sys.executable, "-m", "pytest", tmp_path / "cases", f"--difftest-out={out}") as driver:
        assert wait_for(lambda: driver.poll() is not None or hung_in(out / "logs"), 600) is not True
        processes = driver.children(recursive=True)
        driver.terminate()
        terminal = driver.communicate()[0]
    assert driver.returncode == pytest.ExitCode.INTERRUPTED, terminal
    assert wait_for(lambda: not any(map(is_running, processes)), 5)
    assert {name: result["verdict"] for name, result in results(out).items()} == {"first": "match", "second": "error"}
    assert list(temporary.glob("difftest-*")) == []


def test_a_killed_worker_fails_only_the_running_case(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFTEST_JOBS", "1")
    folder, out = cases(tmp_path / "cases", a={}, b=setup("hf", HANG), c={}), tmp_path / "out"
    with driving(folder, out) as driver:
        hung = wait_for(lambda: driver.poll() is not None or hung_in(out / "logs"), 600)
        assert hung is not True, driver.stdout.read()
        processes, supervisor = driver.children(recursive=True), hung[1].parent()
        for process in (supervisor.parent(), supervisor):
            process.kill()
        terminal = driver.communicate()[0]
    assert driver.returncode == 3, terminal
    assert [result["verdict"] for result in results(out).values()] == ["match", "error", "match"]
    assert "engine's supervisor process was killed" in results(out)["b"]["reason"]
    assert wait_for(lambda: not any(map(is_running, processes)), 5)


def test_a_disk_that_fills_under_the_report_leaves_the_last_complete_one(tmp_path, temporary, monkeypatch):
    folder, out, write = cases(tmp_path / "cases", a={}, b={}), tmp_path / "out", Path.write_text

    def half_written(path, text, **options):
        if path.parent != out or results(out).get("a", {}).get("verdict") != "match":
            return write(path, text, **options)
        write(path, text[: len(text) // 2], **options)
        return write(Path("/dev/full"), text, **options)

    monkeypatch.setenv("DIFFTEST_JOBS", "1")
    monkeypatch.setattr(Path, "write_text", half_written)
    before = set(psutil.Process().children())
    with pytest.raises(CouldNotTest, match=r"report\.json: cannot be written: No space left on device"):
        CliRunner().invoke(app, ["run", str(folder), "--out", str(out)], catch_exceptions=False)
    assert set(psutil.Process().children()) <= before
    assert {name: result["verdict"] for name, result in results(out).items()} == {"a": "match", "b": "error"}
    assert (list(out.glob(".*")), list(temporary.glob("difftest-*")), len(Store().sizes())) == ([], [], 1)
    with pytest.raises(BadUsage, match="its run ended before b-float32 was tested"):
        read_report(out)


@pytest.fixture
def killing(runner, tmp_path):
    """A function that runs a case whose engine hangs, and kills the processes in `choose(hung_process)`."""

    def run(engine, choose):
        case = load_case(case_file(tmp_path, {engine: setup(engine, HANG)}))
        logs = runner.resources.logs / f"{case.name}-float32"

        def kill():
            log = logs / f"{engine}.log"
            match = wait_for(lambda: log.exists() and re.search(rb"planted hang in (\d+)", log.read_bytes()), 600)
            for process in choose(psutil.Process(int(match[1]))):
                process.kill()

        with ThreadPoolExecutor(1) as pool:
            killed = pool.submit(kill)
            (result,) = runner.run(case, "float32").engines
            killed.result()
        assert writing_to(result.log) == []
        return result

    return run


def worker_and_supervisor(process):
    return list(itertools.takewhile(lambda parent: parent != psutil.Process(), process.parents()))[::-1][:2]


@pytest.mark.parametrize(("engine", "first"), [("sglang", 1), ("hf", 0)], ids=["supervisor", "worker and supervisor"])
def test_a_killed_worker_is_not_an_engine_crash_and_the_next_case_runs(killing, run, engine, first):
    result = killing(engine, lambda process: worker_and_supervisor(process)[first:])
    assert (result.verdict, result.findings) == (Verdict.ERROR, [])
    assert "engine's supervisor process was killed" in result.reason
    assert run("qwen3", engine).verdict is Verdict.MATCH


def test_an_out_of_memory_kill_is_not_a_crash(killing, monkeypatch, engine):
    def simulate_oom_kill(process):
        counted = post_mortem._oom_kills() + 1
        monkeypatch.setattr(post_mortem, "_oom_kills", lambda: counted)
        return [process]

    result = killing(engine, simulate_oom_kill)
    assert (result.verdict, result.findings) == (Verdict.ERROR, [])
    assert "ran out of memory" in result.reason


def test_dying_on_a_disk_too_full_for_a_crash_dump_is_not_a_crash(killing, monkeypatch):
    def fill(process):
        full = SimpleNamespace(disk_usage=lambda path: shutil.disk_usage(path)._replace(free=0))
        monkeypatch.setattr(started_engine, "shutil", full)
        return [process]

    result = killing("hf", fill)
    assert (result.verdict, result.findings) == (Verdict.ERROR, [])
    assert re.search("The disk of .* is full. Free some space, or set TMPDIR", result.reason)


def test_an_unreachable_hub_fails_only_the_case_that_needs_it(tmp_path, monkeypatch):
    folder, out = cases(tmp_path / "cases", sound={}), tmp_path / "out"
    (folder / "remote.yaml").write_text("model: owner/not-downloaded\nengines: [hf]\n")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        with driving(folder, out) as driver:
            terminal = driver.communicate()[0]
    assert driver.returncode == 3, terminal
    assert {name: result["verdict"] for name, result in results(out).items()} == {"remote": "error", "sound": "match"}
    assert '"owner/not-downloaded" is not a folder, and could not be fetched from the hub' in terminal


def test_two_runs_at_once_share_a_store_but_not_a_folder(tmp_path, temporary):
    folder, outs = cases(tmp_path / "cases", sound={}), [tmp_path / "first", tmp_path / "second"]
    with driving(folder, outs[0]) as first, driving(folder, outs[1]) as second:
        assert wait_for(lambda: results(outs[0]), 600)
        first.suspend()
        with driving(folder, outs[0]) as intruder:
            assert "Another run of difftest is writing to" in intruder.communicate()[0]
        first.resume()
        terminals = [driver.communicate()[0] for driver in (first, second)]
    assert [driver.returncode for driver in (first, second, intruder)] == [0, 0, 2], terminals
    assert [results(out)["sound"]["verdict"] for out in outs] == ["match", "match"]
    assert len(list(Store().folder.iterdir())) == 1
    with driving(folder, outs[0]) as third:
        assert "match (reused)" in third.communicate()[0]
    assert list(temporary.glob("difftest-*")) == []
