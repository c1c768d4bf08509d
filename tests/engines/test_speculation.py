"""Speculative decoding on the real engines. benchmarks/detection has every method, over several seeds."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("speculation")

TOKEN = 50
SMALL = {"inputs": [{"name": "same", "token_ids": [7, 9, 11], "completion_ids": [TOKEN] * 8}], "paths": []}
"""The forced tokens are all the same, so the token below them is only ever a wrong draft."""
TWO_LAYERS = {"num_hidden_layers": 2}
TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 2, "speculative_num_draft_tokens": 6}


def planting(*faults, more=""):
    calls = "".join(f"    speculation.{fault}(model)\n" for fault in faults)
    imports = f"import sys\nsys.path.append({str(Path(__file__).parents[2])!r})\n"
    return f"{imports}from benchmarks.detection.planted import speculation\ndef apply(model):\n{calls}    {more}\n"


def causes(result):
    return {finding.code: finding for finding in reversed(result.findings) if not finding.consequence}


@pytest.mark.parametrize(
    ("engine", "model", "method"),
    [("vllm", "lfm2", "ngram"), ("sglang", "qwen3", "draft"), ("sglang", "deepseek_v3", "mtp")],
)
def test_a_right_engine_matches_after_every_outcome_of_a_verify_step(run, engine, model, method):
    result = run(model, engine, speculative=method, **SMALL)

    assert (result.verdict, result.findings) == ("match", [])
    steps, rate = result.measures["activations"]["speculation"], result.measures["output"]["acceptance"]
    assert (steps["full"], steps["partial"], steps["none"], steps["rejected_rows"]) == (1, 1, 1, 5)
    assert result.coverage["output"] == 9
    assert rate["drafted"] >= rate["steps"] > 0
    assert [gap for gap in result.gaps if gap.stage in ("weights", "cache") and "prefix" not in gap.reason] == []


def test_vllm_faults_in_a_rejected_row_the_verifier_and_the_drafter_are_each_named(run):
    scaled = f"lambda module, args, out: out * (1 + (args[0] == {TOKEN - 1}))[:, None]"
    faults = planting(
        "close_draft_accepted",
        "verified_greedily",
        "drafter_tensor_skipped",
        more=f"model.model.embed_tokens.register_forward_hook({scaled})",
    )
    args = {"speculative_config": '{"method": "eagle", "num_speculative_tokens": 3}'}

    found = causes(run("qwen3", "vllm", config=TWO_LAYERS, patch=faults, setup={"args": args}, **SMALL))

    assert {*found} == {"skipped-tensor", "unwritten-parameter", "embeddings", "chosen-token", "distribution"}
    assert found["skipped-tensor"].location == "drafter.fc.weight"
    assert "for a rejected draft at position 5" in found["embeddings"].message
    assert "It shows only in rejected drafts." in found["embeddings"].message
    assert "output token 1, which was a draft" in found["chosen-token"].message


def test_sglang_leaves_a_rejected_branch_in_the_cache(run):
    keys = {"speculative": "eagle3", "setup": {"args": TREE}, "config": TWO_LAYERS}

    result = run("qwen3", "sglang", patch=planting("accepted_rows_not_moved"), **keys, **SMALL)

    first = result.first_divergence
    assert (first.stage, first.location) == ("cache", "model.layers.0.self_attn")
    assert "was written correctly and changed later" in first.message


def test_vllm_does_not_roll_a_conv_state_back(run):
    result = run("lfm2", "vllm", speculative="ngram", patch=planting("state_not_rolled_back"), **SMALL)

    first = result.first_divergence
    assert (first.code, first.location, first.position) == ("cache-conv", "model.layers.0.conv", 4)
    assert "It shows only after a draft was rejected." in first.message


def test_a_verifier_that_accepts_any_possible_draft_is_found(run):
    result = run("qwen3", "sglang", speculative="ngram", patch=planting("sampled_draft_unchecked"), **SMALL)

    assert {*causes(result)} == {"distribution"}
