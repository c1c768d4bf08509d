"""The keys of a case, on the real engines."""

import json

import pytest

from difftest.case import load_case
from difftest.checkpoint.tiny import build
from difftest.runner import RunOptions

SHORT = {"inputs": [{"name": "ids", "token_ids": list(range(20, 32))}], "decode_steps": 3, "paths": []}
WINDOW = {"config": {"sliding_window": 8}, **SHORT}
BREAK_MLP = """
def apply(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * 1.5)
"""


def test_expect_is_strict(run):
    known = [{"engine": "sglang", "location": "model.layers.*.self_attn", "reason": "Ignores the window."}]
    expected = run("mistral", "sglang", expect=known, **WINDOW)
    assert (expected.verdict, expected.reason) == ("expected", "Ignores the window.")
    assert (expected.first_divergence.layer, expected.first_divergence.position) == (0, 8)

    by_its_effect = run("mistral", "sglang", expect=[{"engine": "sglang", "stage": "activations"}], **WINDOW)
    assert (by_its_effect.verdict, by_its_effect.first_divergence.stage) == ("expected", "settings")

    another = run("mistral", "sglang", expect=known, patch=BREAK_MLP, **WINDOW)
    assert another.verdict == "diverged"
    assert "model.layers.1.mlp" in another.reason

    absent = run("mistral", "vllm", expect=[{**known[0], "engine": "vllm"}], **WINDOW)
    assert (absent.verdict, absent.first_divergence.code) == ("diverged", "expect-not-met")


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("attention.o_proj.weight.zero_()", "diverged"), ("attention.forward = lambda *a, **k: 1 / 0", "crashed")],
)
def test_expect_does_not_cover_a_second_fault_in_the_same_module(run, fault, verdict):
    known = [{"engine": "sglang", "location": "model.layers.*.self_attn"}]
    patch = f"def apply(model):\n    attention = model.model.layers[0].self_attn\n    {fault}"
    assert run("mistral", "sglang", expect=known, patch=patch, **WINDOW).verdict == verdict


def test_tolerance_is_judged_on_what_the_sampler_is_given(run):
    patch = """
    def apply(model):
        def roll(module, args, output):
            output.next_token_logits = output.next_token_logits.roll(7, -1)

        model.logits_processor.register_forward_hook(roll)
    """
    result = run("qwen3", "sglang", patch=patch, tolerance={"kl": 0.01}, **SHORT)
    assert (result.verdict, result.first_divergence.code) == ("diverged", "tolerance")


@pytest.mark.parametrize(
    ("name", "args"),
    [("vllm", {"max_model_len": 64}), ("sglang", {"context_length": 64}), ("vllm", {"max_model_len": 40000})],
)
def test_a_context_length_in_the_setups_args_does_not_crash(run, name, args):
    result = run("qwen3", name, config={"max_position_embeddings": 65536}, setup={"args": args})
    assert (result.verdict, result.findings) == ("match", [])


def test_layers_cuts_the_model_on_every_side(run, engine):
    result = run("qwen3", engine, config={"num_hidden_layers": 4}, layers=1, **SHORT)
    assert result.verdict == "match"
    assert [shapes["layers"] for shapes in result.measures["cache"]["shapes"]] == [[0], [0]]


@pytest.mark.parametrize(
    ("args", "implementation"),
    [
        ({}, "transformers"),
        (
            {"model_class_overrides": {"LlamaForCausalLM": "vllm.model_executor.models.llama:LlamaForCausalLM"}},
            "native",
        ),
    ],
)
def test_vllm_says_which_model_code_ran(run, args, implementation):
    result = run("llama", "vllm", setup={"args": args}, dtype="float16", **SHORT)
    assert (result.verdict, result.implementation, result.device) == ("match", implementation, "cpu")


def test_the_cache_of_sglangs_transformers_backend_is_read(run):
    result = run("qwen3", "sglang", setup={"args": {"model_impl": "transformers"}}, **SHORT)
    assert (result.verdict, result.implementation) == ("match", "transformers")
    assert not [gap for gap in result.gaps if gap.stage == "cache"]


def test_a_refused_dtype_says_which_would_work(run):
    result = run("qwen3_next", "vllm", inputs=[{"token_ids": [20, 21, 22]}], decode_steps=1, paths=[])
    assert result.verdict == "error"
    assert "refuses float32 for this model. Set dtype to float16 or bfloat16." in result.reason


def test_a_rollout_is_forced_through_decode_and_its_gap_is_measured(run, engine, tmp_path):
    rollouts = [
        {"token_ids": [20, 21, 22], "completion_ids": [7, 7, 2, 90]},
        {"token_ids": [30], "completion_ids": [9]},
    ]
    (tmp_path / "rollouts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in rollouts))
    result = run("mixtral", engine, inputs=[{"file": "rollouts.jsonl"}], dtype="bfloat16", paths=["batch"])
    assert result.verdict == "match"
    for side in ("engine", "rounding"):
        figures = result.measures["logits"][side]
        gap = figures["log_probability_gap"]
        assert 0 < gap["mean"] <= gap["p99"] <= gap["largest"] < 1
        assert 0 < figures["kl"] < 0.05
        assert 0 <= figures["flipped_experts"] < 0.2


def test_tokenizer_json_can_side_with_an_engine(run, tmp_path):
    folder = tmp_path / "digits"
    build("llama", {}, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    steps = [{"type": "Digits", "individual_digits": True}, tokenizer["pre_tokenizer"]]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    # Two spaces before a digit are one token only where the digits are cut out first.
    spare = tokenizer["model"]["merges"].pop()
    tokenizer["model"]["vocab"]["ĠĠ"] = tokenizer["model"]["vocab"].pop("".join(spare), None) or 511
    tokenizer["model"]["merges"].insert(0, ["Ġ", "Ġ"])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "tokenizer_class": "GPT2Tokenizer"}))

    result = run(folder, "sglang", paths=[], decode_steps=1)
    (warning,) = [finding for finding in result.findings if finding.stage == "processor"]
    assert result.verdict == "match"
    assert (warning.severity, warning.at_fault, warning.input) == ("warning", "reference", "awkward")


def test_engines_that_agree_against_the_reference_get_a_note(runner, write_case):
    engines = {"vllm": {}, "sglang": {}}
    case = load_case(write_case("gpt2", "vllm", config={"scale_attn_weights": False}, engines=engines, **SHORT))
    sglang, vllm = runner.run(case, "float32").engines
    assert vllm.first_divergence.location == sglang.first_divergence.location == "transformer.h.0.attn"
    assert any("vllm and sglang agree with each other against the reference" in note for note in vllm.notes)


def test_an_engine_can_be_the_reference(run):
    keys = {"reference": {"engine": "vllm"}, **SHORT}
    clean = run("qwen3", "sglang", **keys)
    assert clean.verdict == "match"
    assert any("weaker rule" in gap.reason for gap in clean.gaps)
    faulty = run("qwen3", "vllm", patch=BREAK_MLP, **keys)
    assert (faulty.verdict, faulty.first_divergence.location) == ("diverged", "model.layers.1")


def test_transformers_can_be_the_engine(run):
    result = run("qwen3", "hf", patch=BREAK_MLP, **SHORT)
    assert [finding.location for finding in result.findings] == ["model.layers.1.mlp"]


# As if a CUDA graph had captured something stale.
ONLY_IN_SERVED_RUN = """
import os

def apply(model):
    if os.environ["DIFFTEST_TRACE"].endswith("served"):
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * 1.1)
"""


@pytest.fixture
def as_served(runner, monkeypatch):
    monkeypatch.setattr(runner, "options", RunOptions(served=True))


@pytest.mark.usefixtures("as_served")
class TestServed:
    def test_the_cpu_route_is_never_a_pass(self, run, engine):
        result = run("qwen3", engine, dtype="bfloat16", **SHORT)
        assert (result.verdict, result.measures["logits"]["served"]) == ("match", "not exercised")
        assert any("The served run was not exercised" in gap.reason for gap in result.gaps)

    def test_a_fault_that_shows_only_without_hooks_is_caught(self, run, engine):
        result = run("qwen3", engine, patch=ONLY_IN_SERVED_RUN, **SHORT)
        assert [(finding.stage, finding.code) for finding in result.findings] == [("logits", "served")]

    def test_an_engine_that_cannot_be_read_gets_a_verdict_on_its_logits(self, run, runner):
        """As if a release had renamed a method that difftest wraps."""
        patch = """
        def apply(model):
            from vllm.v1.worker.gpu.model_runner import GPUModelRunner as Runner

            Runner.renamed = Runner.sample
            Runner.sample = property(lambda self: self.renamed if "sample_tokens" in called_from() else self.absent)

        def called_from():
            import sys

            return sys._getframe(2).f_code.co_name
        """
        result = run("qwen3", "vllm", patch=patch, **SHORT)
        assert result.verdict == "match"
        assert (result.coverage["logits"], result.coverage["activations"]) == (1, 0)
        assert any("Only log-probabilities" in gap.reason and "vllm 0.35.0" in gap.reason for gap in result.gaps)

        runner.options = RunOptions()
        unserved = run("qwen3", "vllm", patch=patch, **SHORT)
        assert unserved.verdict == "error"
        assert unserved.reason.startswith("difftest cannot read the model runner of vllm 0.35.0")


@pytest.mark.usefixtures("as_served")
def test_the_served_run_keeps_sglangs_prefix_cache_without_the_prefix_path(run):
    patch = """
        def apply(model):
            from sglang.srt.runtime_context import get_server_args

            if not get_server_args().disable_radix_cache:
                model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 3)
    """
    result = run("llama", "sglang", patch=patch, inputs=[{"prompt": "Hello"}], paths=[], effort="quick")
    assert (result.verdict, result.first_divergence.code) == ("diverged", "served")
