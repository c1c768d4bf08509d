"""Engine behaviour that normally occurs only on a GPU. It must neither cause a false alarm nor hide a fault."""

import re
from pathlib import Path

import psutil
import pytest

from difftest.case import load_case
from difftest.findings import EngineResult, Stage, Verdict
from difftest.judge import conclude
from difftest.runner.engine_run import gather
from difftest.runner.started_engine import launch_for, start
from tests.support.planted import case_file, setup, writing_to
from tests.support.sockets import listening_beyond_loopback

BLOCKS = {"vllm": {"block_size": 64}, "sglang": {"page_size": 16}}
SIGNS = {"vllm": ["warmed up, blocks of 16 in 64", "ran a dummy batch"], "sglang": ["ran a dummy batch, pages of 16"]}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    setups = {}
    for engine, args in BLOCKS.items():
        setups |= {
            f"{engine}-spawned": setup(engine, "gpu_traits:reuse_memory", args=args, env={"DIFFTEST_START": "spawn"}),
            f"{engine}-faulty": setup(engine, "gpu_traits:reuse_memory_with_a_fault", args=args),
            f"{engine}-fused": setup(engine, "gpu_traits:fuse"),
            f"{engine}-fused-faulty": setup(engine, "gpu_traits:fuse_with_faults"),
        }
    return load_case(case_file(tmp_path_factory.mktemp("traits"), setups, layers=3))


def run_one(runner, case, name):
    (result,) = runner.run(case, "float32", only=name).engines
    return result


def gaps(result):
    """Leave out the output stage, which does not run at quick effort."""
    return [gap for gap in result.gaps if gap.stage is not Stage.OUTPUT]


def causes(result):
    return [(finding.location, finding.phase) for finding in result.findings if not finding.consequence]


def test_a_spawned_engine_that_reuses_memory_matches_job_after_job(runner, case, engine, tmp_path):
    (spawned,) = (entry for entry in case.engines if entry.name == f"{engine}-spawned")
    reference, log = runner.reference(case, "float32"), tmp_path / "engine.log"
    with start(
        runner.resources, reference, spawned, launch_for(reference, spawned), tmp_path / "trace", log
    ) as started:
        captures = [started.capture(reference.plan_file, job) for job in ("first", "second")]
        assert started.crash is None
        said, processes = log.read_text(encoding="utf-8"), writing_to(log)
        model_process = psutil.Process(int(re.search(r"planted: process (\d+) was spawned: True", said)[1]))
        assert model_process in processes
        assert listening_beyond_loopback(processes) == []

        model_process.kill()
        started.capture(reference.plan_file, "third")
        assert started.crash.kind == "killed", started.crash
    assert writing_to(log) == []
    assert all(sign in said for sign in SIGNS[engine])

    results = [EngineResult(name=engine, engine=engine, verdict=Verdict.ERROR) for _ in captures]
    for capture, result in zip(captures, results, strict=True):
        conclude(gather(reference, capture, None), result)
        assert (result.verdict, result.findings, gaps(result)) == (Verdict.MATCH, [], [])
        assert result.coverage[Stage.CACHE] > 0
    assert results[0].coverage == results[1].coverage


def test_a_small_fault_is_named_exactly_in_an_engine_that_reuses_memory(runner, case, engine):
    result = run_one(runner, case, f"{engine}-faulty")
    assert (result.verdict, gaps(result)) == (Verdict.DIVERGED, []), result.reason
    assert causes(result) == [("model.layers.1.mlp", "prefill")]
    assert all(sign in Path(result.log).read_text(encoding="utf-8") for sign in SIGNS[engine])


def test_modules_that_are_fused_away_or_return_tuples_are_gaps(runner, case, engine):
    result = run_one(runner, case, f"{engine}-fused")
    assert (result.verdict, result.findings) == (Verdict.MATCH, []), result.reason
    reasons = {gap.location.removeprefix("model.layers."): gap.reason for gap in gaps(result)}
    quantised = {"0.input_layernorm", "0.self_attn", "2.post_attention_layernorm", "2.mlp"}
    assert reasons.keys() == {"0.mlp", "1.self_attn", *quantised}
    assert "some steps" in reasons["1.self_attn"]
    assert all("judged with its block" in reason for reason in reasons.values())


def test_a_fault_in_an_uncaptured_module_is_named_at_its_block(runner, case, engine):
    result = run_one(runner, case, f"{engine}-fused-faulty")
    expected = [("model.layers.0", "prefill"), ("model.layers.2.mlp", "prefill"), ("model.layers.1", "decode")]
    assert causes(result) == expected, result.findings
