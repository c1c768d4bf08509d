"""The engine is blamed for what is shown to be its fault, and for nothing else."""

import pytest

from difftest.case import Setup, load_case
from difftest.errors import CouldNotTest
from difftest.runner import unsupported
from difftest.trace.plan import Plan, PlannedInput
from tests.support.planted import case_file, setup


def results_of(runner, folder, setups, **keys):
    case = load_case(case_file(folder, setups, effort="quick", **keys))
    return {result.name: result for result in runner.run(case, "float32").engines}


@pytest.fixture(scope="module")
def results(runner, tmp_path_factory):
    setups = {
        "limit": {"engine": "vllm", "args": {"max_num_active_seqs": 9999}},
        "policy": {"engine": "sglang", "args": {"page_size": 48, "chunked_prefill_size": 64}},
        "ours": setup("vllm", "failures:refuse_difftests_arguments"),
        "ranks": {"engine": "sglang", "args": {"tp_size": 2}},
        "model-code": setup("vllm", "failures:raise_in_prefill", args={"block_size": 32}),
        "vllm": setup("vllm", "failures:mishandle_requests"),
        "sglang": setup("sglang", "failures:mishandle_requests"),
    }
    return results_of(runner, tmp_path_factory.mktemp("blame"), setups)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("limit", 'starts here without the setup\'s args ("max_num_active_seqs")'),
        ("policy", "starts here without the setup's args"),
        ("ours", "not with the arguments and hooks that difftest adds. ValueError: planted limit"),
    ],
)
def test_a_start_that_fails_only_because_of_arguments_is_an_error(results, name, reason):
    assert (results[name].verdict, results[name].findings) == ("error", [])
    assert reason in results[name].reason


@pytest.mark.slow
def test_args_do_not_excuse_a_crash_in_the_model(results):
    assert (results["model-code"].verdict, results["model-code"].first_divergence.at_fault) == ("crashed", "engine")


@pytest.mark.slow
def test_a_tensor_parallel_size_in_args_works_as_the_key_does(results):
    assert results["ranks"].verdict == "match", results["ranks"].reason


@pytest.mark.slow
def test_an_engine_that_mishandles_requests_has_diverged(results, engine):
    result, dropped = results[engine], [("lost-request", "20 ids", 0)] * (engine == "vllm")
    assert result.verdict == "diverged", result.reason
    found = [(finding.code, finding.input, finding.position) for finding in result.findings]
    assert found == [("fed-ids", "70 ids", 5), *dropped, ("stopped-early", "12 ids", 13)]


SLOW = """
import time

def apply(model, pauses={pauses}):
    def pause(module, args):
        time.sleep(pauses.pop() if pauses else 0)

    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(pause)
"""


def test_the_time_limit_is_for_lack_of_progress(results, runner, tmp_path):
    timeout = min(45, 2 + 1.5 * results["vllm"].seconds)
    setups = {"spins": setup("vllm", "failures:never_schedule_again")}
    for name, pauses in (("slow", [0.4 * timeout] * 3), ("pauses", [1.3 * timeout])):
        (tmp_path / f"{name}.py").write_text(SLOW.format(pauses=pauses), encoding="utf-8")
        setups[name] = {"engine": "vllm", "patch": f"{name}.py:apply"}
    found = results_of(runner, tmp_path, setups, timeout=timeout)
    assert found["slow"].verdict == "match", found["slow"].reason
    assert (found["pauses"].verdict, found["pauses"].findings) == ("error", [])
    assert "Raise timeout" in found["pauses"].reason
    assert (found["spins"].verdict, found["spins"].first_divergence.code) == ("crashed", "hung"), found["spins"].reason


def test_an_input_that_the_engine_rejects_is_named(runner, tmp_path):
    chat = {"name": "odd role", "messages": [{"role": "wizard", "content": "Hello"}]}
    (result,) = results_of(runner, tmp_path, ["sglang"], inputs=[chat], paths=[]).values()
    assert (result.verdict, result.findings) == ("error", [])
    assert result.reason.startswith('The engine rejects input "odd role" as invalid.')


def refuse(**args):
    plan = Plan(dtype="float32", inputs=[PlannedInput(name="long", ids=[1] * 100)])
    unsupported.refuse(Setup(name="mine", engine="vllm", args=args), plan)


@pytest.mark.parametrize(
    ("name", "value", "feature"),
    [
        ("dcp_size", 2, "context parallelism"),
        ("enable_eplb", True, "experts that move"),
        ("enable_trace_replay", False, "difftest needs"),
        ("max_total_tokens", 64, 'Input "long" has 100 tokens'),
    ],
)
def test_what_difftest_cannot_judge_is_refused_by_name(name, value, feature):
    with pytest.raises(CouldNotTest, match=f'{feature}.*"{name}"'):
        refuse(**{name: value})


@pytest.mark.parametrize(("name", "value"), [("runner", "pooling"), ("is_embedding", True)])
def test_a_pooling_argument_for_a_model_that_generates_asks_for_the_task(name, value):
    with pytest.raises(CouldNotTest, match=f'"{name}" of mine asks for a pooling model.*Add "task: embed"'):
        refuse(**{name: value})


def test_a_feature_that_is_turned_off_is_not_refused():
    assert (
        refuse(pp_size=1, runner="generate", is_embedding=False, speculative_config=None, max_total_tokens=512) is None
    )
