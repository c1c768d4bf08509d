"""Baselines of real runs, against the same engine and against one that has become worse."""

from pathlib import Path

from difftest.case import load_case
from difftest.gate import read_baseline
from difftest.gate.changes import compare, exit_code
from difftest.gate.entries import entries_of

FIRST_RELEASE = Path(__file__).parents[1] / "formats" / "1"
SHORT = {"inputs": [{"token_ids": list(range(20, 32))}], "decode_steps": 2, "paths": [], "effort": "quick"}
SCALE = """
def apply(model):
    def hook(module, args, output):
        output[{rows}] *= {factor}

    model.model.layers[1].mlp.register_forward_hook(hook)
"""


def failures(baseline, result):
    changes = compare(baseline, [result])
    found = [change.code for change in changes if change.level == "failure"]
    assert exit_code(changes, [result]) == bool(found), changes
    return found


def test_a_baseline_of_the_first_release_passes_at_the_default_effort(runner):
    result = runner.run(load_case(FIRST_RELEASE / "window.yaml"), None)
    assert result.engines[0].measures["tested"]["effort"] == "standard"
    assert failures(read_baseline(FIRST_RELEASE / "baseline.json"), result) == []


def test_a_known_error_may_not_grow_and_the_model_may_not_change(runner, write_case):
    def run(rows, factor, layers=2):
        keys = {"config": {"num_hidden_layers": layers}, "patch": SCALE.format(rows=rows, factor=factor), **SHORT}
        return runner.run(load_case(write_case("qwen3", "vllm", **keys)), "float32")

    baseline = entries_of([run("3:4", 1.01)])
    assert failures(baseline, run("3:4", 1.01)) == []
    assert failures(baseline, run("3:", -5)) == ["divergence-grew"]
    assert "model" in failures(baseline, run("3:4", 1.01, layers=3))
