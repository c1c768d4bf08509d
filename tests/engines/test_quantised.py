"""A sample of the quantisation benchmark on the real engines, and experts that do not show their routing."""

import pytest

from benchmarks.quantised import sweep
from benchmarks.quantised.schemes import SCHEMES
from difftest.findings import Stage
from difftest.report.stage_table import MOSTLY_UNJUDGED, NOTHING, mark


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return sweep.QuantisedWorkspace(tmp_path_factory.mktemp("quantised"))


@pytest.mark.parametrize(
    ("scheme", "engine"),
    [
        ("fp8-scaled-cache", "vllm"),
        ("fp8-online-experts", "vllm"),
        ("gptq-experts", "vllm"),
        ("fp8-block", "sglang"),
        ("awq", "sglang"),
        ("mxfp4-experts", "sglang"),
    ],
)
def test_each_planted_fault_is_placed_and_no_sound_module_is_blamed(runner, workspace, scheme, engine):
    result = workspace.execute(runner, sweep.Run("faults", scheme, 1, "quick", engine))
    assert sweep.blamed(result) == SCHEMES[scheme].faults.keys(), result.reason or result.causes
    assert {cause.code for cause in result.causes} <= {"output", "cache-scale"}


def test_sglangs_nvfp4_experts_are_decoded_in_the_order_in_which_they_are_loaded(runner, workspace):
    assert workspace.execute(runner, sweep.Run("clean", "nvfp4-experts", 1, "quick", "sglang")).verdict == "match"


HIDDEN_ROUTING = """
def apply(model):
    for layer in model.model.layers:
        router = layer.mlp.topk
        del layer.mlp.topk  # difftest finds no router, as with a kernel that routes internally
        vars(layer.mlp)["topk"] = router

    def scale_ties(module, args, output):
        logits = module.gate(args[0])[0].float()
        last, first_left = logits.topk(5).values[:, -2:].unbind(1)
        tied = last - first_left < 0.005 * logits.abs().amax(1)
        return output * (1 + 0.1 * tied[:, None]).to(output.dtype)

    model.model.layers[1].mlp.register_forward_hook(scale_ties)
"""


def test_a_fault_on_near_ties_alone_is_found_where_the_routing_is_hidden(run):
    config = {"num_hidden_layers": 2, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    result = run("qwen3_moe", "sglang", config=config, patch=HIDDEN_ROUTING, dtype="bfloat16", paths=[])
    assert [(finding.code, finding.location) for finding in result.findings] == [("output", "model.layers.1.mlp")]
    assert result.measures["activations"]["routing"]["excused"] == 0


UNKNOWN_CACHE = """
from difftest.engines.sglang.cache import Caches

def apply(model):
    Caches._is_plain_fp8 = lambda *args: False  # as for a format that only a GPU runs
"""


def test_attention_over_a_cache_in_an_unknown_format_gets_no_tick(run):
    setup = {"args": {"kv_cache_dtype": "fp8_e4m3"}}
    result = run("llama", "sglang", patch=UNKNOWN_CACHE, setup=setup, dtype="bfloat16", decode_steps=2, paths=[])
    assert result.verdict == "match", result.reason or result.findings
    assert mark(result, Stage.ACTIVATIONS) is MOSTLY_UNJUDGED
    assert mark(result, Stage.CACHE) in (MOSTLY_UNJUDGED, NOTHING)
