"""An RL dump against the real engines. benchmarks/rollouts has dumps that the engines sampled themselves."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.rollouts.dumps import shifted, updated
from benchmarks.rollouts.scored import scored, scored_rows
from difftest.findings import Stage, Verdict

pytestmark = pytest.mark.xdist_group("rollouts")

SHORT = {"paths": [], "decode_steps": 1}


def named(**rows):
    return [row | {"name": name} for name, row in rows.items()]


def split_anew(model):
    """Return a rollout that sampled "t", "h" where the tokenizer, and so the dump, has the one token "th"."""
    tokenizer, reference = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    before, after = (tokenizer.encode(text, add_special_tokens=False) for text in ("0123456789.", "!0123456789" * 2))
    sampled = scored(reference, [1, 9, 8], before + tokenizer.convert_tokens_to_ids(["t", "h"]) + after)
    ids = before + tokenizer.encode("th", add_special_tokens=False) + after
    return sampled | {"completion_ids": ids, "logprobs": sampled["logprobs"][: len(ids)]}


def test_the_four_causes_are_told_apart_in_one_dump(run, made, tmp_path):
    model = made("qwen3", max_position_embeddings=256)
    clean, other = scored_rows(model, 2, 40)
    rows = named(
        clean=clean,
        stale=scored_rows(updated(model, 0.01, tmp_path / "old"), 1, 40, seed=1)[0],
        shifted=shifted(other, 1),
        cool=scored_rows(model, 1, 40, temperature=0.7, seed=2)[0],
        anew=split_anew(model),
        long={"token_ids": [5] * 250, "completion_ids": [6] * 20, "logprobs": [-1.0] * 20},
    )

    result = run(model, "sglang", inputs=rows, **SHORT)

    assert {(finding.code, finding.input, finding.at_fault) for finding in result.findings} == {
        ("dump-stale-weights", "stale", "dump"),
        ("dump-shifted", "shifted", "dump"),
        ("dump-temperature", "cool", "dump"),
        ("dump-retokenised", "anew", "dump"),
    }
    measured = result.measures[Stage.OUTPUT]["rollouts"]
    assert (measured["count"], [*measured["skipped"].values()]) == (5, [1])
    assert measured["parts"]["engine_vs_reference"]["k3"] < 1e-9 < measured["parts"]["dump_vs_engine"]["k3"]


def test_a_clean_dump_matches_in_bfloat16_and_masked_tokens_do_not_count(run, made):
    one, other = scored_rows(model := made("qwen3"), 2, 40)
    other |= {"logprobs": [0.0] * 5 + other["logprobs"][5:], "loss_mask": [0] * 5 + [1] * 35}

    result = run(model, "vllm", inputs=[one, other], dtype="bfloat16", **SHORT)

    assert result.verdict is Verdict.MATCH, result.findings
    assert result.measures[Stage.OUTPUT]["rollouts"]["parts"]["total"]["tokens"] == 75


def test_an_engines_fault_is_placed_and_the_dump_is_not_blamed(run, made):
    patch = "def apply(model): model.model.layers[1].mlp.down_proj.weight.mul_(1.1)"

    result = run(model := made("qwen3"), "hf", inputs=scored_rows(model, 2, 40), patch=patch, **SHORT)

    assert [(finding.location, finding.at_fault) for finding in result.findings] == [("model.layers.1.mlp", "engine")]
