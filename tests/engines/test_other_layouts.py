"""Sound models whose tensors the engine lays out otherwise than transformers does raise no alarm."""

import pytest

from difftest.reference.test_image import draw_test_image


@pytest.mark.parametrize(
    ("model_type", "tokens"),
    [
        ("glm4v", 4),  # position embeddings computed from zeros, and a convolution with a 1 by 1 output
        ("cosmos3_edge", 4),  # patches in another order
        ("llama4", 72),  # the blocks of a finished chunk are freed
    ],
)
def test_it_matches(run, tmp_path, model_type, tokens):
    inputs = [{"token_ids": list(range(130, 130 + tokens))}]
    inputs.append({"prompt": "Hm?", "images": [str(draw_test_image(tmp_path / "image.png"))]})
    result = run(model_type, "vllm", inputs=inputs, decode_steps=2, paths=[], effort="quick")
    assert result.verdict == "match", result.findings or result.reason
