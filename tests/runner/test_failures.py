"""Engines that raise, hang or are killed, and drivers that are killed."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from difftest.case import load_case
from difftest.findings import Stage, Verdict
from tests.support.planted import case_file, command, is_running, setup, wait_for, writing_to
from tests.support.sockets import listening_beyond_loopback

pytestmark = pytest.mark.slow

ENGINES = ("vllm", "sglang")
MLP = "model.layers.1.mlp"
PATCHES = (
    "raise_in_prefill",
    "upset_torch_in_decode",
    "sigkill_in_decode",
    "segfault_in_prefill",
    "nan_then_sampler",
    "exhaust_memory",
    "fill_the_disk",
    "need_a_gpu",
    "break_the_observer",
)


def results_of(runner, path):
    return {result.name: result for result in runner.run(load_case(path), "float32").engines}


@pytest.fixture(scope="module")
def one_case(runner, tmp_path_factory):
    """The results of one case with every failure on both engines, followed by a working setup."""
    folder = tmp_path_factory.mktemp("failures")
    (folder / "broken.py").write_text("import no_such_package\n\ndef apply(model): ...\n", encoding="utf-8")
    setups = {f"{engine}-{name}": setup(engine, f"failures:{name}") for engine in ENGINES for name in PATCHES}
    for engine in ENGINES:
        setups[f"{engine}-misspelt"] = {"engine": engine, "args": {"load_fromat": "auto"}}
        setups[f"{engine}-unimportable"] = {"engine": engine, "patch": "broken.py:apply"}
    return results_of(runner, case_file(folder, setups | {"sound": {"engine": "vllm"}}))


def crash_of(result, code, phase, location=MLP):
    assert result.verdict is Verdict.CRASHED, result.reason
    crash = result.first_divergence
    assert (crash.code, crash.phase, crash.location) == (code, phase, location), crash.message
    assert writing_to(result.log) == []
    for pid in re.findall(r"detached process (\d+)", log_of(result)):
        assert not psutil.pid_exists(int(pid))
    return crash


def log_of(result):
    return Path(result.log).read_text(encoding="utf-8", errors="replace")


def test_an_exception_in_prefill_is_traced_to_its_root(one_case, engine):
    result = one_case[f"{engine}-raise_in_prefill"]
    crash = crash_of(result, "exception", "prefill")
    assert crash.message.startswith("KeyError: 'planted key'\nIt surfaced as RuntimeError: planted wrapper\n")
    assert re.search(rf"Raised in \S+look_up, \S*failures.py:\d+, called from \S+, {engine}/", crash.message)
    assert f"Current module: {MLP} (" in crash.message
    assert (crash.at_fault, crash.layer, crash.position) == ("engine", 1, 0)
    assert "planted wrapper" in log_of(result)
    assert "detached process" in log_of(result)


def test_what_torch_raises_in_decode_is_blamed_on_the_engine(one_case, engine):
    result = one_case[f"{engine}-upset_torch_in_decode"]
    crash = crash_of(result, "exception", "decode", MLP)
    assert "shapes cannot be multiplied" in crash.message.splitlines()[0]
    assert re.search(rf"Raised in \S+, {engine}/", crash.message)
    assert f"Current module: {MLP}.gate_up_proj" in crash.message
    assert crash.at_fault == "engine"
    assert result.coverage[Stage.ACTIVATIONS] > 0


def test_a_killed_engine_is_located(one_case, engine):
    crash = crash_of(one_case[f"{engine}-sigkill_in_decode"], "killed", "decode")
    assert crash.message.startswith("The engine's process was killed by SIGKILL.")
    assert crash.at_fault == "unknown"


def test_a_segfault_has_a_frame(one_case, engine):
    result = one_case[f"{engine}-segfault_in_prefill"]
    crash = crash_of(result, "killed", "prefill")
    assert "Segmentation fault" in crash.message
    assert "Died in read_null, failures.py:" in crash.message
    assert "in read_null" in log_of(result)


def test_other_engines_still_run_and_a_note_says_how_far_they_got(one_case, engine):
    assert one_case["sound"].verdict is Verdict.MATCH
    (note,) = (note for note in one_case[f"{engine}-raise_in_prefill"].notes if note.startswith("Got further"))
    assert "sound ran every input" in note
    assert f"{engine}-sigkill_in_decode got as far as decode" in note
    assert "segfault_in_prefill" not in note


def test_a_nan_is_named_where_it_starts_though_the_sampler_crashes(one_case, engine):
    result = one_case[f"{engine}-nan_then_sampler"]
    crash_of(result, "not-finite", "prefill", "model.layers.0.mlp")
    assert [finding.code for finding in result.findings if not finding.consequence] == ["not-finite"]
    assert result.findings[-1].code == "exception"
    assert "probability tensor contains" in result.findings[-1].message


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("exhaust_memory", "Out of memory"),
        ("fill_the_disk", "No space left on device"),
        ("need_a_gpu", "Run it on a GPU."),
        ("break_the_observer", "difftest itself failed: TypeError"),
        ("misspelt", 'has no argument "load_fromat". Did you mean "load_format"?'),
        ("unimportable", "broken.py:apply cannot be loaded: ModuleNotFoundError"),
    ],
)
def test_what_is_not_the_engines_fault_is_an_error(one_case, engine, name, reason):
    result = one_case[f"{engine}-{name}"]
    assert (result.verdict, result.findings) == (Verdict.ERROR, [])
    assert reason in result.reason
    assert writing_to(result.log) == []


@pytest.mark.parametrize(("engine", "patch"), [("vllm", "hang_in_a_kernel"), ("sglang", "hang_in_python")])
def test_a_hung_engine_is_located(one_case, runner, tmp_path, engine, patch):
    timeout = 2 + 2 * one_case[f"{engine}-upset_torch_in_decode"].seconds  # time to get there, on this machine
    result = results_of(runner, case_file(tmp_path, {engine: setup(engine, f"failures:{patch}")}, timeout=timeout))
    crash = crash_of(result[engine], "hung", "decode")
    assert crash.message.startswith(f"TimeoutError: no answer after {timeout:g} seconds.")
    assert re.search(r"Stuck in \S*stall, \S*failures.py:\d+", crash.message)


def test_a_step_after_loading_that_takes_a_convolution_for_a_matrix(runner, tmp_path):
    setups = {engine: setup(engine, "failures:take_weights_for_matrices") for engine in ENGINES}
    results = results_of(runner, case_file(tmp_path, setups, model="lfm2", layers=None))
    for engine, location in (("vllm", "model.layers.0.conv.conv"), ("sglang", "model.layers.0.conv")):
        crash = crash_of(results[engine], "exception", None, location)
        assert (crash.stage, crash.at_fault, crash.layer) == (Stage.LOAD, "engine", 0)
        assert crash.message.startswith("ValueError: too many values to unpack")
        assert re.search(rf"repack_linear, \S*failures.py:\d+, called from \S+, {engine}/", crash.message)
        assert re.search(r"Current module: model.layers.0.\S*conv \(", crash.message)
        assert re.search(r"its weight \[\d+, 1, 3\]", crash.message)
        assert "transformers loads and runs this checkpoint" in crash.message


@pytest.mark.parametrize(
    ("engine", "number", "running"),
    [
        ("sglang", signal.SIGKILL, True),
        ("vllm", signal.SIGINT, True),
        ("vllm", signal.SIGKILL, False),
        ("sglang", signal.SIGTERM, False),
    ],
)
def test_a_stopped_driver_leaves_no_process(tmp_path, monkeypatch, engine, number, running):
    """The driver is stopped while the engine runs, or while it is being imported."""
    monkeypatch.setenv("TMPDIR", str(tmp_path.parent))  # a killed driver cannot tidy up
    case, out = case_file(tmp_path, {engine: setup(engine, "failures:hang_in_python")}), tmp_path / "out"

    def arrived():
        assert driver.poll() is None, driver.stdout.read()
        if running:
            return [log for log in out.glob(f"logs/*/{engine}.log") if b"planted hang" in log.read_bytes()]
        workers = psutil.Process(driver.pid).children()
        return sum("difftest.worker" in p.cmdline() and p.cpu_times().user > 0.5 for p in workers) == 2

    with psutil.Popen(
        command(case, out),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as driver:
        try:
            logs = wait_for(arrived, 600)
            assert logs
            processes = driver.children(recursive=True)
            if running:
                assert "sleep" in [process.name() for process in processes]
                assert listening_beyond_loopback(processes) == []
        finally:
            driver.send_signal(number)
        terminal = driver.stdout.read()
    assert driver.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert wait_for(lambda: not any(map(is_running, processes)), 5)
    assert "Traceback" not in terminal
    if running:
        logged = {line.strip() for line in logs[0].read_text(encoding="utf-8").splitlines()} - {""}
        assert not logged & {line.strip() for line in terminal.splitlines()}


@pytest.mark.parametrize(
    ("keys", "flags", "reason"),
    [
        ({"python": sys.executable}, [], "vllm"),
        ({"env": {"CUDA_VISIBLE_DEVICES": ""}}, ["--require-gpu"], "no GPU is visible"),
    ],
)
def test_a_run_that_could_not_test_exits_3(tmp_path, keys, flags, reason):
    if "python" in keys:  # an interpreter that has no engine, even where this one does
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
        keys = {"python": str(tmp_path / "bare/bin/python")}
    case = case_file(tmp_path, {"vllm": keys})
    done = subprocess.run(command(case, tmp_path / "out", *flags), capture_output=True, text=True, check=False)
    assert done.returncode == 3, done.stderr
    (result,) = json.loads((tmp_path / "out/report.json").read_text(encoding="utf-8"))["cases"][0]["engines"]
    assert result["verdict"] == "error"
    assert reason in result["reason"]
