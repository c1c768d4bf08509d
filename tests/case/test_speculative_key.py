"""The `speculative` key, and the engines' own arguments for the same."""

import pytest
import yaml

from difftest.case import load_case
from difftest.case.speculation import speculation_of
from difftest.engines.sglang import speculation as sglang
from difftest.engines.vllm import speculation as vllm
from difftest.errors import BadUsage, CouldNotTest
from difftest.trace.capture import Launch


@pytest.fixture
def asked(tmp_path):
    def read(engine="vllm", key=None, **args):
        content = {"model": {"tiny": "qwen3"}, "speculative": key, "engines": {engine: {"args": args}}}
        (tmp_path / "case.yaml").write_text(yaml.safe_dump(content))
        case = load_case(tmp_path / "case.yaml")
        return speculation_of(case, case.engines[0])

    return read


@pytest.mark.parametrize(
    ("engine", "key", "args", "expected"),
    [
        ("vllm", "N-gram", {}, ("ngram", 3, 4, None)),
        ("sglang", {"method": "EAGLE3", "tokens": 2, "model": "a/b"}, {}, ("eagle3", 2, 3, "a/b")),
        ("vllm", None, {"speculative_config": '{"model": "a/b", "num_speculative_tokens": 5}'}, ("draft", 5, 6, "a/b")),
        ("vllm", None, {"spec_method": "deepseek_mtp", "spec_tokens": 1}, ("mtp", 1, 2, None)),
        ("vllm", {"method": "eagle", "model": "a/b"}, {"spec_method": "ngram"}, ("ngram", 3, 4, None)),
        ("sglang", None, {"speculative_algorithm": "NGRAM"}, ("ngram", 11, 12, None)),
        ("sglang", "eagle", {"speculative_num_draft_tokens": 8}, ("eagle", 3, 8, None)),
        ("sglang", False, {"speculative_algorithm": None}, None),
    ],
)
def test_the_key_and_the_args_give_one_speculation(asked, engine, key, args, expected):
    found = asked(engine, key, **args)
    assert (found and (found.method, found.tokens, found.rows, found.model)) == expected


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("ngarm", 'Did you mean "ngram"'),
        ({"tokens": 2}, 'needs a "method"'),
        ({"method": "mtp", "tokens": 0}, "tokens"),
        ({"method": "ngram", "model": "a/b"}, "takes no model"),
        ({"method": "draft", "model": "./absent"}, "absent"),
    ],
)
def test_a_wrong_key_is_an_error_at_its_line(asked, key, message):
    with pytest.raises(BadUsage, match=rf"case\.yaml:\d+: .*{message}"):
        asked(key=key)


@pytest.mark.parametrize(
    ("args", "name"),
    [
        ({"speculative_config": {"method": "suffix"}}, "suffix"),
        ({"speculative_algorithm": "DFLASH"}, "DFLASH"),
        (
            {"speculative_config": {"method": "ngram", "rejection_sample_method": "synthetic"}},
            "rejection_sample_method",
        ),
        (
            {"speculative_algorithm": "EAGLE", "speculative_accept_threshold_acc": 0.5},
            "speculative_accept_threshold_acc",
        ),
    ],
)
def test_what_cannot_be_judged_is_refused_by_name(asked, args, name):
    with pytest.raises(CouldNotTest, match=f'"{name}"'):
        asked(**args)


def test_each_engine_gets_its_own_spelling_under_the_args(asked):
    def spelled(module, engine, **args):
        wanted = asked(engine, {"method": "draft", "model": "a/b"}, **args)
        return module.with_speculation(args, Launch(model="m", dtype="float32", speculation=wanted))

    assert spelled(vllm, "vllm", spec_tokens=2) == {
        "speculative_config": {"model": "a/b", "method": "draft_model", "num_speculative_tokens": 2}
    }
    assert spelled(sglang, "sglang", speculative_eagle_topk=2) == {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": "a/b",
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 2,
        "speculative_num_draft_tokens": 4,
    }
