"""The output stage on the real engines."""

import json

import pytest

from tests.support.planted import setup

SMALL = {"inputs": [{"prompt": "Hi"}], "paths": [], "decode_steps": 1, "config": {"num_hidden_layers": 1}}
SMALL |= {"effort": "standard"}
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "stop": "\n", "max_tokens": 70, "logprobs": 1, "prompt_logprobs": 2}


def planted(run, name, **keys):
    engine = name.partition("_")[0]
    # With a free slot, SGLang can be shown to be idle sooner.
    args = {"max_running_requests": 32} if engine == "sglang" else {}
    return run("qwen3", engine, setup=setup(engine, f"output:{name}", args=args), **SMALL | keys)


def found(result):
    return [(finding.stage, finding.code) for finding in result.findings]


def output_gaps(result):
    return [gap.reason for gap in result.gaps if gap.stage == "output"]


@pytest.fixture
def two_end_tokens(made):
    folder = made("qwen3", num_hidden_layers=1)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    return folder


def test_a_right_engine_matches_in_bfloat16_with_two_end_tokens(run, engine, two_end_tokens):
    result = run(two_end_tokens, engine, **SMALL, dtype="bfloat16")

    assert (result.verdict, found(result), output_gaps(result)) == ("match", [], [])
    assert result.coverage["output"] > 50


def test_vllm_in_one_process_misses_the_second_end_token(run, two_end_tokens):
    result = run(two_end_tokens, "vllm", setup={"env": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}}, **SMALL)

    assert found(result) == [("output", "stopping")]
    assert "because of the end or stop token 3" in result.findings[0].message


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        (
            "vllm_several",
            ["chosen-token", "distribution", "logprobs", "prompt-logprobs", "stopping", "finish-reason", "text"],
        ),
        ("vllm_never_stops", ["stopping"]),
        ("sglang_other_row", ["sampler-input"]),
        ("sglang_several", ["chosen-token", "distribution", "logprobs", "stopping"]),
    ],
)
def test_a_planted_fault_is_found_at_the_output_stage(run, name, codes):
    result = planted(run, name)

    assert (result.verdict, found(result)) == ("diverged", [("output", code) for code in codes])


def test_a_crash_in_the_sampler_is_placed_at_the_output_stage(run):
    result = planted(run, "sglang_raises")

    assert (result.verdict, found(result)) == ("crashed", [("output", "exception")])


def test_quick_checks_only_the_inputs_that_give_sampling(run, engine):
    inputs = [{"prompt": "Hi", "sampling": SAMPLED | {"stop_token_ids": list(range(100, 200))}}, {"prompt": "Ho"}]
    result = run("qwen3", engine, **SMALL | {"inputs": inputs, "effort": "quick"})

    assert (result.verdict, result.coverage["output"], len(output_gaps(result))) == ("match", 2, 1)


def test_a_known_fault_can_be_expected(run):
    inputs = [{"prompt": "Hi", "sampling": {"temperature": 0, "max_tokens": 2}}]
    expect = [{"engine": "vllm", "stage": "output", "code": "chosen-token"}]
    result = planted(run, "vllm_worst_token", inputs=inputs, effort="quick", expect=expect)

    assert (result.verdict, found(result)) == ("expected", [("output", "chosen-token")])
    assert "which ranks 512 of 512" in result.findings[0].message


def test_sampling_that_the_engine_refuses_is_not_a_match(run):
    inputs = [{"prompt": "Hi", "sampling": {"logit_bias": {10**6: 1}}}]
    result = run("qwen3", "vllm", **SMALL | {"inputs": inputs, "effort": "quick"})

    assert (result.verdict, result.coverage["output"]) == ("error", 0)
