"""Models that transformers does not have. Their remote code is the reference, or else there is no reference."""

import json
import shutil
from pathlib import Path

import pytest

from difftest.checkpoint.tiny import build

SHORT = {"inputs": [{"name": "ids", "token_ids": list(range(20, 32))}], "decode_steps": 4, "paths": []}


def edit_config(folder, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """Build a remote-code checkpoint. Its `architectures` makes the engines run it with their Mistral code."""
    folder = tmp_path_factory.mktemp("remote")
    build("mistral", {"sliding_window": None}, folder)
    shutil.copy(Path(__file__).with_name("remote_code") / "modeling_harbour.py", folder)
    auto_map = {"AutoConfig": "modeling_harbour.HarbourConfig", "AutoModelForCausalLM": "modeling_harbour.HarbourModel"}
    edit_config(folder, model_type="harbour", auto_map=auto_map)
    return folder


def test_remote_code_with_its_own_cache_is_the_reference(run, engine, remote):
    result = run(remote, engine, trust_remote_code=True, **SHORT)
    assert (result.verdict, result.findings) == ("match", [])
    assert not [gap for gap in result.gaps if gap.stage in ("activations", "cache")]
    assert result.measures["cache"]["clean_margin"]["token"] > 0


def test_a_fault_planted_in_the_remote_code_is_located(run, engine, remote, tmp_path):
    folder = shutil.copytree(remote, tmp_path / "faulty")
    edit_config(folder, leaky_layer=1)
    result = run(folder, engine, trust_remote_code=True, **SHORT)
    assert {(finding.location, finding.layer) for finding in result.findings} == {("model.layers.1.mlp", 1)}


@pytest.fixture
def no_reference(tmp_path):
    """Return case keys under which transformers cannot load the model."""
    (tmp_path / "refuse.py").write_text("def apply(model):\n    raise NotImplementedError('not this model')\n")
    return {"reference": {"patch": "refuse.py:apply"}, **SHORT}


def test_with_no_reference_the_engine_is_checked_against_itself_and_does_not_pass(run, engine, no_reference):
    result = run("qwen3", engine, **no_reference)
    assert (result.verdict, result.findings) == ("error", [])
    assert "only checked against itself" in result.reason
    assert all(result.coverage[stage] for stage in ("activations", "cache", "logits"))


def test_with_no_reference_a_fault_of_decode_is_still_found(run, engine, no_reference):
    patch = """
    def apply(model):
        calls = []

        def hook(module, args, output):
            calls.append(None)
            return output * 2 if len(calls) > 2 and len(output) == 1 else output

        model.model.layers[1].mlp.register_forward_hook(hook)
    """
    result = run("qwen3", engine, patch=patch, **no_reference)
    first = result.first_divergence
    assert (result.verdict, first.code, first.layer, first.phase) == ("diverged", "prefill-against-decode", 1, "decode")
