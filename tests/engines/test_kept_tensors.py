"""`--keep-tensors` hands over what was compared: checked against the planted fault and against transformers itself."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from difftest.api import DifftestError, Report
from difftest.case import load_case
from difftest.report.json_file import to_json
from tests.support.planted import INPUTS

SCALED = """
def apply(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * 1.5)
"""


@pytest.fixture
def keeping(runner, write_case, tmp_path, monkeypatch):
    """Takes the globs and what `write_case` takes, and gives a report."""

    def run(globs, *arguments, **keys):
        monkeypatch.setattr(runner, "options", replace(runner.options, keep_tensors=globs))
        case = load_case(write_case(*arguments, inputs=INPUTS, decode_steps=3, effort="quick", **keys))
        return Report(exit_code=0, cases=to_json([runner.run(case, case.dtypes[0])]), folder=tmp_path)

    return run


def test_the_first_divergence_and_the_modules_asked_for(keeping, made, engine):
    folder = made("qwen3", num_hidden_layers=2)
    report = keeping(("", "model.layers.?", "*.0.self_attn", "lm_head"), folder, engine, patch=SCALED)
    (result,) = report.cases[0]["engines"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)

    mlp = report.tensors()
    assert (mlp.module, mlp.input, mlp.kind) == ("model.layers.1.mlp", result["first_divergence"]["input"], "output")
    torch.testing.assert_close(mlp.engine, 1.5 * mlp.reference, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(model.model.layers[1].mlp(mlp.engine_input), mlp.reference)

    # This input ran in a batch, and its rows come from prefill and from decode steps.
    first, second = (report.tensors(f"model.layers.{layer}", input="20 ids") for layer in (0, 1))
    assert first.positions.tolist() == [*range(23)]
    assert first.token_ids[:20].tolist() == INPUTS[1]["token_ids"]
    alone = model(first.token_ids[None], output_hidden_states=True).hidden_states
    torch.testing.assert_close(first.engine, alone[1][0], atol=1e-4, rtol=1e-4)
    assert torch.equal(second.engine_input, first.engine)

    assert report.tensors("lm_head").engine.shape[1] == model.config.vocab_size
    keys = report.tensors("model.layers.0.self_attn", kind="key")
    torch.testing.assert_close(keys.engine, keys.reference, atol=1e-4, rtol=1e-4)
    plain = load_file(f"{result['tensors']}/model.layers.0/2-20_ids/output.safetensors")
    assert plain.keys() == {"engine", "reference", "positions", "token_ids"}
    assert torch.equal(plain["engine"], first.engine)
    with pytest.raises(DifftestError, match=r'the module "model\.norm"\. Give one of: .*model\.layers\.1\.mlp'):
        report.tensors("model.norm")


def test_nothing_is_kept_for_a_match_and_a_glob_must_match_a_module(keeping):
    report = keeping(("",), "qwen3", "hf")
    (result,) = report.cases[0]["engines"]
    assert (result["verdict"], "tensors" in result) == ("match", False)
    assert any("no module diverges" in note for note in result["notes"])
    with pytest.raises(DifftestError, match="No tensors were kept"):
        report.tensors()
    with pytest.raises(DifftestError, match=r'matches none .* Did you mean "model\.layers\.0\.mlp"'):
        keeping(("model.layers.0.mlp.up_proj",), "qwen3", "hf")
