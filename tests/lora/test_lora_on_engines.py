"""Adapters in the real engines. cases/known has the engines' own faults, and benchmarks/detection more planted ones."""

import pytest
from safetensors.torch import load_file, save_file

from benchmarks.detection import runs
from benchmarks.detection.faults import FAULTS, LORA
from benchmarks.detection.scoring import named
from benchmarks.detection.workspace import Workspace
from difftest.checkpoint.tiny import lora
from difftest.findings import Stage, Verdict

pytestmark = pytest.mark.xdist_group("lora")


def test_the_base_and_two_adapters_match(run, engine):
    result = run("qwen3", engine, lora=LORA)

    assert result.verdict is Verdict.MATCH, result.reason
    # A gap would say that a tensor was not traced, that no step mixed the adapters, or that no prefix was shared.
    assert [gap for gap in result.gaps if gap.stage is not Stage.OUTPUT] == []
    assert any("LoRA matmuls" in name for name in result.substitutes)


def test_a_wrong_adapter_and_a_shared_cache_are_placed(runner, tmp_path):
    by_name = {fault.name: fault for fault in FAULTS}
    wanted = ("fault/adapter_of_neighbour/float32/vllm", "fault/adapters_share_cache/float32/sglang")

    wrong, shared = runs.planted(runner, Workspace(tmp_path, "quick"), FAULTS, wanted.__contains__)

    assert named(by_name[wrong.subject], wrong), wrong
    assert "and there it got the values of " in wrong.causes[0].message
    assert named(by_name[shared.subject], shared), shared


@pytest.mark.parametrize(
    ("alpha", "reason"), [(0, "each of its updates is zero"), (16, "changes nothing beyond bfloat16's rounding")]
)
def test_an_adapter_that_changes_nothing_is_no_match(run, made, tmp_path, alpha, reason):

    base, file = made("qwen3"), tmp_path / "faint/adapter_model.safetensors"
    lora.build(base, {"lora_alpha": alpha}, 0, file.parent)
    save_file({name: 0.01 * tensor for name, tensor in load_file(file).items()}, file)

    result = run(file.parent, "hf", dtype="bfloat16", paths=[], decode_steps=1)

    assert result.verdict is Verdict.ERROR
    assert reason in result.reason
