"""Faults planted in the real engines are located correctly, and differences of convention are not reported."""

import pytest

from tests.support.planting import planting

SHORT = {"inputs": [{"name": "ids", "token_ids": list(range(20, 32))}], "decode_steps": 3, "paths": []}

SCALE_OUTPUT = """
def scale(module, factor):
    def forward(*args, original=module.forward, **kwargs):
        output = original(*args, **kwargs)
        return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor

    module.forward = forward
"""

# Scales one layer's cache once, as the first decode step reaches that layer.
CORRUPT_CACHE = """
import gc

def pools(layer, number):
    for module in (module for module in layer.modules() if hasattr(module, "kv_cache")):
        if not isinstance(module.kv_cache, tuple):
            return {{"key": module.kv_cache}}
        # Layers share their pages, so only the request's own block may be touched.
        from vllm.forward_context import get_forward_context

        metadata = vars(get_forward_context().attn_metadata[module.prefix])
        block = next(v for name, v in metadata.items() if "state_indices" in name and v is not None and v.numel())
        return {{kind: pool[int(block)] for kind, pool in zip(("conv", "state"), module.kv_cache)}}
    gc.unfreeze()
    runner = next(found for found in gc.get_objects() if type(found).__name__ == "ModelRunner")
    requests = runner.req_to_token_pool
    if number in getattr(requests, "mamba_map", ()):
        states = requests.mamba_pool.mamba2_layer_cache(requests.mamba_map[number])
        return {{"conv": states.conv[0], "state": states.temporal}}
    return {{"key": runner.token_to_kv_pool.layer_router.read(number).key()}}

def apply(model):
    layer, calls = next(m for name, m in model.named_modules() if name.endswith("layers.{layer}")), []

    def corrupt(module, args):
        calls.append(None)
        if len(calls) == 2:
            pools(layer, {layer})["{kind}"].mul_(1.5)

    layer.register_forward_pre_hook(corrupt)
"""


def place(finding):
    return finding.stage, finding.location, finding.layer


def causes(result):
    return [finding for finding in result.findings if finding.severity == "error" and not finding.consequence]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_two_small_faults_are_both_named_in_order(run, engine, dtype):
    patch = f"""{SCALE_OUTPUT}
def apply(model):
    scale(model.model.layers[1].self_attn, 1.03)
    scale(model.model.layers[0].mlp, 1.03)
"""
    result = run("qwen3", engine, patch=patch, dtype=dtype, **SHORT)
    assert result.verdict == "diverged"
    assert [place(cause) for cause in causes(result)] == [
        ("activations", "model.layers.0.mlp", 0),
        ("activations", "model.layers.1.self_attn", 1),
    ]
    assert "1.03 times the reference's" in result.first_divergence.message


def test_a_router_outside_the_moe_module_is_judged_by_its_probabilities(run):
    config = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
    patch = f"{SCALE_OUTPUT}\ndef apply(model):\n    scale(model.model.layers[1].router, 1.03)"
    result = run("gemma4_text", "vllm", config=config, patch=patch, **SHORT)
    assert place(result.first_divergence) == ("activations", "model.layers.1.router", 1)
    assert {cause.layer for cause in causes(result)} == {1}


def test_a_changed_weight_is_named_with_its_slice_and_first_consequence(run, engine):
    patch = "def apply(model):\n    model.model.layers[1].self_attn.qkv_proj.weight[256:384] *= 1.25"
    result = run("qwen3", engine, patch=patch, config={"attention_bias": False}, **SHORT)
    (cause,) = causes(result)
    assert place(cause) == ("weights", "model.layers.1.self_attn.k_proj.weight", 1)
    assert "qkv_proj.weight[256:384]" in cause.message
    assert "1.25 times" in cause.message


def test_a_norm_that_adds_another_epsilon_than_it_states_is_found_in_bfloat16(run, engine):
    patch = """
    def apply(model):
        norm = model.model.layers[1].input_layernorm

        def forward(*args, original=norm.forward, **kwargs):
            norm.variance_epsilon = 1e-6
            try:
                return original(*args, **kwargs)
            finally:
                norm.variance_epsilon = 1e-5

        norm.forward = forward
    """
    result = run("qwen3", engine, patch=patch, config={"rms_norm_eps": 1e-5}, dtype="bfloat16", **SHORT)
    assert [(cause.code, cause.location) for cause in causes(result)] == [
        ("norm-epsilon", "model.layers.1.input_layernorm")
    ]


def test_a_residual_stream_kept_scaled_is_no_divergence_and_hides_no_fault(run):
    """vLLM divides DeepSeek's stream by the routed scaling factor in float16."""
    patch = f"{SCALE_OUTPUT}\ndef apply(model):\n    scale(model.model.layers[1].self_attn, 1.01)"
    result = run("deepseek_v3", "vllm", patch=patch, dtype="float16", **SHORT)
    assert [place(cause) for cause in causes(result)] == [("activations", "model.layers.1.self_attn", 1)]
    assert "The engine keeps its residual stream scaled by 0.4, which its norms undo." in result.notes


def test_positions_counted_from_one_are_no_divergence(run):
    """SGLang's multimodal Gemma 3 counts from one, which rotates every cached key and changes no output."""
    result = run("gemma3", "sglang", dtype="bfloat16", modalities=["text"], **SHORT)
    assert (result.verdict, result.findings) == ("match", [])
    assert not [gap for gap in result.gaps if gap.stage == "cache"]


def test_one_wrong_logit_in_a_large_vocabulary_is_found_in_bfloat16(run):
    patch = """
    def apply(model):
        def lower_the_best(module, args, logits):
            return logits.scatter_add(1, logits.argmax(1, keepdim=True), torch.full_like(logits[:, :1], -0.5))

        model.logits_processor.register_forward_hook(lower_the_best)
    """
    result = run("qwen3", "vllm", patch=patch, config={"vocab_size": 16384}, dtype="bfloat16", **SHORT)
    assert [place(cause) for cause in causes(result)] == [("logits", "lm_head", None)]
    assert "off in a few entries" in result.first_divergence.message


@pytest.mark.parametrize(("factor", "found"), [(1.0, []), (1.1, [("activations", "model.layers.1.self_attn", 1)])])
def test_attention_over_an_fp8_cache_is_judged_by_that_rounding(run, factor, found):
    patch = f"{SCALE_OUTPUT}\ndef apply(model):\n    scale(model.model.layers[1].self_attn, {factor})"
    result = run(
        "llama", "sglang", patch=patch, setup={"args": {"kv_cache_dtype": "fp8_e4m3"}}, dtype="bfloat16", **SHORT
    )
    assert [place(cause) for cause in causes(result)] == found
    assert not [gap for gap in result.gaps if gap.stage in ("activations", "cache")]


def test_a_branch_scaled_outside_its_module_is_no_divergence(run, engine):
    """The engine's attention output is doubled and the next norm halves its input, so the model is the same."""
    patch = f"""{SCALE_OUTPUT}
def apply(model):
    for layer in model.model.layers:
        scale(layer.self_attn, 2.0)
        norm = layer.post_attention_layernorm
        norm.forward = lambda x, *rest, original=norm.forward, **more: original(x / 2 if rest else x, *rest, **more)
    scale(model.model.layers[1].mlp, FACTOR)
"""
    clean = run("qwen3", engine, patch=patch.replace("FACTOR", "1.0"), **SHORT)
    assert clean.verdict == "match"
    assert {gap.location for gap in clean.gaps if "means something else" in gap.reason} == {
        "model.layers.0.self_attn",
        "model.layers.1.self_attn",
    }
    faulty = run("qwen3", engine, patch=patch.replace("FACTOR", "1.01"), **SHORT)
    assert [place(cause) for cause in causes(faulty)] == [("activations", "model.layers.1.mlp", 1)]


@pytest.mark.parametrize(
    ("model", "config", "layer", "kind", "module"),
    [
        ("qwen3", {}, 1, "key", "self_attn"),
        ("lfm2", {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}, 2, "conv", "conv"),
        ("qwen3_next", {}, 0, "state", "linear_attn"),
    ],
)
def test_a_corrupted_cache_is_reported_before_the_decode_that_reads_it(run, engine, model, config, layer, kind, module):
    patch = CORRUPT_CACHE.format(layer=layer, kind=kind)
    result = run(model, engine, config=config, patch=patch, dtype="float16", **SHORT)
    first, location = result.first_divergence, f"model.layers.{layer}.{module}"
    assert (place(first), first.code, first.phase) == (("cache", location, layer), f"cache-{kind}", "decode")
    affected = [finding for finding in result.findings if finding.stage == "activations"]
    assert [(finding.location, finding.phase, finding.consequence) for finding in affected] == [
        (location, "decode", True)
    ]


@pytest.mark.parametrize("model", ["llama", "mixtral"])
def test_tensor_parallel_matches(run, engine, model):
    result = run(model, engine, tensor_parallel=2, dtype="bfloat16", **SHORT)
    assert (result.verdict, result.findings) == ("match", [])
    assert all(result.coverage[stage] for stage in ("weights", "activations", "cache", "logits"))


def test_a_fault_on_rank_one_alone_is_caught(run, engine):
    patch = f"""{SCALE_OUTPUT}
def apply(model):
    if torch.distributed.get_rank() == 1:
        scale(model.model.layers[1].mlp, 1.05)
"""
    result = run("qwen3", engine, patch=patch, tensor_parallel=2, **SHORT)
    assert place(result.first_divergence) == ("activations", "model.layers.1.mlp", 1)


def test_a_clear_routing_flip_is_a_finding_and_idle_experts_are_listed(run, engine):
    patch = """
    def apply(model):
        layer = model.model.layers[1]
        gate = (getattr(layer, "mlp", None) or layer.block_sparse_moe).gate
        gate.register_forward_hook(lambda module, args, output: (output[0].roll(1, -1), *output[1:]))
    """
    result = run("mixtral", engine, patch=patch, config={"num_local_experts": 32}, dtype="bfloat16", **SHORT)
    (cause,) = causes(result)
    assert (place(cause), cause.code, cause.position) == (("activations", "model.layers.1.mlp", 1), "routing", 0)
    assert any(gap.location == "model.layers.0.mlp" and "No token reached" in gap.reason for gap in result.gaps)


def test_every_serving_path_is_taken_and_a_finding_says_which_show_it(run, engine):
    """Position 75 is corrupted only the second time that it is computed, in the request that repeats a prefix."""
    patch = """
    def apply(model):
        attention, seen = model.model.layers[1].self_attn, []

        def hook(module, args, kwargs, output):
            positions = kwargs["positions"].tolist()
            for row, position in enumerate(positions):
                if max(seen, default=0) > 87 and position == 75:
                    output[row] *= 1.5
            seen.extend(positions)

        attention.register_forward_hook(hook, with_kwargs=True)
    """
    result = run("qwen3", engine, patch=patch, inputs=SHORT["inputs"], decode_steps=1)
    assert result.measures["activations"]["paths"] == ["plain", "batch", "chunks", "prefix", "reuse"]
    (cause,) = causes(result)
    assert (place(cause), cause.input) == (("activations", "model.layers.1.self_attn", 1), "repeated-prefix")
    assert "Shown by: a prefix-cache hit. Not by: a request alone, an uneven batch" in cause.message


def test_a_fault_in_the_vision_tower_is_named_at_its_block(run, engine):
    patch = f"""{SCALE_OUTPUT}
def apply(model):
    scale(next(m for name, m in model.named_modules() if name.endswith("layers.1.feed_forward")), 1.1)
"""
    result = run("pixtral", engine, patch=patch, config={"vision_config": {"hidden_act": "silu"}}, paths=[])
    (cause,) = [cause for cause in causes(result) if cause.stage != "processor"]
    assert (cause.location, cause.input) == ("model.vision_tower.transformer.layers.1.feed_forward", "image")


def test_different_pixels_are_a_finding_of_the_processor(run):
    args = {"mm_processor_kwargs": {"image_mean": [0.1, 0.1, 0.1]}}
    # The reference is given a setup's own args too, so these are added where difftest does not see them.
    patch = planting(before_start=[f"arguments.add_unseen('vllm', {args})"])
    (cause,) = causes(run("llava", "vllm", patch=patch, paths=[]))
    assert (cause.stage, cause.code, cause.input) == ("processor", "pixels", "image")
