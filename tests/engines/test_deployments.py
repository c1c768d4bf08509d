"""Pasted launch lines, their servers and a url, on the real engines."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import yaml
from typer.testing import CliRunner

from benchmarks.detection.deployments.checkpoint import PARSERS, TEMPLATE, make_chat_model
from difftest.case import load_case
from difftest.checkpoint.tiny import build
from difftest.cli.app import app
from difftest.errors import BadUsage
from difftest.runner.started_engine import launch_for, start
from tests.support.sockets import beyond_loopback, watching_sockets

KEY = "open-sesame-42"
SHORT = {"inputs": [{"messages": [{"role": "user", "content": "Hi"}]}], "paths": [], "decode_steps": 1}
PLANTING = f"""
    import sys
    sys.path.append({str(Path(__file__).parents[2])!r})
    from benchmarks.detection.planted import server

    def before_start():
        server.argument_lost("ENGINE")

    def apply(model):
        pass
"""
TELLING = """
    def before_start():
        import json, pathlib
        from difftest.worker import server

        client = server.Client
        server.Client = lambda *address: pathlib.Path(FILE).write_text(json.dumps(address)) and client(*address)

    def apply(model):
        pass
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    build("qwen3", {"num_hidden_layers": 1}, folder := tmp_path_factory.mktemp("served") / "chat")
    return make_chat_model(folder)


def test_a_pasted_line_stays_on_loopback_and_its_parser_is_checked(engine, model, runner, write_case, tmp_path):
    """The planted fault must be the only finding, so everything else in the line is followed by the reference."""
    (tmp_path / "t.jinja").write_text("{{ persona }}" + TEMPLATE)
    config = {"host": "0.0.0.0", "chat-template": "t.jinja", "default-chat-template-kwargs": {"persona": "Owl"}}
    (tmp_path / "serve.yml").write_text(yaml.safe_dump(config))
    events = json.dumps({"publisher": "zmq", "endpoint": "tcp://*:0"})
    overrides = "hf-overrides" if engine == "vllm" else "json-model-override-args"
    line = f"""$ {engine} serve {model} --config serve.yml --dtype bfloat16 {PARSERS[engine]} \\
        --{overrides} '{{"rms_norm_eps": 0.01}}' --kv-events-config '{events}'"""
    keys = {"patch": PLANTING.replace("ENGINE", engine), "setup": {"command": line}, "dtype": None, **SHORT}
    with watching_sockets() as seen:
        result = runner.run(load_case(write_case(model, engine, **keys)), None)

    assert seen
    assert beyond_loopback(seen) == []
    (finding,) = result.engines[0].findings
    assert (finding.code, result.dtype) == ("tool-call", "bfloat16")
    assert 'loses the argument "via"' in finding.message
    applied, left_out = result.notes
    assert all(name in applied for name in ("the reference too", "dtype", "rms_norm_eps", "chat_template=", "Owl"))
    assert "host, kv_events_config: the server runs on loopback" in left_out


def test_an_option_that_the_engine_refuses_is_bad_usage(engine, model, runner, write_case):
    case = load_case(write_case(model, engine, setup={"command": f"{engine} serve --no-such-option"}))
    with pytest.raises(BadUsage, match=f"{engine} refuses the command: unrecognized arguments: --no-such-option"):
        runner.run(case, "float32")


def test_only_the_setup_whose_args_change_the_model_gets_another_reference(model, runner, write_case):
    changed = {"engine": "sglang", "args": {"json_model_override_args": '{"rms_norm_eps": 0.01}'}}
    case = load_case(write_case(model, "sglang", engines={"changed": changed, "sglang": {}}, **SHORT))
    ((_, result),) = runner.run_all([(case, "float32")])
    assert [(engine.name, engine.verdict) for engine in result.engines] == [("changed", "match"), ("sglang", "match")]
    assert [engine.measures["tested"]["config"]["rms_norm_eps"] for engine in result.engines] == [0.01, 1e-6]
    assert [note.partition("=")[0] for note in result.notes] == [
        "changed: applied to the reference too: json_model_override_args"
    ]


@pytest.mark.parametrize(("command", "code"), [("run", 1), ("capture", 0), ("bisect", 1)])
def test_an_api_key_is_in_nothing_that_a_command_writes(command, code, model, runner, write_case, tmp_path):
    patch = "def apply(model):\n    model.model.layers[0].mlp.down_proj.weight.mul_(1.5)"
    case, out = write_case(model, "sglang", patch=patch, **SHORT), tmp_path / "out"
    line = f"SGLANG_API_KEY={KEY} sglang serve --api-key {KEY} --served-model-name prod"
    workers = mock.Mock(wraps=runner.resources.workers, close=mock.Mock())  # the engine is already imported there
    with mock.patch("difftest.runner.runner.Workers", return_value=workers):
        ran = CliRunner().invoke(app, [command, str(case), "--command", line, "--out", str(out)])

    assert ran.exit_code == code, ran.output
    written = {path.name: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert [name for name, content in written.items() if KEY.encode() in content] == []
    assert KEY not in ran.output
    if command == "bisect":
        (setup,) = load_case(out / "repro.yaml").engines
        assert (setup.engine, setup.args, bool(setup.command)) == ("sglang", {"served_model_name": "prod"}, True)
    else:
        assert "sglang=server.log" in written
        assert b"--api-key [redacted]" in written["report.json" if command == "run" else "capture.json"]


def test_a_url_is_compared_from_outside(engine, model, made, runner, write_case, tmp_path):
    def result_of(checkpoint, key=None):
        url, own_key, _ = json.loads(address.read_text())
        setup = {"url": url, "env": {"DIFFTEST_API_KEY": key or own_key}}
        return runner.run(load_case(write_case(checkpoint, "hosted", setup=setup, **SHORT)), "float32")

    address = tmp_path / "address.json"
    case = load_case(write_case(model, engine, patch=TELLING.replace("FILE", repr(str(address))), name="own"))
    (setup,), reference = case.engines, runner.reference(case, "float32")
    launch = replace(launch_for(reference, setup), served=True, server={}, max_length=512, pool_tokens=None)
    with start(runner.resources, reference, setup, launch, tmp_path / "server", tmp_path / "log") as server:
        assert server.crash is None
        same, refused = result_of(model), result_of(model, "wrong").engines[0]
        other = made("qwen3", num_hidden_layers=1, rms_norm_eps=0.01)
        differing = result_of(other).engines[0]

    assert (same.engines[0].verdict, same.engines[0].findings) == ("match", [])
    assert {stage for stage, count in same.engines[0].coverage.items() if count} == {
        "checkpoint",
        "processor",
        "logits",
    }
    assert "Weights, layers, caches, sampling and parsers were not compared" in same.notes[0]
    assert (refused.verdict, "Set DIFFTEST_API_KEY" in refused.reason) == ("error", True)
    assert [finding.code for finding in differing.findings] == ["chat-ids", "served"]
