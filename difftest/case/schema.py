"""The JSON Schema of a case file, for editors. It suggests common spellings; the case reader does the validation."""

from typing import Any

from pydantic import BaseModel

from difftest.case.case_file import FORMAT
from difftest.case.model import Expectation, Input, Lora, Options, Requires, Seeded, Setup, Speculative, Tiny, Tolerance
from difftest.case.sampling import Sampling
from difftest.case.speculation import METHODS
from difftest.findings import Stage
from difftest.registry import ENGINES
from difftest.trace import effort, media, paths, task

Schema = dict[str, Any]

_TEXT: Schema = {"type": ["string", "number", "boolean"]}
"""The schema of a text value. It allows other types, because an editor reads ``version: 0.30`` as a number."""

_DESCRIPTIONS = {
    "model": "A hub id, a folder relative to this file, or {tiny: MODEL_TYPE}.",
    "lora": "LoRA adapters: a folder, a hub id or {tiny: {PEFT's config keys}}, or a list of them.",
    "reload": "Update each running engine to this checkpoint, and compare with it: a folder, a hub id or {seed: N}.",
    "revision": "A branch, tag or commit on the hub.",
    "task": "What the model is run for. Default: from the checkpoint.",
    "dtype": "A list gives one run each. Default: the checkpoint's.",
    "layers": "Load only the first layers, in the engines and the reference.",
    "tensor_parallel": "Tensor-parallel size, for every engine.",
    "pipeline_parallel": "Pipeline stages, for every engine.",
    "expert_parallel": "The number of ranks that each layer's experts are split over, for every engine.",
    "data_parallel": "Data-parallel replicas, for every engine.",
    "speculative": "Speculative decoding, for every engine: a method, or {method, tokens, model}.",
    "modalities": "Default: all that the model supports.",
    "engines": "A list of names, or a mapping of name to setup.",
    "reference": "What the engines are compared with. Default: transformers.",
    "inputs": "Default: built from the checkpoint's config.",
    "decode_steps": "Decode steps per input.",
    "effort": "How wide a workload to run. Default: standard.",
    "paths": "The serving paths to exercise. Default: all; [] for none.",
    "tolerance": "Only for intended differences, such as quantisation.",
    "expect": "Known divergences. Any other cause fails, and so does a match.",
    "requires": "The case is skipped where this is not met.",
    "timeout": "Seconds that an engine may go without progress.",
    "disk_budget": "GB, for one engine's capture. Above it, less is captured, and the result says what.",
    "tags": "pytest markers.",
    "trust_remote_code": "Run the Python code that comes with the checkpoint.",
    "args": "Passed to the engine's constructor.",
    "env": "Environment variables for the engine's process.",
    "python": "An interpreter that has the engine.",
    "version": "A release, in an environment that difftest manages.",
    "packages": "pip requirements, in an environment that difftest manages.",
    "patch": "FILE:FUNCTION. The function is given the engine's model.",
    "command": "A vllm serve or SGLang launch line. It gives the engine, its arguments and the model.",
    "url": "The OpenAI API of a server that already runs, such as http://127.0.0.1:8000/v1.",
    "file": "JSON Lines, JSON, CSV, a spreadsheet, Parquet or plain text.",
    "column": "The file's column that holds the input, if that is ambiguous.",
    "pair": "A query and a passage, for a cross-encoder.",
    "tools": "The functions that a chat offers to the model, in OpenAI's form.",
    "chat_template_kwargs": "Variables for the chat template, such as enable_thinking.",
    "completion_ids": "Token ids to force during decode.",
    "logprobs": "From an RL dump: the sampler's log-probability for each of completion_ids.",
    "trainer_logprobs": "The trainer's log-probability for each of completion_ids.",
    "loss_mask": "1 for each of completion_ids that counts, and 0 for the others.",
    "sampling": "Also generate with these parameters, and check the output. For a rollout, what it was sampled with.",
    "location": "A glob over transformers' module and tensor names.",
    "code": "The finding's code, such as sliding-window or exception.",
    "message": "Text that the finding's message must contain, with * and ? as wildcards.",
    "versions": 'A range of releases, such as "<=1.0.1".',
}


def schema() -> Schema:
    engine, texts = _words(*ENGINES), _one_or_many(_TEXT)
    setup = {"engine": engine, "env": {"type": "object", "additionalProperties": _TEXT}, "packages": texts}
    deployed = _object(Setup, **setup, command=texts, name=None, model=None)
    setups = {"type": "object", "additionalProperties": deployed}
    sampling = _object(Sampling, stop=texts, stop_token_ids=_one_or_many({"type": "integer", "minimum": 0}))
    mask = {"type": "array", "items": {"type": ["number", "boolean"]}}
    one_input = _object(
        Input,
        sampling=sampling,
        loss_mask=mask,
        pair={"type": "array", "items": _TEXT, "minItems": 2, "maxItems": 2},
        images=texts,
        audio=texts,
        videos=texts,
        file=_TEXT,
        column=_TEXT,
        limit={"type": "integer", "minimum": 1},
    )
    case = _object(
        Options,
        format={"type": "integer", "const": FORMAT},
        model={"anyOf": [_TEXT, _object(Tiny)]},
        lora=_one_or_many({"anyOf": [_TEXT, _object(Lora)]}),
        reload={"anyOf": [_TEXT, _object(Seeded)]},
        dtype=_one_or_many(_words("bfloat16", "float16", "float32", "auto")),
        modalities=_one_or_many(_words("text", *media.KINDS)),
        task=_words(*task.TASKS),
        effort=_words(*effort.EFFORTS),
        paths=_one_or_many(_words(*paths.OPTIONAL)),
        engines=_one_or_many({"anyOf": [engine, setups]}),
        reference={"anyOf": [engine, _object(Setup, **setup, name=None, command=None, url=None)]},
        inputs=_one_or_many(one_input),
        speculative={"anyOf": [_words(*METHODS), _object(Speculative, method=_words(*METHODS)), {"const": False}]},
        tolerance=_object(Tolerance),
        requires=_object(Requires),
        expect=_one_or_many(_object(Expectation, engine=engine, stage=_words(*Stage))),
        tags=texts,
    )
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A difftest case", **case}


def _object(model: type[BaseModel], /, **given: Schema | None) -> Schema:
    """Return the schema of `model`, with `given` replacing or adding fields. A field given as None is left out."""
    generated = {name: _as_written(field) for name, field in model.model_json_schema()["properties"].items()}
    properties = {
        name: {"anyOf": [field, {"type": "null"}]}
        | ({"description": _DESCRIPTIONS[name]} if name in _DESCRIPTIONS else {})
        for name, field in (generated | given).items()
        if field is not None
    }
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _as_written(field: Schema) -> Schema:
    """Return the schema of a pydantic field as it appears in YAML."""
    field = field.get("anyOf", [field])[0]
    return _TEXT if field.get("type") == "string" else {key: field[key] for key in field if key != "title"}


def _one_or_many(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _words(*words: str) -> Schema:
    """Return a schema that suggests `words`, but accepts any string."""
    return {"anyOf": [{"enum": [str(word) for word in words]}, {"type": "string"}]}
