import json
import random

import pytest
import typer
from typer.testing import CliRunner

from difftest.checkpoint.check import check
from difftest.checkpoint.keys import leaves, with_value
from difftest.cli import checkpoint as commands
from difftest.errors import BadUsage
from tests.support.editing import apply_fix, assert_clean, drop, edited, only_finding, shard

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("file", "damage", "code"),
    [
        ("model.safetensors", lambda data: data[:-10], "truncated-file"),
        ("model.safetensors", lambda data: data[:50], "truncated-file"),
        ("model.safetensors", lambda data: b"", "truncated-file"),
        ("model.safetensors", lambda data: data + b"x", "damaged-file"),
        ("model.safetensors", lambda data: b"<html>Not found</html>", "damaged-file"),
        ("model.safetensors", lambda data: POINTER, "lfs-pointer"),
        ("tokenizer.json", lambda data: POINTER, "lfs-pointer"),
        ("config.json", lambda data: data[:-5], "invalid-json"),
        ("config.json", lambda data: b"[]", "invalid-json"),
        ("config.json", lambda data: b"{}", "invalid-config"),
        ("chat_template.jinja", lambda data: data + b"{% if %}", "invalid-template"),
        ("model.safetensors", None, "missing-weights"),
        ("config.json", None, "missing-config"),
        ("tokenizer.json", None, "missing-tokenizer"),
    ],
)
def test_a_damaged_file_is_one_error(make, file, damage, code):
    folder = make("llama")
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage:
        (folder / file).write_bytes(damage(data))
    finding = only_finding(folder)
    assert (finding.code, finding.file, finding.severity) == (code, file, "error")


def test_the_index_is_compared_with_the_shards(make):
    folder = make("llama")
    shard(folder, lambda name: 1 + (".1." in name))
    assert_clean(folder)
    with edited(folder, "model.safetensors.index.json") as index:
        index["weight_map"]["lm_head.weight"] = "model-00002.safetensors"
    assert "it is in model-00001.safetensors" in only_finding(folder).message
    (folder / "model-00002.safetensors").unlink()
    finding = only_finding(folder)
    assert (finding.code, finding.file) == ("missing-shard", "model-00002.safetensors")


def test_an_index_cannot_point_outside_the_folder(make):
    folder = make("llama")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    assert only_finding(folder).code == "invalid-index"


def test_a_rejected_setting_is_named(make):
    folder = make("llama")
    with edited(folder) as config:
        config["hidden_act"] = "swoosh"
    finding = only_finding(folder)
    assert (finding.code, finding.key) == ("invalid-config", "hidden_act")


@pytest.mark.parametrize(("role", "severity"), [(None, "warning"), ("eos_token", "error")])
def test_a_token_beyond_the_embeddings_matters_if_it_is_used(make, role, severity):
    folder = make("llama")
    with edited(folder, "tokenizer_config.json") as settings:
        settings["added_tokens_decoder"] = {"512": {"content": "<new>"}}
        settings.update({role: "<new>"} if role else {})
    finding = check(str(folder)).findings[0]
    assert (finding.code, finding.severity) == ("vocabulary-mismatch", severity)


@pytest.mark.parametrize("known", [True, False])
def test_a_multimodal_architecture_needs_processor_files(make, known):
    folder = make("llava")
    (folder / "processor_config.json").unlink()
    if not known:
        with edited(folder) as config:
            config.update(model_type="tomorrow", architectures=["TomorrowForConditionalGeneration"])
    result = check(str(folder))
    assert [finding.code for finding in result.findings if finding.severity == "error"] == ["missing-processor"]
    assert "is a multimodal architecture" in result.findings[0].message
    assert bool(result.gaps) is not known


def test_the_processor_must_fit_the_model(make):
    folder = make("pixtral")
    with edited(folder, "processor_config.json") as settings:
        settings["patch_size"] = 14
    with edited(folder) as config:
        config["image_token_index"] = 3
    findings = check(str(folder)).findings
    assert [finding.code for finding in findings] == ["processor-mismatch", "image-token-mismatch"]
    for finding in findings:
        apply_fix(folder, finding.message)
    assert_clean(folder)


@pytest.mark.parametrize("lost", [r"layers\.1\.", r"layers\.0\..*experts\.3\.w1"])
def test_an_unknown_architecture_is_still_checked_for_holes(make, lost):
    folder = make("mixtral")
    with edited(folder) as config:
        config.update(model_type="tomorrow", architectures=["TomorrowForCausalLM"])
    assert only_finding(folder).severity == "warning"
    drop(folder, lost)
    assert check(str(folder)).findings[0].code == "missing-tensor"


def test_remote_code_runs_only_when_trusted(make, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = make("llama"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    with edited(folder) as config:
        config.update(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
        config["intermediate_size"] = 100
    assert "trust_remote_code" in check(str(folder)).gaps[0].reason
    assert not ran.exists()
    assert only_finding(folder, trust_remote_code=True).key == "intermediate_size"


def test_changes_from_the_original_are_listed(make):
    original, folder = make("llama"), make("llama")
    assert_clean(folder, reference_model=str(original))
    with edited(folder) as config:
        del config["head_dim"]
        config["rms_norm_eps"] = 0.5
        config["torch_dtype"], config["rope_theta"] = config.pop("dtype"), config.pop("rope_parameters")["rope_theta"]
    with edited(folder, "tokenizer.json") as tokenizer:
        tokenizer["post_processor"] = None
    (folder / "chat_template.jinja").unlink()
    findings = check(str(folder), reference_model=str(original)).findings
    assert [(finding.code, finding.key) for finding in findings] == [
        ("lost-key", "head_dim"),
        ("changed-key", "rms_norm_eps"),
        ("changed-tokenizer", "post_processor"),
        ("lost-template", None),
    ]


def test_a_bad_value_in_any_small_file_is_never_an_exception_or_a_silent_pass(make):
    folder, choose = make("llama"), random.Random(0).choice
    for _ in range(40):
        path = folder / choose(["config.json", "config.json", "tokenizer_config.json", "generation_config.json"])
        text = path.read_text()
        key = choose([key for key, _ in leaves(json.loads(text))])
        path.write_text(json.dumps(with_value(json.loads(text), key, choose([None, -1, "x", [], {}, [[1]], 10**12]))))
        result = check(str(folder))
        assert result.checked
        assert result.findings or not result.gaps, key
        path.write_text(text)


def run(*arguments):
    app = typer.Typer()
    app.command()(commands.check)
    app.command()(commands.tiny)
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_the_exit_code_follows_the_findings(make, tmp_path):
    folder = make("llama")
    with edited(folder, "tokenizer_config.json") as settings:
        settings["tokenizer_class"] = "\x1b[31m[bold]"
    warned = run("check", folder)
    assert warned.exit_code == 0
    assert "\\x1b[31m[bold]" in warned.output
    drop(folder, "o_proj")
    failed = run("check", folder, "--json")
    assert failed.exit_code == 1
    assert json.loads(failed.output)["findings"][0]["stage"] == "checkpoint"
    (tmp_path / "empty").mkdir()
    assert run("check", tmp_path / "empty").exit_code == 3
    assert isinstance(run("check", tmp_path / "absent").exception, BadUsage)
    assert isinstance(run("check", folder, "--modalities", "smell").exception, BadUsage)
    assert run("tiny", folder, tmp_path / "empty").exit_code == 0
    assert "not an empty folder" in str(run("tiny", folder, tmp_path / "empty").exception)
