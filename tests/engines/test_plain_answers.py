"""On the real engines, a result names what was tested and shows a different chat as text."""

import shutil

import pytest

from difftest.reference.test_image import draw_test_image


def test_a_chat_that_differs_is_a_diff_of_its_text_and_the_args_are_recorded(run, made, tmp_path):
    model = made("qwen3", num_hidden_layers=1)
    template = model / "chat_template.jinja"
    template.write_text("{% for m in messages %}user: {{ m.content }}\n{% endfor %}assistant:")
    other = shutil.copytree(model, tmp_path / "other")
    (other / template.name).write_text(template.read_text().replace("assistant:", "model: "))
    patch = f"""
        def before_start():
            from vllm import LLM
            start = LLM.__init__
            LLM.__init__ = lambda self, **given: start(self, **given, tokenizer={str(other)!r})

        def apply(model):
            pass
    """
    args = {"seed": 3}
    inputs = [{"name": "hello", "messages": [{"role": "user", "content": "Hi"}]}]
    result = run(model, "vllm", patch=patch, setup={"args": args}, inputs=inputs, paths=[], effort="quick")
    assert result.first_divergence.code == "chat-ids"
    assert result.first_divergence.message.splitlines()[2:] == ['  "user: Hi\\n"', '- "assistant:"', '+ "model: "']
    assert (result.args, result.source) == (args, None)


@pytest.mark.parametrize(("model_type", "expected"), [("afmoe", "expert matmuls"), ("glm5_next", "clamped SwiGLU")])
def test_a_kernel_that_a_model_file_calls_itself_is_listed_as_a_substitute(run, model_type, expected):
    keys = {"modalities": ["text"], "inputs": [{"token_ids": [130, 131]}], "decode_steps": 0}
    assert expected in run(model_type, "sglang", paths=[], effort="quick", **keys).substitutes


def test_a_prompt_with_a_modality_that_vllm_does_not_take_gets_its_own_message(run, tmp_path):
    inputs = [{"prompt": "<image>Hm?", "images": [str(draw_test_image(tmp_path / "image.png"))]}]
    result = run("llava_next_video", "vllm", inputs=inputs, paths=[], decode_steps=0, effort="quick")
    assert (result.verdict, "At most 0 image(s) may be provided" in result.reason) == ("error", True)
