import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from difftest.case import Case, Tiny, load_case, load_targets
from difftest.errors import BadUsage


@pytest.fixture(autouse=True)
def in_a_repository(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
        return load_case("a.yaml")

    return write_and_load


def test_only_the_model_is_required(load, tmp_path):
    case = load("model: org/name")
    assert case == Case(name="a", source=tmp_path / "a.yaml", model="org/name")
    assert (case.dtypes, case.engines, case.inputs, case.decode_steps, case.timeout) == ((None,), None, None, 8, 900)
    assert [setup.engine for setup in (*case.candidates, case.reference)] == ["vllm", "sglang", "hf"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(load, encoding, newline):
    text = "model: org/name\ninputs:\n  - prompt: |\n      Grüße\n      世界\n".replace("\n", newline)
    assert load(text, encoding).inputs[0].prompt == "Grüße\n世界\n"


def test_common_spellings_of_values_are_accepted(load):
    case = load("""
model: {tiny: llama, config: {rms_norm_eps: 1e-6, version: 2}}
dtype: [bf16, torch.float32, Half, bfloat16]
engines:
  vLLM: &old {version: 0.30, env: {A: 1, B: true, C: 0.10}, args: {eps: 1e-3, name: 3, s: "1e-3", t: !!str 4, on: no}}
  other: {<<: *old, engine: SGLang, version: 1.10}
  Transformers:
tolerance: {kl: 1e-3}
revision: 0123e45
layers: 010
tags: nightly
inputs: [{prompt: no}, {messages: [{role: user, content: 42}]}]
expect: {engine: VLLM, stage: Cache, versions: 0.30}
""")
    vllm, other, hf = case.engines
    assert case.model == Tiny(tiny="llama", config={"rms_norm_eps": 1e-6, "version": 2})
    assert case.dtypes == ("bfloat16", "float32", "float16")
    assert (vllm.name, vllm.version, vllm.env) == ("vllm", "0.30", {"A": "1", "B": "true", "C": "0.10"})
    assert vllm.args == {"eps": 0.001, "name": 3, "s": "1e-3", "t": "4", "on": False}
    assert (other.engine, other.version, other.env, hf.engine) == ("sglang", "1.10", vllm.env, "hf")
    assert (case.tolerance.kl, case.revision, case.layers, case.tags) == (0.001, "0123e45", 10, ("nightly",))
    assert (case.inputs[0].prompt, case.inputs[1].messages[0]["content"]) == ("no", "42")
    assert (case.expect[0].engine, case.expect[0].stage, case.expect[0].versions) == ("vllm", "cache", "==0.30")


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("engnies: [vllm]", '2: unknown key "engnies". Did you mean "engines"?'),
        ("engines:\n  - vllm\n  - sglnag", '4: unknown engine "sglnag". Did you mean "sglang"?'),
        ("engines:\n  vllm:\n    arg: {}", '4: unknown key "arg". Did you mean "args"?'),
        ("engines: [vllm, vLLM]", '2: "vllm" is listed twice'),
        ("engines: []", "2: engines: this cannot be empty"),
        ("engines: {../up: {engine: vllm}}", '2: "../up" cannot name a setup'),
        ("engines: {vllm: {model: a/b}}", '2: unknown key "model"'),
        ("engines: {vllm: {python: p, version: '1'}}", '2: "python" cannot be combined with "version" or "packages"'),
        ("engines: {vllm: {version: latest}}", '2: engines.vllm.version: "latest" is not one release'),
        ("engines: {vllm: {patch: fix.py}}", "2: engines.vllm.patch: expected FILE:FUNCTION"),
        ("engines: {vllm: {patch: 'fix.py:f'}}", "2: engines.vllm.patch: there is no file"),
        ("engines: {vllm: {packages: [--pre]}}", '2: engines.vllm.packages: "--pre" is not a requirement'),
        ('modalities: "\\ud800"', "2: an escape from"),
        ("layers: 2\nlayers: 3", '3: duplicate key "layers", also on line 2'),
        ("engines:\n\tvllm:", "3: found a tab"),
        ("layers:\xa02\ntimeout: 1", "2: found a no-break space"),
        ("inputs: [{messages: [{role: '', content: a}]}]", '2: inputs.messages: a message needs a "role"'),
        ("layers: many", '2: layers: expected a whole number, found "many".'),
        ("layers: true", "2: layers: expected a number, found true."),
        ("layers: 0", "2: layers: expected at least 1, found 0."),
        ("timeout: .nan", "2: timeout: expected a finite number"),
        ("dtype:\n  - bf16\n  - int8", '4: dtype: unknown dtype "int8"'),
        ("dtype: [auto, bf16]", '2: dtype: "auto" may be one of the other'),
        ("tolerance:\n  top1: 95", "3: tolerance.top1: expected at most 1"),
        ("requires: {gpu: 1}", '2: unknown key "gpu". Did you mean "gpus"?'),
        ("tags: [skip]", '2: tags: "skip" cannot be a tag'),
        ("inputs:\n  - prompt: a\n  - {prompt: a, token_ids: [1]}", "4: inputs: an input needs exactly one"),
        ("inputs:\n  - token_ids: [1, -2]", "3: inputs.token_ids: expected at least 0"),
        ("inputs: [{name: x, prompt: a}, {name: x, prompt: b}]", '2: two inputs are named "x"'),
        ("inputs: [{messages: [{content: a}]}]", '2: inputs.messages: a message needs a "role"'),
        ("expect: [{engine: vllm, reason: Known.}]", "2: expect: a known divergence needs"),
        ("expect: [{engine: vlm, stage: load}]", '2: unknown engine or setup "vlm". Did you mean "vllm"?'),
        ("expect: [{engine: vllm, stage: load, versions: '=<1'}]", '2: expect.versions: "=<1" is not a range'),
        ("novelty: 1\nformat: 2", "3: this file has format 2, and this difftest reads format 1"),
        ("---\nmodel: c/d", "3: a second YAML document"),
        ("tags: !!python/tuple [a]", "2: a case takes no YAML tag"),
        ("tags: \x1b[31m", "2: the character U+001B"),
        ("tags: " + "[" * 5000, "2: nested deeper than the limit of 32"),
        ("tags: &a [*a]", "2: aliases nest deeper than the limit of 32"),
        ("requires: &a {<<: *a}", "2: aliases nest deeper than the limit of 32"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_errors_name_the_line(load, text, start):
    with pytest.raises(BadUsage) as raised:
        load(f"model: a/b\n{text}\n")
    assert str(raised.value).startswith(f"a.yaml:{start}")


def test_an_emoji_escaped_as_a_surrogate_pair(load):
    assert load('model: a/b\ninputs: [{prompt: "\\ud83d\\ude00"}]').inputs[0].prompt == "\U0001f600"


def test_limits_of_size_and_alias_expansion(load):
    with pytest.raises(BadUsage, match="larger than the limit of 1 MiB"):
        load("#" * (2**20 + 1))
    levels = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 10}]\n" for n in range(12))
    with pytest.raises(BadUsage, match="limit of 200000 values"):
        load("k0: &k0 x\n" + levels)


@pytest.mark.parametrize(
    "text",
    [
        "tags: [" + "1," * 500_000 + "]",
        'a: "\\ud83d\\ude00"\nb: &b [' + "1," * 1000 + "]\nc: [" + "*b," * 300_000 + "]",
    ],
    ids=["plain", "aliases"],
)
def test_too_many_values_are_refused_before_the_slow_parser_starts(load, monkeypatch, text):
    monkeypatch.delattr("yaml.compose_all")
    with pytest.raises(BadUsage, match=r"^a\.yaml:\d: more than the limit of 200000 values"):
        load(text)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("inputs: [{messages: [{role: user, content: Hello, tell me a story}]}]", "content"),
        ("inputs: [{messages: [{content: Yes, please, role: user}]}]", "content"),
        ("inputs: [{messages: [{role: user, content: Hello, translate this: Hallo}]}]", "content"),
        ("inputs: [{messages: [{role: user, content: [{type: text, text: It costs 1,000}]}]}]", "text"),
        ('inputs: [{messages: [{role: user, content: He said, "no"}]}]', "content"),
        ("inputs: [{prompt: Say your, name}]", "prompt"),
        ("engines: {vllm: {env: {CUDA_VISIBLE_DEVICES: 0,1}}}", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_text_that_a_comma_cuts_is_refused(load, text, key):
    with pytest.raises(BadUsage, match=rf'^a\.yaml:2: the value of "{key}" is cut at a comma.* in quotes'):
        load(f"model: a/b\n{text}")


def test_commas_that_cut_nothing(load):
    case = load("""
model: a/b
engines: {vllm, hf: null, sglang}
inputs:
  - {messages: [{role: user, content: "Hello, you"}, {content: Hi, role: user, weight: 0,}], name: }
  - prompt: Hello, you
""")
    assert [setup.name for setup in case.engines] == ["vllm", "hf", "sglang"]
    assert [message["content"] for message in case.inputs[0].messages] == ["Hello, you", "Hi"]
    assert case.inputs[1].prompt == "Hello, you"


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("content: Hi, lang: en", {"content": "Hi", "lang": "en"}),
        ("content: Hi, ID: 3, stop: true, column: 2", {"content": "Hi", "ID": 3, "stop": True, "column": 2}),
        ('content: Hi, "sent by": me', {"content": "Hi", "sent by": "me"}),
        ("content: [Hi, {text: you}]", {"content": [{"type": "text", "text": text} for text in ("Hi", "you")]}),
        (
            "content: [{type: text, text: Hi, lang: en, image_url: a.png}, {type: tool_reference, name: f}]",
            {"content": [{"type": "text", "text": "Hi", "lang": "en"}, {"type": "tool_reference", "name": "f"}]},
        ),
        ("tool_calls: []", {"content": ""}),
        ("content: null, tool_calls: null", {"content": ""}),
        (
            "tool_calls: [{type: function, function: {name: f, arguments: {location: 01234, stop: 5}}}]",
            {
                "content": "",
                "tool_calls": [
                    {"type": "function", "function": {"name": "f", "arguments": {"location": "01234", "stop": 5}}}
                ],
            },
        ),
    ],
)
def test_messages_that_the_first_release_took(load, written, read):
    (item,) = load(f"model: a/b\ninputs: [{{messages: [{{role: user, {written}}}]}}]").inputs
    assert item.messages == ({"role": "user"} | read,)


def test_cases_in_a_trainers_folder_are_run(load, tmp_path):
    (tmp_path / "checkpoint-5").mkdir()
    for name in ("config.json", "trainer_state.json"):
        (tmp_path / "checkpoint-5" / name).touch()
    assert [load("model: ./checkpoint-5")] == load_targets([tmp_path])


def test_a_legacy_encoding_is_not_guessed(load):
    with pytest.raises(BadUsage, match=r"a\.yaml:2: not valid Unicode text"):
        load("model: a/b\ninputs: [{prompt: Grüße}]", "cp1252")


@pytest.mark.parametrize("env", ["TOKEN=hunter22", "[TOKEN=hunter22]", "{TOKEN=hunter22}", "{TOKEN: hunter22: x}"])
def test_an_error_in_env_does_not_quote_it(load, env):
    with pytest.raises(BadUsage) as raised:
        load(f"model: a/b\nengines:\n  vllm:\n    env: {env}\n")
    assert str(raised.value).startswith("a.yaml:4: ")
    assert "hunter22" not in str(raised.value)


def test_a_missing_folder_is_not_treated_as_a_hub_id(load, tmp_path):
    (tmp_path / "my-model").mkdir()
    assert load("model: my-model").model == str(tmp_path / "my-model")
    with pytest.raises(BadUsage, match=r'a\.yaml:1: model: there is no folder .* Did you mean "my-model"'):
        load("model: ./my-modle")


def test_inputs_from_a_file(load, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/x.png").touch()
    rows = '{"prompt": "a\u2028b", "images": ["x.png"]}\r\n\r\n{"name": "ids", "token_ids": [1]}\r\n{"promt": "c"}\r\n'
    (tmp_path / "data/p.jsonl").write_bytes(rows.encode("utf-8-sig"))
    inputs = load("model: a/b\ninputs: [{file: data/p.jsonl, limit: 2}, {name: p-1, prompt: z}]").inputs
    assert [item.name for item in inputs] == ["p-1-2", "ids", "p-1"]
    assert (inputs[0].prompt, inputs[0].images) == ("a\u2028b", (tmp_path / "data/x.png",))
    with pytest.raises(BadUsage, match=r'^data/p\.jsonl:4: unknown key "promt". Did you mean "prompt"'):
        load("model: a/b\ninputs: [{file: data/p.jsonl}]")


KEYS = st.sampled_from(
    [*Case.model_fields, "dtype", "format", "vllm", "engine", "args", "env", "python", "packages", "patch", "version"]
) | st.sampled_from(["tiny", "prompt", "messages", "token_ids", "images", "file", "limit", "stage", "kl", "gpus"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
DOCUMENTS = st.builds(lambda key, value: json.dumps({"model": "a/b", key: value}).encode(), KEYS, VALUES)
NOISE = st.text("model:ab/ \n\t-[]{}&*!|>'\"#,<?%\\U1", max_size=40).map(str.encode) | st.binary(max_size=20)


def test_any_file_gives_a_case_or_an_error_that_names_it(tmp_path):
    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(DOCUMENTS | NOISE)
    def check(content):
        (tmp_path / "a.yaml").write_bytes(content)
        try:
            assert load_case("a.yaml").model
        except BadUsage as error:
            assert str(error).startswith("a.yaml:")

    check()


def test_an_input_gives_sampling(load):
    case = load("model: a/b\ninputs: [{prompt: Hi, sampling: {top_k: -1, stop: 10, logit_bias: {7: -2}, seed: null}}]")
    sampling = case.inputs[0].sampling
    assert (sampling.top_k, sampling.stop, sampling.logit_bias, sampling.temperature) == (0, ("10",), {7: -2.0}, 1.0)


@pytest.mark.parametrize(
    ("sampling", "message"),
    [
        ("{temprature: 1}", 'Did you mean "temperature"'),
        ("{top_p: 0}", "sampling.top_p: expected more than 0"),
        ("{min_tokens: 20}", 'Raise "max_tokens"'),
        ("{temperature: 0, n: 2}", "greedy sampling gives one sample"),
        ("greedy", "expected a mapping"),
    ],
)
def test_bad_sampling_is_named(load, sampling, message):
    with pytest.raises(BadUsage, match=f"a.yaml:2: .*{message}"):
        load(f"model: a/b\ninputs: [{{prompt: Hi, sampling: {sampling}}}]")
