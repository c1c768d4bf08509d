"""Config keys that transformers' model code reads and an engine's does not."""

import pytest

from difftest.findings import Stage, Verdict

SHORT = {"inputs": [{"name": "short", "token_ids": list(range(5, 35))}], "decode_steps": 1, "paths": []}
SHORT |= {"effort": "quick"}

CLIPS_WITHOUT_THE_KEY = """
def apply(model):
    for layer in model.model.layers:
        layer.self_attn.attn.register_forward_pre_hook(lambda _, args: (*(x.clamp(-8, 8) for x in args[:3]), *args[3:]))
"""

SCALED_PROJECTION = """
def apply(model):
    def hook(module, args, output):
        output[0][20:] *= -3

    model.model.layers[1].self_attn.o_proj.register_forward_hook(hook)
"""


def clipping(limit):
    return {"clip_qkv": limit, "num_key_value_heads": 4}  # SGLang's OLMoE has no grouped-query attention


def causes(result):
    return [finding for finding in result.findings if finding.severity == "error" and not finding.consequence]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_ignored_limit_that_no_input_reaches_is_an_error(run, dtype):
    result = run("olmoe", "sglang", config=clipping(8.0), dtype=dtype, **SHORT)
    (finding,) = result.findings
    assert (result.verdict, finding.stage, finding.code) == (Verdict.DIVERGED, Stage.SETTINGS, "unread-key")
    assert (finding.key, finding.location, finding.position) == ("clip_qkv", "model.layers.0.self_attn", None)
    assert "sets clip_qkv to 8.0" in finding.message


def test_an_ignored_time_step_limit_that_no_input_reaches_is_an_error(run):
    inputs = {"inputs": [{"token_ids": [20, 21, 22, 23]}]}
    (finding,) = run("mamba2", "vllm", config={"time_step_limit": [0.0, 10.0]}, **SHORT | inputs).findings
    assert (finding.code, finding.key, finding.severity) == ("unread-key", "time_step_limit", "error")


def test_an_ignored_key_explains_its_own_effect_and_no_more(run):
    result = run("olmoe", "sglang", config=clipping(2.0), patch=SCALED_PROJECTION, **SHORT)
    key, other = causes(result)
    assert (key.code, key.key, key.location, key.input) == (
        "unread-key",
        "clip_qkv",
        "model.layers.0.self_attn",
        "short",
    )
    assert (other.code, other.location, other.position) == ("output", "model.layers.1.self_attn", 20)


def test_an_engine_that_has_the_same_fact_from_elsewhere_matches(run):
    result = run("olmoe", "sglang", config=clipping(8.0), patch=CLIPS_WITHOUT_THE_KEY, **SHORT)
    assert (result.verdict, result.findings) == (Verdict.MATCH, [])
    assert not [gap for gap in result.gaps if "clip_qkv" in gap.reason]
