"""Faults in pooling models, on the real engines. cases/ has the clean ones, and the engines' own bugs."""

import pytest

from difftest.findings import Verdict
from tests.support.planting import causes, planting

pytestmark = pytest.mark.xdist_group("pooling")


def test_token_types_a_causal_mask_and_a_wrong_head_are_each_placed(run, engine):
    patch = planting("pooling.token_types_dropped", "pooling.encoder_is_causal", "pooling.pooler_without_tanh")

    result = run("bert", engine, task="score", dtype="bfloat16", patch=patch)

    assert causes(result) == {
        ("embeddings", "bert.embeddings"),
        ("output", "bert.encoder.layer.1.attention"),
        ("pooled-output", "classifier"),
    }
    assert "token types" in result.first_divergence.message


def test_cls_for_mean_is_named(run):
    result = run("bert", "vllm", task="embed", dtype="bfloat16", patch=planting("pooling.cls_for_mean"))

    assert causes(result) == {("pooled-output", "pooler")}
    assert (
        "first (CLS) token's vector, normalised, where the checkpoint asks for the mean" in result.findings[0].message
    )


def test_an_architecture_that_the_engine_does_not_serve_is_an_error(run):
    result = run("mpnet", "sglang", task="embed")

    assert result.verdict is Verdict.ERROR
    assert result.reason.startswith('sglang does not serve MPNetModel for the task "embed".')
