"""The settings stage's rules, on synthetic evidence."""

import dataclasses
import math

import pytest

from difftest.findings import Finding, Stage
from difftest.judge import settings as stage
from difftest.judge.evidence import Evidence
from difftest.judge.settings import rotary, wording
from difftest.judge.settings.differences import Pair
from difftest.trace.capture import Aligned
from difftest.trace.plan import Plan, PlannedInput, Point
from difftest.trace.replay import Replay, Series
from difftest.trace.settings import RotaryTable, Setting, Settings, rotary_positions

TOKENS = 40


def name(layer):
    return f"layers.{layer}.attn"


def judged(setting, ours, theirs, *, layers=1, wrong=None, ranks=1, config=None, ran=True):
    """Run the stage with `ours` as the reference's value and `theirs` as the engine's, in every layer.

    `wrong` maps a layer to the position from which its output differs.
    """
    wrong, sides, series = wrong or {}, (Settings(), Settings()), []
    for layer in range(layers):
        for side, value in zip(sides, (ours, theirs), strict=True):
            if value is not ...:
                side.put(name(layer), setting, value)
        errors = [float(position >= wrong.get(layer, TOKENS)) for position in range(TOKENS)]
        rows = {"positions": [*range(TOKENS)], "steps": [0] * TOKENS, "error": errors, "noise": [0.0] * TOKENS}
        series.append(Series(input="a", point=name(layer), side="out", order=layer, dtype="bfloat16", **rows))
    plan = Plan(
        dtype="bfloat16",
        inputs=[PlannedInput(name="a", ids=[1] * TOKENS)],
        reference="transformers",
        max_positions=4096,
        points=[Point(name=name(layer), kind="part", layer=layer) for layer in range(layers)],
        settings=dataclasses.asdict(sides[0]),
    )
    aligned = Aligned(modules={p.name: p.name for p in plan.points}, settings=dataclasses.asdict(sides[1]))
    replay = Replay(series=series if ran else [])
    observed = [
        Finding(code="output", stage=Stage.ACTIVATIONS, location=name(layer), input="a", position=at, message="")
        for layer, at in wrong.items()
    ]
    outcome = stage.judge(Evidence(plan=plan, aligned=[aligned] * ranks, replay=replay, config=config or {}), observed)
    return outcome, [finding for finding in observed if any(cause.reaches(finding) for cause in outcome.causes)]


@pytest.mark.parametrize(
    ("setting", "ours", "theirs", "keys", "findings", "gaps"),
    [
        pytest.param(Setting.WINDOW, None, 4096, {}, 0, 0, id="a window as long as the model"),
        pytest.param(Setting.WINDOW, None, 4095, {}, 1, 0, id="a window that no input crossed"),
        pytest.param(Setting.WINDOW, 32, 33, {}, 1, 0, id="one key more, under rounding"),
        pytest.param(Setting.WINDOW, 8, None, {}, 0, 1, id="a crossed window, and the output agrees"),
        pytest.param(Setting.WINDOW, 8, ..., {}, 0, 1, id="unread in the engine"),
        pytest.param(Setting.WINDOW, 8, None, {"ran": False}, 1, 0, id="a window, and no output"),
        pytest.param(Setting.SCALE, 1.0, 0.125, {}, 0, 1, id="a scale folded into the query"),
        pytest.param(Setting.SCALE, 1.0, 0.125, {"ran": False}, 0, 1, id="a scale, and no output"),
        pytest.param(Setting.SCALE, 0.125, 0.126, {}, 1, 0, id="a scale under rounding"),
        pytest.param(Setting.PAIRS, "halves", "neighbours", {}, 0, 1, id="pairs permuted with the weights"),
        pytest.param(Setting.HEADS, [8, 2], [2, 1], {"ranks": 4}, 0, 0, id="key heads repeated over ranks"),
        pytest.param(Setting.HEADS, [8, 2], [8, 2], {"ranks": 2}, 0, 0, id="attention that is not split"),
        pytest.param(Setting.HEADS, [8, 2], [4, 4], {"ranks": 2, "wrong": {0: 0}}, 1, 0, id="too many key heads"),
    ],
)
def test_a_difference_gives_a_finding_a_gap_or_nothing(setting, ours, theirs, keys, findings, gaps):
    outcome, _ = judged(setting, ours, theirs, **keys)
    assert (len(outcome.findings), len(outcome.gaps)) == (findings, gaps)
    assert outcome.compared == (theirs is not ...)


def test_another_fault_in_one_layer_does_not_confirm_a_misreading_of_all():
    outcome, explained = judged(Setting.SCALE, 1.0, 0.125, layers=3, wrong={1: 1})
    assert (outcome.findings, explained, len(outcome.gaps)) == ([], [], 3)


def test_a_window_does_not_account_for_what_differs_inside_it():
    outcome, explained = judged(Setting.WINDOW, 8, None, wrong={0: 3})
    assert ([finding.position for finding in outcome.findings], explained) == ([None], [])


def test_a_slight_difference_does_not_account_for_a_gross_error():
    assert judged(Setting.ROUTED_SCALE, 2.5, 2.501, wrong={0: 0})[1] == []
    assert len(judged(Setting.ROUTED_SCALE, 2.5, 5.0, wrong={0: 0})[1]) == 1


def test_many_layers_are_one_finding_at_the_first():
    outcome, explained = judged(Setting.WINDOW, 32, 33, layers=6, wrong={2: 32, 4: 35})
    (finding,) = outcome.findings
    assert (finding.layer, finding.position, len(explained)) == (0, 32, 2)
    assert "6 modules, in layers 0-5" in finding.message


@pytest.mark.parametrize(
    ("setting", "ours", "theirs", "config", "key", "at_fault"),
    [
        (Setting.EPSILON, 1e-6, 1e-5, {"rms_norm_eps": 1e-5}, "rms_norm_eps", "reference"),
        (
            Setting.EPSILON,
            1e-6,
            1e-5,
            {"vision_config": {"layer_norm_eps": 1e-5}, "text_config": {"rms_norm_eps": 1e-6}},
            "text_config.rms_norm_eps",
            "engine",
        ),
        (Setting.WINDOW, None, 8, {"sliding_window": 8, "layer_types": ["full", "sliding"]}, "layer_types", "engine"),
        (Setting.WINDOW, None, 8, {"sliding_window": 8, "layer_types": ["full", "full"]}, "layer_types", "engine"),
        (
            Setting.SCALE,
            1.0,
            0.125,
            {"scale_attn_by_inverse_layer_idx": False, "scale_attn_weights": False},
            "scale_attn_weights",
            "engine",
        ),
        (Setting.SCORING, "sigmoid", "softmax", {}, "scoring_func", "engine"),
    ],
)
def test_the_key_and_who_is_at_fault(setting, ours, theirs, config, key, at_fault):
    (finding,) = judged(setting, ours, theirs, wrong={0: 8}, config=config)[0].findings
    assert (finding.file, finding.key, finding.at_fault) == ("config.json", key, at_fault)


def table(theta=1e4, magnitude=1.0, pairs=8, bits=None, dtype="float32"):
    def value(function, angle):
        exact = magnitude * function(angle)
        return round(exact * 2**bits) / 2**bits if bits else exact

    positions = rotary_positions(32768)
    angles = [[position * theta ** (-pair / pairs) for pair in range(pairs)] for position in positions]
    cos, sin = ([[value(function, angle) for angle in row] for row in angles] for function in (math.cos, math.sin))
    return RotaryTable(positions=positions, cos=cos, sin=sin, dtype=dtype)


@pytest.mark.parametrize(
    ("theirs", "dtype", "words"),
    [
        (table(theta=1e4 * (1 + 1e-7)), "float32", None),
        (table(bits=8, dtype="bfloat16"), "bfloat16", None),
        (table(bits=8), "bfloat16", None),
        (table(bits=8), "float32", ""),
        (table(theta=10010), "bfloat16", "(cos, sin)"),
        (table(magnitude=1.1), "bfloat16", "a magnitude of 1.1"),
        (table(pairs=4), "bfloat16", "a width of 8"),
        (table(magnitude=math.nan), "bfloat16", "nan"),
    ],
)
def test_rotary_tables_are_compared_up_to_rounding(theirs, dtype, words):
    same, shown = rotary.compare(table(), theirs, dtype)
    assert same == (words is None)
    assert (words or "") in shown[1]


@pytest.mark.parametrize("key", ["attention_factor", "mscale", "mscale_all_dim", "factor"])
def test_a_wrong_rotary_magnitude_names_the_most_specific_key(key):
    pair = Pair(name(0), Setting.ROTARY, "", None, None, False, ("a magnitude of 1.1", "a magnitude of 1"))
    config = {"rope_parameters": {"factor": 4.0} | {key: 0.5}}
    assert wording.source_of(pair, config, tower=False).key == f"rope_parameters.{key}"


def test_layers_are_listed_as_ranges():
    assert wording.layer_ranges([5, 0, 1, 2, None, 1]) == "0-2, 5"
