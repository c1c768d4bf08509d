"""The launch lines, and the finding that each fault in a server must give."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks.detection.deployments.checkpoint import PARSERS, TEMPLATE, make_chat_model
from benchmarks.detection.faults import LORA
from benchmarks.detection.workspace import Workspace
from difftest.case import Case
from difftest.checkpoint.tiny import lora
from difftest.findings import Code

SEEDS = range(1, 6)
_PROGRAMS = {"vllm": "vllm serve", "sglang": "python -m sglang.launch_server --model-path"}
_SHORT = {"inputs": [{"prompt": "Hi"}], "paths": [], "decode_steps": 1}
_COMBINED = {
    "vllm": "--kv-cache-dtype fp8 --pipeline-parallel-size 2 --enable-lora --lora-modules sql={adapter} "
    """--speculative-config '{{"method": "ngram", "num_speculative_tokens": 3}}'""",
    "sglang": "--kv-cache-dtype fp8_e4m3 --pp-size 2 --lora-paths sql={adapter} "
    "--speculative-algorithm NGRAM --speculative-num-draft-tokens 4",
}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024, "rope_theta": 5e4}


@dataclass(frozen=True)
class ServerFault:
    name: str
    """The function in `planted.server`."""
    code: Code
    what: str
    lora: bool = False


FAULTS = (
    ServerFault("argument_lost", Code.TOOL_CALL, "The tool parser loses a call's last argument"),
    ServerFault("streamed_digit_lost", Code.STREAM, "Streams only: the tool parser drops a digit of the arguments"),
    ServerFault("reasoning_repeated", Code.REASONING, "The reasoning parser leaves the reasoning in the content too"),
    ServerFault("default_top_k_ignored", Code.SAMPLING_DEFAULTS, "generation_config.json's top_k is not applied"),
    ServerFault("template_variables_ignored", Code.CHAT_IDS, "A request's chat_template_kwargs are dropped"),
    ServerFault("zero_temperature_lost", Code.SAMPLING_PARAMETERS, "A temperature of 0 is taken for a missing one"),
    ServerFault("stop_strings_lost", Code.STOPPING, "A request's stop strings are dropped"),
    ServerFault("earlier_arguments_left_as_text", Code.CHAT_IDS, "An earlier tool call's arguments are not decoded"),
    ServerFault("text_before_call_lost", Code.TOOL_CALL, "The tool parser loses the text before a call"),
    ServerFault("min_p_lost", Code.SAMPLING_PARAMETERS, "A chat's min_p is dropped"),
    ServerFault("calls_share_a_name", Code.TOOL_CALL, "The tool parser gives every call the name of the first"),
    ServerFault("completion_cut", Code.TEXT, "The completions endpoint loses the last character"),
    ServerFault("adapters_share_an_id", Code.REPLY, "Two adapters' names lead to one adapter", lora=True),
)


class Deployments(Workspace):
    def faulty(self, fault: ServerFault, engine: str) -> Case:
        """Return a case with one short input. The requests that find the fault are sent whatever the inputs."""
        patch = self._before_start(f"{fault.name}-{engine}", "server", f"{fault.name}({engine!r})")
        setup = {"command": self._line(engine, self._chat_model(0)), **patch}
        keys = {"dtype": "float32", "effort": "quick", **_SHORT} | ({"lora": LORA} if fault.lora else {})
        return self._case(f"{fault.name}-{engine}", engines={engine: setup}, **keys)

    def seeded(self, seed: int, engine: str) -> Case:
        """Return a clean case. Each seed has its own weights, and other options in its line."""
        model = self._chat_model(seed)
        line = f"{self._line(engine, model)} {self._options(seed, engine, model)}"
        return self._case(f"seed{seed}-{engine}", engines={engine: {"command": line}})

    def combined(self, engine: str) -> Case:
        """Return a clean case whose line has an FP8 cache, n-gram speculation, two stages, an adapter and parsers."""
        model, adapter = self._chat_model(0), self._path("adapters", "sql")
        lora.build(model, {}, 0, adapter)
        line = f"{self._line(engine, model)} --dtype bfloat16 {_COMBINED[engine].format(adapter=adapter)}"
        return self._case(f"combined-{engine}", engines={engine: {"command": line}})

    def _line(self, engine: str, model: Path) -> str:
        return f"{_PROGRAMS[engine]} {model} --host 0.0.0.0 --port 8000 {PARSERS[engine]}"

    def _options(self, seed: int, engine: str, model: Path) -> str:
        overrides = "--hf-overrides" if engine == "vllm" else "--json-model-override-args"
        template, config = self._path("files", "template.jinja"), self._path("files", f"{engine}.yaml")
        template.write_text("{{ persona }}" + TEMPLATE, encoding="utf-8")
        settings: dict[str, Any] = {"chat-template": str(template), "default-chat-template-kwargs": {"persona": "Owl"}}
        config.write_text(yaml.safe_dump(settings), encoding="utf-8")
        tokenizer = shutil.copytree(model, self._path("files", "tokenizer"), dirs_exist_ok=True)
        content = json.loads((tokenizer / "tokenizer.json").read_bytes()) | {"post_processor": None}
        (tokenizer / "tokenizer.json").write_text(json.dumps(content), encoding="utf-8")
        other_defaults = {
            "vllm": f"--tokenizer {tokenizer} --override-generation-config.temperature 0.3",
            "sglang": f"--tokenizer-path {tokenizer} --sampling-defaults openai",
        }
        return (
            "--api-key not-a-real-key --served-model-name org/name",
            "--dtype bfloat16 " + ("--max-model-len 0.5k" if engine == "vllm" else "--context-length 0.5k"),
            f"{overrides} '{json.dumps({'rope_parameters': _YARN, 'rms_norm_eps': 0.001})}'",
            f"--config {config}",
            other_defaults[engine],
        )[seed - 1]

    def _chat_model(self, seed: int) -> Path:
        folder = self._path("checkpoints", f"chat-seed{seed}")
        if not folder.exists():
            make_chat_model(
                shutil.copytree(self._reseeded(self._tiny("qwen3", {"num_hidden_layers": 2}), seed), folder)
            )
        return folder
