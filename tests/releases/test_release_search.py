"""The oldest releases that difftest supports, and a real regression between two of them."""

import pytest

from difftest.bisect.journal import Journal
from difftest.bisect.search import Search
from difftest.case import load_case
from difftest.findings import Verdict

ONE_SLIDING_LAYER = {
    "num_hidden_layers": 4,
    "layer_types": ["full_attention", "full_attention", "sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 8,
    "max_window_layers": 28,
}


def test_the_first_release_to_ignore_a_layers_window_is_found(installing_runner, write_case, tmp_path):
    case = load_case(write_case("qwen3", "vllm", config=ONE_SLIDING_LAYER, paths=[]))
    search = Search(installing_runner, case, "float32", Journal(tmp_path, lambda value: value, print))
    answer = search.over_releases(case.engines[0], "0.33.0", "0.35.0")
    assert answer.details.releases.outcomes == {"0.33.0": "refused", "0.34.0": "bad", "0.35.0": "bad"}
    assert answer.details.releases.first_bad == ["0.34.0"]
    assert [(fault.layer, fault.part, fault.confirmed) for fault in answer.details.faults] == [
        (2, "attention core", True)
    ]


@pytest.mark.parametrize(("name", "version"), [("vllm", "0.33.0"), ("vllm", "0.34.0"), ("sglang", "0.5.23")])
@pytest.mark.parametrize("model", ["llama", "gemma3_text"])
def test_an_older_release_is_fully_observed(installing_runner, write_case, name, version, model):
    config = {"sliding_window": 8} if model == "gemma3_text" else {}
    case = load_case(write_case(model, name, config=config, setup={"version": version}))
    (result,) = installing_runner.run(case, "float32").engines
    assert (result.verdict, result.reason, result.version) == (Verdict.MATCH, None, version)
    assert result.coverage["cache"] > 0
    assert [gap for gap in result.gaps if gap.stage in ("cache", "logits", "processor")] == []
