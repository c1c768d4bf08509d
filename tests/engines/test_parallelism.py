"""Pipeline, expert and data parallelism on the real engines. The detection benchmark has more seeds and faults."""

from pathlib import Path

from tests.support.planted import INPUTS
from tests.support.sockets import beyond_loopback, watching_sockets

SHORT = {"config": {"num_hidden_layers": 2}, "inputs": INPUTS[1:], "decode_steps": 2, "paths": []}


def planting(*lines):
    root = str(Path(__file__).parents[2])
    header = f"import sys\nsys.path.append({root!r})\nfrom benchmarks.detection.planted.parallel import *\n"
    return header + "def apply(model):\n" + "".join(f"    {line}\n" for line in lines)


def causes(result):
    return [(finding.code, finding.location) for finding in result.findings if not finding.consequence]


def test_every_stage_of_every_replica_matches_and_listens_on_loopback_only(run, engine):
    with watching_sockets() as seen:
        result = run("qwen3", engine, pipeline_parallel=2, data_parallel=2, **SHORT)
    assert (result.verdict, result.findings) == ("match", []), result.reason
    assert "Parallelism: 2 pipeline stages (layers 0 | 1), 2 replicas (2 | 2 inputs)." in result.notes
    assert result.coverage["load"] == 4
    assert seen
    assert beyond_loopback(seen) == []


def test_a_dropped_residual_and_an_expert_on_the_wrong_rank_are_both_placed(run, engine):
    patch = planting(
        "stage_drops_residual(model)", "if hasattr(block(model), 'self_attn'): expert_on_wrong_rank(model)"
    )
    result = run("mixtral", engine, patch=patch, pipeline_parallel=2, expert_parallel=2, **SHORT)
    assert causes(result) == [
        ("misplaced-expert", "model.layers.1.mlp.experts.gate_up_proj"),
        ("between-modules", "model.layers.1"),
    ], result.reason
    expert, residual = (finding.message for finding in result.findings[:2])
    assert "slot 1 of rank 0 of pipeline stage 1, which the engine runs as expert 7" in expert
    assert "pipeline stage 0 sends its result to stage 1" in residual
    assert not [gap for gap in result.gaps if "means something else" in gap.reason]


def test_replicas_that_share_experts_show_only_the_fault_of_one(run, engine):
    args = {
        "vllm": {"data_parallel_size": 2, "enable_expert_parallel": True},
        "sglang": {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2},
    }[engine]
    with watching_sockets() as seen:
        result = run("qwen3_moe", engine, patch=planting("replica_weight_scaled(model)"), setup={"args": args}, **SHORT)
    assert causes(result) == [("changed-weight", "model.layers.1.self_attn.o_proj.weight")], result.reason
    cause, effect = result.findings
    assert "on replica 1, which no longer holds it" in cause.message
    assert effect.message.endswith("Only on replica 1.")
    assert beyond_loopback(seen) == []
