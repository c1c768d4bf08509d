"""A launch line gives the same setup however it was pasted, and what needs a shell is refused by name."""

import json
import re

import pytest
import yaml

from difftest.case import Overrides, load_case, load_targets
from difftest.case.command import overridden
from difftest.errors import BadUsage
from difftest.report.secrets import Secrets

JSON = '{"a": "b c"}'
KEY = "open-sesame-42"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qwen3").mkdir()
    (tmp_path / "qwen3/config.json").write_text("{}")
    return str(tmp_path / "qwen3")


def pasted(line):
    (case,) = load_targets([], Overrides(commands=[line]))
    return case


def in_file(folder, text):
    (folder / "case.yaml").write_text(text, encoding="utf-8")
    return load_case(folder / "case.yaml")


@pytest.mark.parametrize(
    "line",
    [
        f"A=1 vllm serve ./qwen3 -tp 2 --hf-overrides '{JSON}'",
        f"$ A=1 vllm serve qwen3 \\\r\n  -tp 2 \\ \r\n> --hf-overrides '{JSON}'\r\n",
        f"\ufeff```bash\nexport A=1\n# prod\nvllm serve qwen3\n -tp\u00a02 # two\n --hf-overrides '{JSON}'\n```",
        f"M=qwen3; export A=1 && nohup vllm serve $M -tp ${{TP:-2}} --hf-overrides {json.dumps(JSON)} > log 2>&1 &",
        f"A=1 nohup vllm serve qwen3 -tp 2 --hf-overrides '{JSON}' > log 2>&1 < /dev/null &",
        f"env A=1 python3 -u -m vllm.entrypoints.openai.api_server --model=qwen3 -tp 2 --hf-overrides '{JSON}' | tee a",
        f"A=1 uv run vllm serve -tp 2 ./qwen3 --hf-overrides '{JSON}' --host 0.0.0.0 --port $UNSET --api-key $UNSET",
    ],
)
def test_a_line_reads_the_same_however_it_was_pasted(line, model):
    case = pasted(line)
    (setup,) = case.engines
    assert (case.name, case.model, setup.name, setup.engine, setup.env) == ("qwen3", model, "vllm", "vllm", {"A": "1"})
    assert setup.command.words == ("-tp", "2", "--hf-overrides", JSON)
    assert case.gpus_needed(setup) == 2


@pytest.mark.parametrize(
    "value",
    [
        "sglang serve qwen3 --tp 2",
        ">\n      python -m sglang.launch_server \\\n      --model-path qwen3 \\\n      --tp 2",
        "|\n      python -m sglang.launch_server \\\n        --model qwen3 \\\n        --tp 2",
        "[sglang, serve, qwen3, --tp, 2]",
    ],
)
def test_a_line_reads_the_same_in_every_style_of_yaml(value, model, tmp_path):
    case = in_file(tmp_path, f"engines:\n  prod:\n    command: {value}\n")
    assert (case.model, case.engines[0].engine, case.engines[0].command.words) == (model, "sglang", ("--tp", "2"))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("vllm serve $(cat name)", '"$(" needs a shell'),
        ('vllm serve qwen3 --seed "`date`"', '"`" needs a shell'),
        ("vllm serve qwen3 | grep ready", '"|" needs a shell'),
        ("vllm serve qwen3; touch made", "a second command"),
        ("cd /srv && vllm serve qwen3", 'cannot run "cd"'),
        ("docker run vllm/vllm-openai --model qwen3", "A container's arguments"),
        ("vllm serve $UNSET", "the variable UNSET is not set"),
        ("vllm serve qwen3 --hf-overrides '{", "a ' is never closed"),
        ("vllm serve qwen3 \u2013seed 1", "as a word processor writes it"),
        ("vllm serve qwen3 `\n --seed 1", "a Windows shell"),
        ("vllm serve ./missing", "there is no folder"),
        ("vllm serve --config missing.yaml", "there is no file"),
        ("vllm serve --seed 1", "a --command that names its model"),
        ("", "expected a launch line"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, problem):
    with pytest.raises(BadUsage, match=re.escape(problem)):
        pasted(line)


def test_a_config_file_gives_the_model_and_only_paths_are_made_absolute(model, tmp_path):
    config = {"model": "qwen3", "reasoning-parser": "qwen3", "api-key": KEY, "speculative-config": {"model": "qwen3"}}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config), encoding="utf-16", newline="\r\n")
    case = pasted("vllm serve --config=serve.yaml --lora-modules sql=./qwen3 --tool-call-parser qwen3")
    command = case.engines[0].command
    assert command.config == {"reasoning-parser": "qwen3", "speculative-config": {"model": model}}
    assert command.words == ("--lora-modules", f"sql={model}", "--tool-call-parser", "qwen3")
    assert (case.model, Secrets([case]).redact(f"a {KEY}")) == (model, "a [redacted]")
    moved = case.map_files(lambda path: path.with_name("sent")).engines[0].command
    assert (moved.model, moved.words[1]) == (f"{tmp_path}/sent", f"sql={tmp_path}/sent")


def test_a_case_has_one_model(model, tmp_path):
    with pytest.raises(BadUsage, match=r'case.yaml:2: the command of prod serves "org/other", and the case'):
        in_file(tmp_path, "model: qwen3\nengines: {prod: {command: vllm serve org/other}}")
    with pytest.raises(BadUsage, match="this line starts vllm, and the setup is one of sglang"):
        in_file(tmp_path, "engines: {sglang: {command: vllm serve qwen3}}")
    (tmp_path / "difftest.yaml").write_text("engines: {prod: {command: vllm serve org/other}}")
    assert in_file(tmp_path, "engines: [prod]").model == "org/other"
    assert in_file(tmp_path, "model: qwen3\nengines: [prod]").model == model


@pytest.mark.parametrize("key", ["--api-key k3y", "--api-key='k3y'", "--api_k k3y k3y2", "--admin-api-key k3y"])
def test_even_a_short_key_is_kept_from_the_engine_and_the_repeating_command(key):
    overrides = Overrides(commands=[f"VLLM_API_KEY=k3y vllm serve qwen3 {key} --seed 1"])
    (case,) = load_targets([], overrides)
    arguments = overrides.arguments(case, None)
    assert "k3y" not in f"{case!r} {case.model_dump()} {arguments}"
    assert pasted(arguments[-1]).engines[0].command.words == ("--seed", "1")


def test_nothing_that_opens_a_port_or_deletes_the_checkpoint_is_passed_on():
    line = "VLLM_HOST_IP=a GLOO_SOCKET_IFNAME=b SGLANG_GRPC_PORT=1 VLLM_NO_USAGE_STATS=0 A=1 vllm serve qwen3"
    assert pasted(line).engines[0].env == {"A": "1"}
    options = "host uds grpc_port kv_events_config kv_transfer_config dist_init_addr otlp_traces_endpoint use_ray"
    assert all(map(overridden.option, [*options.split(), "data_parallel_address", "delete_ckpt_after_loading"]))
    assert not any(map(overridden.option, ["kv_cache_dtype", "max_host_loras", "data_parallel_size", "load_format"]))


@pytest.mark.parametrize("url", ["http://127.0.0.1:9/v1/", "127.0.0.1:9", "http://127.0.0.1:9/v1/chat/completions"])
def test_a_url_is_made_the_base_of_the_api(url, tmp_path):
    (setup,) = in_file(tmp_path, f"model: qwen3\nengines: {{hosted: {{url: '{url}'}}}}").engines
    assert (setup.engine, setup.url) == ("openai", "http://127.0.0.1:9/v1")


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        (f"url: 'http://me:{KEY}@127.0.0.1/v1'", "must not hold a key"),
        ("url: 'ftp://127.0.0.1'", "expected the address"),
        ("url: 'http://127.0.0.1', version: '1.0'", '"version" cannot apply'),
        ("url: 'http://127.0.0.1', args: {seed: 1}", 'the only argument is "model"'),
    ],
)
def test_a_wrong_url_is_refused(keys, problem, tmp_path):
    with pytest.raises(BadUsage, match=problem) as refusal:
        in_file(tmp_path, f"model: qwen3\nengines: {{hosted: {{{keys}}}}}")
    assert KEY not in str(refusal.value)
