"""Live updates of the real engines. benchmarks/detection has more models and faults."""

import pytest

from difftest.cpu import sleep
from difftest.findings import Stage, Verdict
from tests.support.planting import planting

pytestmark = pytest.mark.xdist_group("reload")

SEEDED = {"reload": {"seed": 1}, "paths": ["prefix"], "inputs": [{"prompt": "The tide"}], "decode_steps": 2}


def causes(result):
    return {(f.code, f.location, f.after_reload) for f in result.findings if not f.consequence}


def test_a_correct_update_and_sleep_match(run, engine):
    result = run("qwen3", engine, config={"tie_word_embeddings": True}, dtype="bfloat16", **SEEDED)

    assert result.verdict is Verdict.MATCH, result.reason
    # A gap would say that the engine did not sleep, that no prompt was cached, or that the logits are not the same.
    assert [gap for gap in result.gaps if gap.stage is not Stage.OUTPUT] == []
    assert sleep.NAME in result.substitutes


def test_a_skipped_tensor_a_stale_matrix_and_a_stale_cache_are_placed(run, engine):
    patch = planting("reload.update_skips_norm", "reload.absorbed_matrices_stale", "reload.prefix_cache_survives")
    config = {"num_hidden_layers": 2, "first_k_dense_replace": 2}

    result = run("deepseek_v3", engine, config=config, patch=patch, **SEEDED)

    assert causes(result) == {
        ("skipped-update", "model.layers.1.input_layernorm.weight", True),
        ("stale-tensor", "model.layers.1.self_attn", True),
        ("stale-prefix-cache", None, True),
    }


def test_a_fault_of_a_cold_start_is_not_blamed_on_the_update(run):
    patch = planting("activations.down_proj_kernel_scaled", "reload.rotary_table_lost_in_sleep")

    result = run("qwen3", "sglang", patch=patch, **SEEDED | {"inputs": [{"token_ids": [*range(5, 45)]}]})

    assert causes(result) == {
        ("output", "model.layers.1.mlp", False),
        ("lost-in-sleep", "model.layers.0.self_attn", True),
    }
