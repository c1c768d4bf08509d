"""The rule for quantised kernels, on rows with known errors, and what the judge says where it has none."""

import math
from dataclasses import replace

import pytest

from difftest.findings import Stage
from difftest.judge import routing, rule
from difftest.report.stage_table import AGREES, MOSTLY_UNJUDGED, mark
from difftest.trace.replay import Routing, Series
from difftest.trace.rounding import Kernel, QuantisedCache, Rounding, WrongScale
from tests.support.evidence import evidence_of, judged

NOISE = 0.05
STEPS = [0] * 12 + [1, 2, 3, 4]


def series(gain, gain_noise=0.0):
    """Return a prompt and four decode steps, with FP8's noise at right angles to the signal."""
    rows = {"positions": [*range(16)], "steps": STEPS, "noise": [NOISE] * 16, "gain_noise": [gain_noise] * 16}
    error = [(NOISE**2 + one**2) ** 0.5 for one in gain]
    return Series(input="a", point="p", side="out", order=0, dtype="bfloat16", error=error, gain=gain, **rows)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("gain", "first"), [([0.02] * 16, None), ([0.03] * 16, 0), ([-0.1] * 16, 0), ([0.0] * 12 + [0.1] * 4, 12)]
)
def test_a_gain_error_diverges_where_the_norm_of_the_error_would_pass(gain, first, dtype):
    assert rule.score(replace(series(gain), gain=[], gain_noise=[]), "bfloat16").first is None
    assert rule.score(series(gain), dtype).first == first


def test_the_engine_may_share_the_noise_passs_gain_or_have_none():
    assert [rule.score(series([gain] * 16, -0.04), "bfloat16").first for gain in (-0.04, 0.0, 0.04)] == [None, None, 0]
    assert rule.score(series([-0.1] * 16), "bfloat16").size.startswith("10.0% too small")


def test_one_token_with_a_massive_activation_is_no_gain_error():
    assert rule.score(series([0.06] + [0.0] * 15), "bfloat16").first is None
    repeated = replace(series([0.06] * 16), gain=[math.nan] * 14 + [0.06] * 2)
    assert rule.score(repeated, "bfloat16").first is None


def routed(**fields):
    rows = {"positions": [0, 1, 2], "steps": [0] * 3, "margin": [0.001, 0.001, 0.1], "noise_flipped": [False] * 3}
    return routing.ties(Routing(input="a", point="p", experts=4, reached=[], **rows, **fields), "bfloat16")


def test_a_tie_that_was_compared_with_its_possible_routings_is_not_excused():
    assert routed(flipped=None).excused == {0, 1}
    assert routed(flipped=None, compared_ties=[0]).excused == {1}


def test_a_quantised_router_has_wider_ties():
    assert [routed(flipped=[True] * 3, noise=noise).clear for noise in ([], [0.01] * 3, [0.02] * 3)] == [[2], [2], []]


def test_unmodelled_rounding_is_no_divergence_in_the_cache_and_takes_the_ticks_away():
    evidence = evidence_of({"quick|h.0.attn|key": [0.04] * 40})
    evidence.plan.cache_shapes = {"0": {}, "1": {}}
    assert judged(evidence).verdict == "diverged"
    evidence.aligned[0].blind = {"h.0.attn": "Its kernel is unknown."}
    result = judged(evidence)
    assert result.verdict == "match"
    stages = (Stage.ACTIVATIONS, Stage.CACHE, Stage.LOGITS)
    assert [mark(result, stage) for stage in stages] == [MOSTLY_UNJUDGED, MOSTLY_UNJUDGED, AGREES]


@pytest.mark.parametrize(("scale", "verdict"), [(0.04, "diverged"), (1.0, "match")])
def test_a_wrong_cache_scale_is_an_error_and_an_ignored_one_a_warning(scale, verdict):
    evidence = evidence_of()
    evidence.replay.wrong_scales = [WrongScale(layer=1, kind="key", tensor="k_scale", engine=scale, checkpoint=0.02)]
    result = judged(evidence)
    assert (result.verdict, [(found.code, found.location) for found in result.findings]) == (
        verdict,
        [("cache-scale", "h.1")],
    )


FP8 = Rounding("e4m3")
W8A16 = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "float", "num_bits": 8}}}}


@pytest.mark.parametrize(
    ("scheme", "options", "keys"),
    [
        (None, ["max_model_len"], ["quantization", "kv_cache_dtype"]),
        (None, ["quantization"], ["kv_cache_dtype"]),
        (None, ["kv_cache_dtype"], ["quantization"]),
        (W8A16 | {"kv_cache_scheme": {"num_bits": 8}}, [], ["quantization"]),
        ({"quant_method": "awq"}, ["VLLM_MARLIN_INPUT_DTYPE", "kv_cache_dtype"], []),
        ({"quant_method": "fp8", "kv_cache_scheme": None}, [], ["kv_cache_dtype"]),
    ],
)
def test_quantisation_that_nothing_asks_for_is_an_error(scheme, options, keys):
    evidence = evidence_of(options=options, config={"quantization_config": scheme})
    evidence.aligned[0].kernels = [Kernel(parameters=["h.0.attn.weight"], activations=FP8, weights=FP8)]
    evidence.aligned[0].quantised_caches = [QuantisedCache(layer=0, rounding=FP8)]

    assert [(found.code, found.key) for found in judged(evidence).findings] == [
        ("unasked-quantisation", k) for k in keys
    ]
