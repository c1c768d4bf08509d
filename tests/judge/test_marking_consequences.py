"""Which differences count as consequences, on synthetic evidence."""

from dataclasses import replace

import pytest

from difftest.judge import config_keys, verdict
from difftest.trace.capture import Arrival, Loaded
from difftest.trace.changes import ChangedReplay, UnreadKey
from tests.support.evidence import TOKENS, evidence_of, judged

EVERYWHERE = [0.5] * TOKENS
BIAS = "h.0.attn.o.bias"


def with_weight(wrong, arrival, name=BIAS):
    evidence = evidence_of(wrong, loaded=[Loaded(rank=0, model_class="Model", arrivals={name: arrival})])
    evidence.plan.parameters = {name: [name]}
    return evidence


def replayed(evidence, remaining, **fields):
    """Add a second replay in which every known change was made, and the first layer has the errors `remaining`."""
    made = [cause.change.id for cause in verdict.causes_with_effects(evidence)[0] if cause.change]
    series = [series for series in evidence_of(remaining).replay.series if series.point == "h.0.attn"]
    return replace(evidence, changed=ChangedReplay(reproduced=made, series=series, **fields))


def causes(evidence):
    return [(finding.code, finding.position) for finding in judged(evidence).findings if not finding.consequence]


def unverified(evidence):
    return [gap for gap in judged(evidence).gaps if "could not be given" in gap.reason]


@pytest.mark.parametrize(
    ("remaining", "others"),
    [({}, []), ({"quick|h.0.attn|out": [0.0] * 7 + [0.1]}, [("output", 7)])],
)
def test_what_remains_is_a_cause_at_its_own_position(remaining, others):
    evidence = replayed(with_weight({"quick|h.0.attn|out": EVERYWHERE}, Arrival(numel=4, dtype="float32")), remaining)
    assert causes(evidence) == [("skipped-tensor", 0), *others]
    assert unverified(evidence) == []


def test_a_cache_error_that_is_accounted_for_does_not_explain_the_output():
    wrong = {"quick|h.0.attn|key": EVERYWHERE, "quick|h.0.attn|out": EVERYWHERE}
    evidence = replayed(with_weight(wrong, Arrival(numel=4, dtype="float32")), {"quick|h.0.attn|out": EVERYWHERE})
    assert causes(evidence) == [("skipped-tensor", 0), ("output", 0)]


@pytest.mark.parametrize(("reached", "others"), [([], [("cache-key", 0)]), (["key"], [])])
def test_a_weight_that_is_not_reproduced_explains_only_the_caches_that_depend_on_it(reached, others):
    name, wrong = "h.0.attn.o.weight", {"quick|h.0.attn|key": EVERYWHERE, "quick|h.0.attn|out": EVERYWHERE}
    evidence = replayed(with_weight(wrong, Arrival(numel=4, dtype="float32"), name), {}, caches_reached={name: reached})
    assert causes(evidence) == [("skipped-tensor", 0), *others]
    assert "the engine's o.weight. The differences in h.0.attn are" in unverified(evidence)[0].reason


@pytest.mark.parametrize(("error", "others"), [(0.003, []), (0.05, [("output", 0)])])
def test_a_narrow_dtype_explains_its_rounding_and_no_more(error, others):
    arrival = Arrival(numel=4, dtype="float32", parameters=[BIAS], cast="bfloat16")
    evidence = with_weight({"quick|h.0.attn|out": [error + 0.001] * TOKENS}, arrival)
    assert causes(replayed(evidence, {"quick|h.0.attn|out": [error] * TOKENS})) == [("lossy-cast", 0), *others]


def test_an_output_does_not_explain_the_keys_that_are_written_before_it():
    late = [0.0] * 9 + [0.5]
    evidence = evidence_of({"quick|h.0.attn|out": EVERYWHERE, "quick|h.0.attn|key": late})
    keys, output = evidence.replay.series[:2]
    keys.order = output.order  # as in a real replay
    assert causes(evidence) == [("output", 0), ("cache-key", 9)]
    assert causes(evidence_of({"quick|h.0.attn|out": late, "quick|h.0.attn|key": late})) == [("cache-key", 9)]


@pytest.mark.parametrize(
    ("with_key", "without_key", "ignored_at"),
    [
        pytest.param(0.3, 0.004, ["h.0.attn|out"], id="ignored"),
        pytest.param(0.004, 0.3, [], id="followed"),
        pytest.param(3.0, 2.9, None, id="another fault"),
        pytest.param(1e-6, 0.0, None, id="another order of operations"),
    ],
)
def test_a_key_is_ignored_only_where_the_engine_follows_the_reference_without_it(with_key, without_key, ignored_at):
    replays = (evidence_of({"quick|h.0.attn|out": [error] * TOKENS}).replay for error in (with_key, without_key))
    assert config_keys.weigh(*replays) == ignored_at
    unread = UnreadKey(key="clip", value="8", default="null", matters=True, ignored_at=ignored_at)
    result = judged(evidence_of(unread_keys=[unread]))
    assert [(finding.key, finding.location) for finding in result.findings] == [("clip", "h.0.attn")] * bool(ignored_at)
    assert any("never reads clip" in gap.reason for gap in result.gaps) == (ignored_at is None)
