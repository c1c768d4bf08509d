"""A near tie must match one of the routings that rounding allows."""

from types import SimpleNamespace

import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

from difftest.checkpoint.tiny.weights import reseed
from difftest.reference.captured import Rows
from difftest.reference.conventions import relative_error
from difftest.reference.injection import Visit
from difftest.reference.ties import TiedTokens, possible_choices
from difftest.trace.plan import Plan, Point


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([9, 5, 3, 0], [[0, 1]]),
        ([9, 5, 4.5, 0], [[0, 1], [0, 2]]),
        ([5.6, 5, 4.8, 4.2], [[0, 1], [0, 2], [0, 3], [1, 2]]),
        ([0] * 20, []),
    ],
)
def test_the_possible_choices_leave_out_no_expert_that_is_clearly_better(scores, expected):
    assert possible_choices(torch.tensor(scores).float(), 2, 1.0) == expected


@torch.no_grad()
def test_ties_of_experts_and_of_groups_are_matched_with_the_engines_routing():
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "n_routed_experts": 32, "num_experts_per_tok": 4}
    config = DeepseekV3Config(**sizes, n_group=4, topk_group=2, experts_implementation="eager")
    model, point = torch.nn.ModuleDict({"mlp": DeepseekV3MoE(config)}), Point(name="mlp", kind="part")
    reseed(model)
    tokens, positions = torch.randn(1, 400, 16, generator=torch.Generator().manual_seed(0)), torch.arange(400)
    ties = TiedTokens(Plan(dtype="bfloat16", inputs=[], points=[point]), SimpleNamespace(stored=lambda key: []))
    bias = model.mlp.gate.e_score_correction_bias
    nudge = 1e-3 * (-1) ** (torch.arange(32) // 3)  # it changes the choice, and no expert's weight
    bias += nudge
    engine = model.mlp(tokens)[0]
    bias -= nudge
    with ties.watching(model):
        reference = model.mlp(tokens)[0]
    flipped = positions[relative_error(engine, reference) > 1e-3].tolist()
    engine[flipped[0]] *= 1.1
    closest = ties.closest(Visit(point, "out", 0, 0, reference, Rows(engine, positions, positions), engine.dtype, None))
    assert len(flipped) > 5
    assert set(flipped) <= set(ties.compared["mlp"])
    assert positions[relative_error(engine, closest) > 1e-3].tolist() == flipped[:1]
