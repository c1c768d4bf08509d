"""The drafter's weights, and what a speculating engine must show to match."""

from difftest.findings import EngineResult, Verdict
from difftest.judge import conclude, drafter
from difftest.trace.capture import Arrival, Loaded
from difftest.trace.replay import StepTaken
from difftest.trace.sampling import Outputs
from difftest.trace.speculation import Acceptance, Speculation
from tests.support.evidence import evidence_of


def traced(method, used, skipped):
    arrivals = {name: Arrival(numel=4, dtype="float32", parameters=[name] * (name in used)) for name in used + skipped}
    wanted = Speculation(method=method, tokens=3, rows=4, tensors=[*arrivals])
    return drafter.judge(evidence_of(speculation=wanted, drafters=[Loaded(rank=0, model_class="D", arrivals=arrivals)]))


def test_a_skipped_weight_is_an_error_and_what_the_model_supplies_is_not():
    skipped = ["embed_tokens.weight", "t2d", "mask_hidden", "midlayer.self_attn.q_norm.weight"]

    found = traced("eagle3", ["fc.weight"], skipped).findings

    assert [(finding.location, finding.severity) for finding in found] == [
        ("drafter.mask_hidden", "warning"),
        ("drafter.midlayer.self_attn.q_norm.weight", "error"),
    ]


def test_a_prediction_layer_that_is_not_used_at_all_is_a_gap():
    outcome = traced("mtp", ["model.layers.2.enorm.weight"], ["model.layers.3.enorm.weight"])

    assert (outcome.findings, [gap.location for gap in outcome.gaps]) == ([], ["drafter.model.layers.3"])


def concluded(drafts, outputs):
    evidence = evidence_of(speculation=Speculation(method="eagle", tokens=3, rows=4), outputs=outputs)
    steps = [(0, 38, 0), (38, 1, drafts), (39, 1, drafts)]
    evidence.replay.steps["quick"] = [
        StepTaken(start=start, tokens=tokens, drafts=depth, batched=False, used_slot=False)
        for start, tokens, depth in steps
    ]
    conclude(evidence, result := EngineResult(name="vllm", engine="vllm", verdict=Verdict.ERROR))
    return result


def test_an_engine_that_verifies_nothing_does_not_match():
    assert "verified no draft" in concluded(0, Outputs(verify_steps=1)).reason
    assert "verifier was not checked" in concluded(3, Outputs()).reason


def test_a_drafter_that_is_never_right_is_a_warning_and_a_missing_outcome_a_gap():
    result = concluded(3, Outputs(verify_steps=20, acceptance=Acceptance(steps=20, drafted=60)))

    assert (result.verdict, [finding.code for finding in result.findings]) == ("match", ["no-acceptance"])
    assert [gap.reason for gap in result.gaps if "verify step" in gap.reason] == [
        "No verify step accepted all its drafts.",
        "No verify step accepted some of its drafts.",
    ]
