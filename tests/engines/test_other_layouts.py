"""Sound models whose tensors the engine lays out otherwise than transformers does raise no alarm."""

import pytest
from PIL import Image, ImageDraw

from difftest.reference.test_image import draw_test_image


@pytest.mark.parametrize(
    ("model_type", "tokens"),
    [
        ("glm4v", 4),  # position embeddings computed from zeros, and a convolution with a 1 by 1 output
        ("cosmos3_edge", 4),  # patches in another order
        ("llama4", 63),  # decoding leaves the first chunk, whose blocks are then used again
    ],
)
def test_it_matches(run, tmp_path, model_type, tokens):
    inputs = [{"token_ids": list(range(130, 130 + tokens))}]
    inputs.append({"prompt": "Hm?", "images": [str(draw_test_image(tmp_path / "image.png"))]})
    result = run(model_type, "vllm", inputs=inputs, decode_steps=4, paths=[], effort="quick")
    assert result.verdict == "match", [found.message for found in result.findings] or result.reason


def test_a_small_fault_is_placed_in_a_tower_that_reorders_its_patches(run, tmp_path):
    patch = """
        def apply(model):
            (name,) = [name for name, _ in model.named_modules() if "visual" in name and name.endswith("1.self_attn")]
            model.get_submodule(name).register_forward_hook(lambda module, args, output: output * 1.03)
    """
    inputs = [{"prompt": "Hm?", "images": [str(draw_test_image(tmp_path / "image.png"))]}]
    result = run("cosmos3_edge", "vllm", patch=patch, dtype="bfloat16", inputs=inputs, paths=[], effort="quick")
    assert [found.location for found in result.findings if found.severity == "error" and not found.consequence] == [
        "model.visual.encoder.layers.1.self_attn"
    ]


def test_patches_that_look_alike_are_matched_too(run, tmp_path):
    white = Image.new("RGB", (224, 224), "white")
    white.save(tmp_path / "white.png")
    ImageDraw.Draw(white).multiline_text((10, 10), "a line of pale text\n" * 5, fill=(230, 230, 230))
    white.save(tmp_path / "page.png")
    inputs = [{"prompt": "Hm?", "images": [str(tmp_path / name)]} for name in ("white.png", "page.png")]
    result = run("cosmos3_edge", "vllm", inputs=inputs, decode_steps=1, paths=[], effort="quick")
    assert result.verdict == "match", [found.message for found in result.findings] or result.reason


@pytest.mark.parametrize(("cap", "expected"), [(20.0, []), (None, ["final-soft-cap"]), (30.0, ["final-soft-cap"])])
def test_a_cap_that_the_model_applies_after_its_logits_processor_is_measured(run, cap, expected):
    patch = f"""
        def apply(model):
            model.final_logit_softcapping = {cap}
    """
    keys = {"dtype": "bfloat16", "modalities": ["text"], "inputs": [{"token_ids": [130, 131]}], "decode_steps": 0}
    result = run("muse_glimmer", "vllm", patch=patch, paths=[], effort="quick", **keys)
    assert result.verdict == ("diverged" if expected else "match"), result.reason
    assert [found.code for found in result.findings if found.stage == "settings"] == expected


@pytest.mark.parametrize(("factor", "expected"), [(1, "match"), (1 / 0.707, "diverged")])
def test_a_value_scale_may_be_folded_into_the_output_projection_but_not_lost(run, factor, expected):
    patch = f"""
        def apply(model):
            model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda m, a, out: (out[0] * {factor}, out[1]))
    """
    keys = {"setup": {"args": {"trust_remote_code": True}}, "inputs": [{"token_ids": [130, 131]}], "decode_steps": 2}
    result = run("mimo_v2_flash", "sglang", patch=patch, paths=[], effort="quick", **keys)
    assert result.verdict == expected, [found.message for found in result.findings] or result.reason
    assert expected == "match" or result.first_divergence.location == "model.layers.1.self_attn"
