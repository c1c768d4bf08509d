"""A wrong setting or weight explains only what it causes: a second fault in the same module is a cause of its own."""

import pytest

SHORT = {"inputs": [{"name": "short", "token_ids": list(range(5, 35))}], "decode_steps": 2, "paths": []}
SHORT |= {"effort": "quick"}

SCALE = """
def scale(module, factor, start=0):
    def hook(module, args, output):
        output[0][start:] *= factor

    module.register_forward_hook(hook)
"""

WINDOW_AND_PROJECTION = f"""{SCALE}
def apply(model):
    scale(model.model.layers[1].self_attn.o_proj, -3, start=20)
"""

NO_QK_NORM = """
def apply(model):
    attention = model.model.layers[1].self_attn
    attention.q_norm.forward = attention.k_norm.forward = lambda x: x
"""

ONE_CAUSE_IN_EACH_LAYER = f"""{SCALE}
import copy

def apply(model):
    weight, rotary, epsilon, unknown = (layer.self_attn for layer in model.model.layers)
    weight.qkv_proj.weight[256:300] *= 1.25
    epsilon.k_norm.variance_epsilon = 0.5
    for attention in (rotary, unknown):
        attention.rotary_emb = copy.copy(attention.rotary_emb)
        attention.rotary_emb._buffers = dict(cos_sin_cache=attention.rotary_emb.cos_sin_cache.clone())
    table = rotary.rotary_emb.cos_sin_cache
    pairs = table.shape[1] // 2
    angles = torch.arange(len(table))[:, None] * 500.0 ** (-torch.arange(pairs) / pairs)
    table.copy_(1.1 * torch.cat([angles.cos(), angles.sin()], 1))
    unknown.rotary_emb.cos_sin_cache[10:] = unknown.rotary_emb.cos_sin_cache[9]
"""

SECOND_FAULT = """\
    for layer in model.model.layers:
        scale(layer.self_attn.o_proj, 1.5, start=20)
"""


def causes(result):
    return [(f.code, f.location, f.position) for f in result.findings if f.severity == "error" and not f.consequence]


def attention(layer):
    return f"model.layers.{layer}.self_attn"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_window_does_not_hide_a_fault_beyond_it(run, dtype):
    config = {"use_sliding_window": True, "sliding_window": 8, "num_hidden_layers": 3}
    config["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"]
    result = run("qwen3", "vllm", config=config, patch=WINDOW_AND_PROJECTION, dtype=dtype, **SHORT)
    assert causes(result) == [
        ("sliding-window", attention(0), 8),
        ("sliding-window", attention(1), 8),
        ("output", attention(1), 20),
    ]
    assert "remains when the reference is given the engine's sliding window" in result.findings[-1].message


def test_a_skipped_output_bias_does_not_explain_a_missing_norm_before_it(run):
    result = run("qwen3", "vllm", config={"attention_bias": True}, patch=NO_QK_NORM, **SHORT)
    assert causes(result) == [
        ("skipped-tensor", f"{attention(0)}.o_proj.bias", 0),
        ("skipped-tensor", f"{attention(1)}.o_proj.bias", 0),
        ("cache-key", attention(1), 0),
    ]


@pytest.mark.parametrize("more", [False, True], ids=["alone", "with a second fault"])
def test_each_cause_explains_its_own_effect_and_no_more(run, more):
    patch = ONE_CAUSE_IN_EACH_LAYER + (SECOND_FAULT if more else "")
    result = run("qwen3", "sglang", config={"num_hidden_layers": 4}, patch=patch, **SHORT)
    assert {(code, location) for code, location, _ in causes(result) if code != "output"} == {
        ("changed-weight", f"{attention(0)}.k_proj.weight"),
        ("rotary-table", attention(1)),
        ("norm-epsilon", attention(2)),
        ("rotary-table", attention(3)),
    }
    remaining = [(location, position) for code, location, position in causes(result) if code == "output"]
    assert remaining == ([(attention(layer), 20) for layer in range(3)] if more else [])
    # No frequencies give the last layer's table, so there the second fault is not seen, and the result says so.
    (gap,) = [gap.reason for gap in result.gaps if "could not be given" in gap.reason]
    assert f"rotary table. The differences in {attention(3)} are" in gap
