"""On the real engines, a result names what was tested and shows a different chat as text."""

import shutil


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
