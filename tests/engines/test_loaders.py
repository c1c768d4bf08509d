"""Another `load_format`, compared with the engine's default loader."""

import pytest

from difftest.checkpoint.tiny import build

SHORT = {"inputs": [{"name": "ids", "token_ids": list(range(20, 32))}], "decode_steps": 2, "paths": []}
TENSORIZER = {"packages": ["vllm==0.35.0", "tensorizer==2.12.1"]}

# As in some vision towers: a complex rotary table that is created on first use, and that must stay complex.
COMPLEX_TABLE = """
def apply(model):
    mlp = model.model.layers[1].mlp

    def turn(module, args):
        if not hasattr(module, "freqs_cis"):
            module.register_buffer("freqs_cis", torch.polar(torch.ones(4), torch.arange(4.0)), persistent=False)
        assert module.freqs_cis.is_complex(), module.freqs_cis.dtype

    mlp.register_forward_pre_hook(turn)
"""

SAVE = """
    def save(module, args, output):
        import tensorizer

        if not hasattr(model, "vllm_tensorized_marker"):
            marker = torch.nn.Parameter(torch.tensor((1,), device="meta"), requires_grad=False)
            model.register_parameter("vllm_tensorized_marker", marker)
            serializer = tensorizer.TensorSerializer({file!r})
            serializer.write_module(model)
            serializer.close()

    model.model.norm.register_forward_hook(save)
"""

# A post-load step sets an attribute on the experts that their forward needs. Tensorizer skips such steps.
SET_AFTER_LOADING = """
def apply(model):
    for name, experts in model.named_modules():
        if hasattr(experts, "w13_weight"):
            method = experts.quant_method

            def finish(layer, original=method.process_weights_after_loading):
                original(layer)
                layer.kernel_choice = "plain"

            method.process_weights_after_loading = finish
            block = model.get_submodule(name.partition(".experts")[0])
            block.register_forward_pre_hook(lambda module, args, layer=experts: layer.kernel_choice and None)
"""


@pytest.fixture
def through_tensorizer(run, runner, tmp_path, monkeypatch):
    """Return a function that saves a model after its first request, and then runs it from that file."""
    monkeypatch.setattr(runner.resources, "consent", lambda question: True)

    def run_both(model_type, patch, dtype):
        folder, file = tmp_path / model_type, str(tmp_path / "model.tensors")
        build(model_type, {"dtype": dtype}, folder)
        keys = {"dtype": dtype, **SHORT}
        saved = run(folder, "vllm", setup=TENSORIZER, patch=patch + SAVE.format(file=file), name="save", **keys)
        assert saved.verdict == "match", saved.reason
        args = {"load_format": "tensorizer", "model_loader_extra_config": {"tensorizer_uri": file}}
        return run(folder, "vllm", setup={**TENSORIZER, "args": args}, patch=patch, **keys)

    return run_both


# The install hard-links files that the other environments share, which the store takes for a change to them.
# So this runs in the same xdist worker as the tests that need a trace to be stored, and never beside them.
@pytest.mark.xdist_group("hard-links")
class TestTensorizer:
    def test_an_intact_file_matches(self, through_tensorizer):
        result = through_tensorizer("qwen3", "def apply(model):\n    pass\n", "float32")
        assert (result.verdict, result.findings) == ("match", [])
        assert result.coverage["weights"]

    def test_a_complex_buffer_made_real_is_named(self, through_tensorizer):
        result = through_tensorizer("qwen3", COMPLEX_TABLE, "bfloat16")
        first = result.first_divergence
        assert (result.verdict, first.stage, first.code) == ("crashed", "weights", "complex-made-real")
        assert first.location == "model.layers.1.mlp.freqs_cis"
        assert "complex64 under the default loader and bfloat16 under this one" in first.message
        assert result.findings[-1].consequence

    def test_an_attribute_that_only_the_default_loader_sets_is_named(self, through_tensorizer):
        result = through_tensorizer("mixtral", SET_AFTER_LOADING, "float32")
        first = result.first_divergence
        assert (result.verdict, first.stage, first.code) == ("crashed", "weights", "missing-attribute")
        assert (first.location.startswith("model.layers.0.mlp"), first.layer) == (True, 0)
        assert 'has the attribute "kernel_choice" under the default loader, and lacks it' in first.message


def test_dummy_weights_are_reported_as_changed(run, engine):
    result = run("qwen3", engine, setup={"args": {"load_format": "dummy"}}, **SHORT)
    assert (result.verdict, result.first_divergence.stage, result.first_divergence.code) == (
        "diverged",
        "weights",
        "changed-weight",
    )
