"""Weights that the engine never loaded are placed at their module, however many there are."""

import pytest
from torch import nn

from difftest.judge import load
from difftest.judge.evidence import Evidence
from difftest.judge.weight_faults import reference_name
from difftest.observe import crash
from difftest.observe.alignment import TensorOwners, align
from difftest.trace.plan import Plan, Point

PARTS = {"norm": ["weight"], "attn": ["q_norm.weight", "k_norm.weight"], "mlp": ["gate.weight", "up.weight"]}
TENSORS = {part: [f"layers.0.{part}.{name}" for name in names] for part, names in PARTS.items()}
EVERY = [tensor for tensors in TENSORS.values() for tensor in tensors]
PLAN = Plan(
    dtype="float32",
    inputs=[],
    reference="transformers",
    parameters={tensor: [tensor] for tensor in EVERY},
    points=[
        Point(name="layers.0", kind="block", tensors=EVERY),
        *(Point(name=f"layers.0.{part}", kind="part", block="layers.0", tensors=TENSORS[part]) for part in PARTS),
    ],
)


def holding(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def engine_model(mlp="mlp"):
    attention = holding(q_norm=nn.RMSNorm(2), k_norm=nn.RMSNorm(2))
    block = holding(norm=nn.RMSNorm(2), attn=attention, **{mlp: holding(gate_up=nn.Linear(2, 4, bias=False))})
    return holding(layers=nn.ModuleList([block]), head=nn.Linear(2, 2))


@pytest.mark.parametrize(("mlp", "loaded"), [("mlp", ["attn"]), ("feed_forward", ["norm", "attn"])])
def test_a_module_whose_weights_were_all_skipped_is_named_and_not_its_layer(mlp, loaded):
    owners = TensorOwners({tensor: [tensor] for part in loaded for tensor in TENSORS[part]})
    aligned = align(engine_model(mlp), owners, PLAN)
    assert aligned.unaligned == {}
    evidence = Evidence(plan=PLAN, aligned=[aligned])
    assert reference_name(evidence, f"layers.0.{mlp}.gate_up.weight") == "layers.0.mlp"


def test_a_crash_over_several_missing_weights_is_placed_at_the_first(monkeypatch):
    def check(model):
        for module in model.modules():
            module.eval()
        raise ValueError("Not initialized: {'layers.0.attn.k_norm.weight', 'layers.0.attn.q_norm.weight'}")

    monkeypatch.setattr(crash, "crash_context", crash.CrashContext(model=engine_model()))
    with pytest.raises(ValueError, match="Not initialized") as caught:
        check(crash.crash_context.model)
    assert load.crash_finding(Evidence(plan=PLAN), crash.describe(caught.value)).location == "layers.0.attn.q_norm"
