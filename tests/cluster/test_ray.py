"""--ray, on a real cluster.

The cases and --out name their files through /proc/self/cwd. It resolves differently in a node's processes, so a node
can neither read nor write any path that the driver gives it.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import difftest
from difftest.checkpoint.tiny import build
from difftest.registry import spec

pytestmark = pytest.mark.slow

HERE = "/proc/self/cwd"
SHORT = "dtype: float32\ninputs: [{name: a, token_ids: [5, 9, 11, 7]}]\ndecode_steps: 1\npaths: []\n"
TINY = SHORT + "model: {tiny: llama, config: {num_hidden_layers: 2}}\n"
SECRET = "env: {API_KEY: given-by-the-case}"
PATCH = """
import os, pathlib, subprocess, time
import difftest

def stall(model):
    if place := os.environ.get("STALL"):
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path(place + ".new").write_text(f"{os.getpid()} {helper.pid}")
        os.rename(place + ".new", place)
        time.sleep(600)

def stall_the_second(model):
    try:
        os.mkdir(os.environ["STALL"] + ".first")
    except FileExistsError:
        stall(model)

def fault(model):
    stall(model)
    print("code:", os.path.realpath(difftest.__file__), "secrets:", os.environ["NODE_TOKEN"], os.environ["API_KEY"])
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 1.5)
"""


def patched(function):
    return f"engines: {{hf: {{patch: {HERE}/change.py:{function}, {SECRET}}}}}\n"


@pytest.fixture
def start(tmp_path):
    """A function that starts a command on the given cases, with reports in `tmp_path / "out"`."""
    with contextlib.ExitStack() as started:

        def start(env, address, cases, command=("run",)):
            (tmp_path / "change.py").write_text(PATCH)
            for name, text in cases.items():
                (tmp_path / f"{name}.yaml").write_text(text)
            arguments = [*command, *(f"{name}.yaml" for name in cases), "--ray", address, "--out", f"{HERE}/out"]
            process = subprocess.Popen(
                [sys.executable, "-m", "difftest", *arguments],
                cwd=tmp_path,
                env=env | {"DIFFTEST_CACHE_DIR": str(tmp_path / "cache")},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            started.enter_context(process)
            started.callback(process.kill)
            return process

        yield start


def until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.1)


def stalled(mark, process):
    """Wait for the stall. Return the engine, the process that it detached, its supervisor and its worker."""
    until(mark.exists, process)
    engine, helper = (psutil.Process(int(pid)) for pid in mark.read_text().split())
    return [engine, helper, *engine.parents()[:2]]


def gone(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(running, processes))


def results(tmp_path):
    cases = json.loads((tmp_path / "out/report.json").read_text())["cases"]
    return {case["name"]: case["engines"][0] | {"case": case} for case in cases}


def ending(process):
    output = process.communicate(timeout=600)[0]
    return process.returncode, output


def test_cases_are_sent_to_nodes_and_survive_a_lost_node(cluster, start, tmp_path):
    build("llama", {"num_hidden_layers": 2}, tmp_path / "model")
    doomed = cluster.add(STALL=str(tmp_path / "stalled"))
    local = SHORT + f"model: {HERE}/model\n"
    cases = {
        "faulty": local + patched("fault"),
        "sound": TINY + patched("stall"),
        "real": local + f"engines: {{vllm: {{patch: {HERE}/change.py:stall}}}}",
        "large": TINY + "engines: [hf]\nrequires: {gpus: 8}",
    }
    (tmp_path / "difftest.yaml").write_text(f"reference: {{{SECRET}}}")
    process = start(cluster.env, cluster.head.address, cases)
    engines = stalled(tmp_path / "stalled", process)
    doomed.lose()
    until(lambda: gone(engines), seconds=30)
    code, output = ending(process)

    found = results(tmp_path)
    verdicts = {name: engine["verdict"] for name, engine in found.items()}
    assert verdicts == {"faulty": "diverged", "sound": "match", "real": "match", "large": "skipped"}, output
    assert (code, found["faulty"]["first_divergence"]["location"]) == (1, "model.layers.1.mlp")
    assert found.pop("large")["reason"] == "Needs 8 GPUs, and no Ray node has more than 0."
    assert found["real"]["case"]["model"] == f"{HERE}/model"
    notes = [engine["case"]["notes"] for engine in found.values()]
    assert all(note[0].startswith(f"Ran on the Ray node {cluster.head.id} ") for note in notes)
    assert ["Started again, since its Ray node or worker was lost."] in [note[1:] for note in notes]

    log = (tmp_path / Path(found["faulty"]["log"]).relative_to(HERE)).read_text()
    assert "secrets: [redacted] [redacted]" in log
    assert f"code: {cluster.head.folder.resolve()}/" in log and str(Path(difftest.__file__).parent) not in log
    written = output + "".join(file.read_text() for file in (tmp_path / "out").rglob("*") if file.is_file())
    assert "known-to-the-node-alone" not in written and "given-by-the-case" not in written
    # The runner stayed warm: three runs on the head, and transformers imported once.
    assert len(list((tmp_path / f"out/logs/node-{cluster.head.id}").glob("import-hf-*"))) == 1
    until(lambda: not any(cluster.head.scratch.glob("dt-*")), seconds=30)


def test_a_run_with_no_node_left_is_an_error_and_finished_ones_are_kept(cluster, start, tmp_path):
    """The second node claims a GPU, so every run requests one and cannot run on the head."""
    only = cluster.add(gpus=1, STALL=str(tmp_path / "stalled"))
    # Ray may start either run first.
    cases = dict.fromkeys("ab", TINY + f"engines: {{hf: {{patch: {HERE}/change.py:stall_the_second}}}}")
    process = start(cluster.env, cluster.head.address, cases, ("gate", "--baseline", "new.json", "--update"))
    until((tmp_path / "stalled").exists, process)
    until(lambda: any(found["verdict"] == "match" for found in results(tmp_path).values()), process)
    only.lose()
    code, output = ending(process)
    second, first = sorted(results(tmp_path).values(), key=lambda found: found["verdict"] == "match")
    assert (code, first["verdict"], second["verdict"]) == (3, "match", "error"), output
    assert second["reason"] == "A Ray node was lost, and none that is left offers 1 CPU and 1 GPU."
    assert not (tmp_path / "new.json").exists()


def test_ctrl_c_cancels_the_tasks(cluster, start, tmp_path):
    setup = f"{{patch: {HERE}/change.py:stall, env: {{STALL: {tmp_path}/stalled}}}}"
    process = start(cluster.env, cluster.head.address, {"q": TINY + f"engines: [hf]\nreference: {setup}"})
    processes = [*stalled(tmp_path / "stalled", process), *psutil.Process(process.pid).children()]
    process.send_signal(signal.SIGINT)
    code, output = ending(process)
    assert (code, output.splitlines()[-1], results(tmp_path)["q"]["verdict"]) == (130, "Interrupted.", "error")
    until(lambda: gone(processes), seconds=30)


def test_an_address_that_does_not_answer(start, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        code, output = ending(start(dict(os.environ), address, {"q": TINY}))
    assert (code, results(tmp_path)["q"]["verdict"]) == (3, "error")
    assert f"Cannot reach Ray at {address}: Connection refused." in output


def test_a_hunt_runs_on_nodes_and_writes_its_ledger_here(cluster, start, tmp_path):
    """The driver has no engine. The ledger starts at its last stage, to keep the test short."""
    version = spec("vllm").default_version
    row = {"type": "gpt2", "engine": "vllm", "verdict": "match", "version": version, "stage": 5, "dtype": "float32"}
    bug = {"id": "a", "engine": "vllm", "types": ["gpt2"], "silent": True, "confirmed": True, "at_fault": "engine"}
    bug |= {"location": "lm_head", "first_seen": "0.1", "last_seen": "0.1"}
    (tmp_path / "ledger.json").write_text(json.dumps({"format": 1, "architectures": [row], "findings": [bug]}))
    command = ("hunt", "gpt2", "--engines", "vllm", "--ledger", "ledger.json")
    code, output = ending(start(cluster.env, cluster.head.address, {}, command))
    assert (code, "Fixed: a " in output, "The sweep is complete." in output) == (0, True, True), output
    (row,) = json.loads((tmp_path / "ledger.json").read_text())["architectures"]
    assert "attention_backend=TRITON_ATTN" in row["tried"]["match"]
