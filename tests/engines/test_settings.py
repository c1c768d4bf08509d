"""The settings stage on the real engines: bugs in their releases, and planted faults that no output shows."""

from difftest.findings import Stage, Verdict

SHORT = {"inputs": [{"name": "short", "token_ids": list(range(5, 17))}], "decode_steps": 1}

HIDDEN_FAULTS = """
import copy

def apply(model):
    layers = model.model.layers
    layers[0].self_attn.q_norm.variance_epsilon = 1e-5
    attention = layers[0].self_attn.attn
    if hasattr(attention, "impl"):
        attention.impl.sliding_window, attention.impl.logits_soft_cap = (299, 0), 500.0
    else:
        attention.sliding_window_size, attention.logit_cap = 299, 500.0
    rotary = layers[1].self_attn.rotary_emb = copy.copy(layers[1].self_attn.rotary_emb)
    rotary._buffers = {"cos_sin_cache": rotary.cos_sin_cache.clone()}
    rotary.cos_sin_cache[100:] = rotary.cos_sin_cache[99]
"""

UNUSED_ATTRIBUTE = """
def apply(model):
    mlp = model.model.layers[1].mlp
    mlp.act_fn, kept = torch.nn.Tanh(), mlp.act_fn
    mlp.forward = lambda x, *args, **kwargs: mlp.down_proj(kept(mlp.gate_up_proj(x)[0]))[0]
"""


def of_settings(items):
    return [item for item in items if item.stage is Stage.SETTINGS]


def rows(result):
    return {(row["setting"], row["reference"], row["engine"]) for row in result.measures["settings"]["table"]}


def test_what_no_output_shows_is_an_error_with_no_position(run, engine):
    config = {"rms_norm_eps": 1e-6, "max_position_embeddings": 512}
    result = run("qwen3", engine, config=config, dtype="bfloat16", patch=HIDDEN_FAULTS, **SHORT)
    assert result.verdict is Verdict.DIVERGED
    assert [(f.code, f.location, f.severity, f.position) for f in result.findings] == [
        ("sliding-window", "model.layers.0.self_attn", "error", None),
        ("soft-cap", "model.layers.0.self_attn", "error", None),
        ("norm-epsilon", "model.layers.0.self_attn", "error", None),
        ("rotary-table", "model.layers.1.self_attn", "error", None),
    ]
    window, _, epsilon, rotary = result.findings
    assert "no sliding window; the engine built it with 300." in window.message
    assert "q_norm a norm epsilon of 1e-06; the engine built it with 1e-05." in epsilon.message
    assert (epsilon.file, epsilon.key, epsilon.at_fault) == ("config.json", "rms_norm_eps", "engine")
    assert "at position 127" in rotary.message


def test_an_ignored_window_keeps_the_position_of_its_consequence(run):
    result = run("mistral", "sglang", config={"sliding_window": 8}, **SHORT)
    first = result.first_divergence
    assert (first.code, first.location, first.key) == ("sliding-window", "model.layers.0.self_attn", "sliding_window")
    assert (first.input, first.phase, first.position) == ("short", "prefill", 8)
    assert all(finding.consequence for finding in result.findings if finding.stage is not Stage.SETTINGS)


def test_the_reference_is_blamed_for_an_epsilon_that_it_ignores(run):
    config = {"rms_norm_eps": 0.01, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "routed_scaling_factor": 2.5}
    result = run("deepseek_v3", "vllm", config=config, **SHORT)
    assert {(f.code, f.key, f.at_fault, f.severity) for f in of_settings(result.findings)} == {
        ("norm-epsilon", "rms_norm_eps", "reference", "error")
    }
    assert rows(result) >= {
        ("router scoring", "sigmoid", "sigmoid"),
        ("routed scale", "2.5", "2.5"),
        ("rotary pairs", "neighbours", "neighbours"),
    }


def test_windows_and_soft_caps_that_agree_are_read_in_full(run, engine):
    config = {"sliding_window": 8, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    result = run("gemma2", engine, config=config, **SHORT)
    assert (result.verdict, of_settings(result.gaps)) == (Verdict.MATCH, [])
    assert rows(result) >= {
        ("sliding window", "8", "8"),
        ("sliding window", "none", "none"),
        ("attention soft cap", "50", "50"),
        ("final soft cap", "30", "30"),
        ("activation", "gelu_tanh", "gelu_tanh"),
    }


def test_the_transformers_backend_is_read_too(run):
    patch = "def apply(model):\n    model.model.rotary_emb.inv_freq *= 1.0003"
    setup = {"args": {"model_impl": "transformers"}}
    config = {"max_position_embeddings": 4096}
    result = run("llama", "vllm", config=config, dtype="bfloat16", patch=patch, setup=setup, **SHORT)
    assert result.implementation == "transformers"
    assert {(finding.code, finding.position) for finding in result.findings} == {("rotary-table", None)}
    assert of_settings(result.gaps) == []


def test_an_attribute_that_the_engine_never_uses_is_a_gap(run):
    result = run("qwen3", "vllm", patch=UNUSED_ATTRIBUTE, **SHORT)
    assert (result.verdict, result.findings) == (Verdict.MATCH, [])
    assert [gap.location for gap in of_settings(result.gaps)] == ["model.layers.1.mlp"]
