"""Sound models whose tensors the engine lays out otherwise than transformers does raise no alarm."""

import pytest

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
