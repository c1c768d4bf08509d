"""A seeded sample of the detection benchmark, on the real engines."""

import random

import pytest

from benchmarks.detection import clean, runs
from benchmarks.detection.faults import ENGINES, FAULTS
from benchmarks.detection.scoring import COMMON_RULES, named
from benchmarks.detection.workspace import Workspace
from difftest.findings import Stage, Verdict

pytestmark = pytest.mark.xdist_group("detection")


def _sample():
    """Pick one fault per stage. All use one model and bfloat16, the harder dtype, so they share a reference."""
    chance = random.Random(0)
    eligible = [f for f in FAULTS if f.model == "qwen3" and "bfloat16" in f.dtypes and f.engines == ENGINES]
    eligible = [fault for fault in eligible if not (fault.speculative or fault.lora or fault.source)]
    stages = [stage for stage in Stage if any(fault.stage is stage for fault in eligible)]
    return {
        runs.fault_id(fault, "bfloat16", ENGINES[index % 2]): fault
        for index, stage in enumerate(stages)
        for fault in [chance.choice([fault for fault in eligible if fault.stage is stage])]
    }


SAMPLE = _sample()


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("detection"))


@pytest.fixture(scope="module")
def planted(runner, workspace):
    return {result.id: result for result in runs.planted(runner, workspace, FAULTS, SAMPLE.__contains__)}


@pytest.mark.parametrize("run", SAMPLE)
def test_a_planted_fault_is_named_first(planted, run):
    assert named(SAMPLE[run], planted[run]), planted[run]


def test_a_fault_in_another_module_gets_no_credit(planted):
    for run, fault in SAMPLE.items():
        elsewhere = [other for other in FAULTS if other.module != fault.module]
        assert not [other.name for other in elsewhere if named(other, planted[run])], run


@pytest.mark.parametrize(("family", "dtype"), [("gemma3_text", "float32"), ("qwen2_moe", "bfloat16")])
def test_other_weights_and_tokens_raise_no_alarm(runner, workspace, family, dtype):
    results = list(runs.clean(runner, workspace, [clean.seeded(family, dtype, seed=7)], lambda run: True))

    assert [(result.engine, result.verdict) for result in results] == [(name, Verdict.MATCH) for name in ENGINES]
    for result in results:
        assert {"plain", "chunks", "prefix"} <= set(result.paths)
        assert None not in (result.top5, result.gap, result.layer_error)
        assert dtype != "float32" or not any(rule(result) for rule in COMMON_RULES.values())
