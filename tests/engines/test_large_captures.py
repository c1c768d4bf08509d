"""A capture with a disk budget stays within it, lists what it left out, and still separates faults from rounding."""

import shutil

import pytest

from difftest.bisect.journal import Journal
from difftest.bisect.search import Search
from difftest.case import load_case
from difftest.runner import engine_run
from tests.support.planted import INPUTS

CASE = {"config": {"num_hidden_layers": 5}, "inputs": INPUTS[:1], "decode_steps": 3, "paths": []}
LEFT_OUT = "left out, to keep the capture within the case's disk_budget"
SCALE = """
def apply(model):
    module = model.model.layers[2].mlp
    module.forward = lambda *args, original=module.forward, **kwargs: original(*args, **kwargs) * 1.03
"""


@pytest.fixture
def captures(monkeypatch):
    """Collect each capture's plan and its size on disk, in bytes."""
    found = []

    def gather(reference, capture, *rest, original=engine_run.gather):
        found.append((reference.plan, sum(path.stat().st_blocks * 512 for path in capture.step_files())))
        return original(reference, capture, *rest)

    monkeypatch.setattr(engine_run, "gather", gather)
    return found


@pytest.fixture
def tight(runner, write_case):
    """Return a function that gives case keys with a disk budget small enough to leave out layer 2."""

    def budget(model, dtype):
        plan = runner.reference(load_case(write_case(model, "hf", **CASE)), dtype).plan
        for share in range(90, 10, -5):
            keys = CASE | {"dtype": dtype, "disk_budget": plan.disk_bytes * share / 1e11}
            if (
                "model.layers.2.self_attn"
                in runner.reference(load_case(write_case(model, "hf", **keys)), dtype).plan.left_out
            ):
                return keys
        raise AssertionError("No budget leaves layer 2 out.")

    return budget


def left_out(result, stage):
    return {gap.location for gap in result.gaps if gap.stage == stage and LEFT_OUT in gap.reason}


def test_a_clean_mixture_in_bfloat16_matches_within_its_budget_and_says_what_it_lacks(run, engine, tight, captures):
    keys = tight("qwen3_moe", "bfloat16")
    result = run("qwen3_moe", engine, **keys)
    ((plan, size),) = captures
    assert result.verdict == "match", result.reason or result.findings
    assert plan.disk_bytes / 5 < size < plan.disk_bytes <= keys["disk_budget"] * 1e9
    assert left_out(result, "activations") == set(plan.left_out) > {"model.layers.2.self_attn"}
    assert left_out(result, "cache") == {name for name in plan.left_out if name.endswith("self_attn")}
    assert left_out(result, "logits") == {None}
    assert not [gap for gap in result.gaps if "did not show" in gap.reason or "no counterpart" in gap.reason]
    assert not [name for name in plan.left_out if name.endswith("mlp") or name.startswith("model.layers.0.")]


def test_a_fault_in_a_layer_that_was_left_out_is_named_at_its_block(run, tight, captures):
    whole = run("qwen3", "vllm", patch=SCALE, **CASE)
    thinned = run("qwen3", "vllm", patch=SCALE, **tight("qwen3", "float32"))
    assert whole.first_divergence.location == "model.layers.2.mlp"
    assert not left_out(whole, "activations")
    assert [finding.location for finding in thinned.findings] == ["model.layers.2"]
    (plan, all_of_it), (_, less) = captures
    assert less < 0.8 * all_of_it < all_of_it < plan.disk_bytes


def test_bisect_finds_a_fault_that_its_block_hides(runner, run, write_case, tight, tmp_path):
    keys = tight("qwen3", "bfloat16") | {"patch": SCALE.replace(".mlp", ".self_attn").replace("1.03", "1.015")}
    assert run("qwen3", "vllm", **keys).verdict == "match"
    case = load_case(write_case("qwen3", "vllm", **keys))
    journal = Journal(tmp_path, lambda value: value, lambda probe: None)
    answer = Search(runner, case, "bfloat16", journal).over_layers(case.engines[0])
    assert [fault.location for fault in answer.details.faults] == ["model.layers.2.self_attn"]
    (result,) = answer.result.engines
    assert (result.verdict, left_out(result, "activations"), left_out(result, "cache")) == ("diverged", set(), set())


def test_too_little_free_disk_stops_the_run_before_the_engine_starts(run, monkeypatch, captures):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usual=shutil.disk_usage: usual(path)._replace(free=10**5))
    result = run("qwen3", "hf", **CASE)
    assert (result.verdict, captures) == ("error", [])
    assert "has 0.0001 GB free. Free some, point TMPDIR at a larger disk" in result.reason


def test_a_budget_that_nothing_fits_is_could_not_test(run):
    result = run("qwen3", "hf", **CASE, disk_budget=1e-6)
    assert result.verdict == "error"
    assert 'disk_budget is 1e-06 GB. Raise it, shorten the input "70 ids"' in result.reason
