"""Bisect's searches, names and files, without an engine."""

import itertools
import random

import pytest
import yaml

from difftest.bisect import arguments, confirm, git, issue, localise, releases, repro
from difftest.bisect.answer import Answer, Details
from difftest.bisect.journal import Journal
from difftest.bisect.request import Request, subject_of
from difftest.bisect.runs import Target
from difftest.bisect.shrink import Cut, shortest
from difftest.case import Case, Overrides, Setup, load_case
from difftest.errors import BadUsage
from difftest.findings import CaseResult, EngineResult, Finding, Stage, Verdict
from difftest.report.secrets import Secrets
from difftest.trace.submodules import Site, SiteMeasurement, SubmoduleTrace, spans


def result(verdict, *findings):
    return EngineResult(name="vllm", engine="vllm", verdict=verdict, findings=list(findings))


def wrong_output(location, message="It differs."):
    return Finding(code="output", stage=Stage.ACTIVATIONS, location=location, message=message)


def crash(message):
    return Finding(code="exception", stage=Stage.LOAD, message=message, exception_type=message.partition(":")[0])


def test_the_smallest_set_of_differences_is_found_at_any_position():
    for size in (1, 2, 3):
        for cause in itertools.combinations(range(7), size):
            assert arguments.minimise(tuple(range(7)), set(cause).issubset) == cause


def test_a_difference_can_be_an_argument_that_the_bad_setup_lacks():
    good = Setup(name="good", engine="vllm", args={"a": 1, "b": None}, env={"X": "1"})
    bad = Setup(name="bad", engine="vllm", args={"a": 2}, env={"X": "1", "Y": "2"})
    found = arguments.differences(good, bad)
    assert [difference.describe(bad) for difference in found] == ["args.a = 2", "args.b unset", 'env.Y = "2"']
    assert arguments.applied(good, bad, found[1:]).args == {"a": 1}
    assert arguments.applied(good, bad, found) == bad


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("good good bad bad bad", ["2"]),
        ("refused bad bad", ["1"]),
        ("good good skipped bad bad", ["2", "3"]),
        ("good skipped good bad", ["3"]),
        ("good bad refused bad bad", ["1"]),
        ("good good refused bad", ["3"]),
    ],
)
def test_the_first_bad_release(history, expected):
    outcomes = history.split()
    assert releases.first_bad([*map(str, range(len(outcomes)))], lambda version: outcomes[int(version)]) == expected


def test_bad_means_the_same_finding_at_the_same_place():
    old, new = wrong_output("layers.0.mlp"), wrong_output("layers.2.self_attn")
    target = Target.of(result(Verdict.DIVERGED, old, new), result(Verdict.DIVERGED, old))
    runs = [
        result(Verdict.DIVERGED, new),
        result(Verdict.DIVERGED, old),
        result(Verdict.CRASHED, crash("ValueError: unsupported")),
        result(Verdict.ERROR),
    ]
    assert [*map(target.outcome, runs)] == ["bad", "good", "refused", "skipped"]
    assert [git.exit_code(run, target) for run in runs] == [1, 0, 125, 125]
    assert [git.exit_code(run, None) for run in (*runs, result(Verdict.MATCH))] == [1, 1, 125, 125, 0]


def test_a_crash_can_be_what_is_searched_for():
    target = Target.of(result(Verdict.CRASHED, crash("KeyError: 'w1'")))
    assert target.outcome(result(Verdict.CRASHED, crash("KeyError: 'w1'"))) == "bad"
    assert target.outcome(result(Verdict.CRASHED, crash("ImportError: no kernel"))) == "refused"


@pytest.mark.parametrize("width", [1, 12])
def test_an_input_shrinks_to_the_fewest_tokens_that_the_fault_needs(width):
    seeded = random.Random(0)
    for _ in range(50):
        prompt = seeded.randint(2, 300)
        needed, full = seeded.randint(2, prompt), Cut(0, prompt, prompt + 8)

        def long_enough(cuts, needed=needed):
            return [cut.end - cut.start >= needed for cut in cuts]

        def in_decode(cuts, needed=needed):
            return [cut.end - cut.start >= needed and cut.decode < cut.end for cut in cuts]

        assert shortest(full, needed - 1, long_enough, width) == Cut(0, needed, needed)
        assert shortest(full, prompt, in_decode, width) == Cut(prompt + 1 - needed, prompt, prompt + 1)
    assert shortest(full, 0, lambda cuts: [False] * len(cuts), width) is None


def measured(module, side, *after):
    return SiteMeasurement(site=Site(point="attn", module=module, side=side), after=list(after))


@pytest.mark.parametrize(
    ("bad", "unseen", "expected"),
    [
        (measured("attn.q_norm", "out"), [], ("attn.q_norm", "q_norm")),
        (measured("attn", "query"), [], ("attn", "rotary")),
        (measured("attn", "query"), [measured("attn.q_norm", "out")], ("attn", "q_norm or rotary")),
        (measured("attn", "attended"), [measured("attn", "key")], ("attn", "rotary or attention core")),
        (measured("attn.o_proj", "in"), [measured("attn", "attended")], ("attn", "attention core")),
        (measured("attn.down", "in", "attn.act_fn"), [], ("attn.act_fn", "activation")),
        (measured("attn", "out"), [], ("attn", "attn")),
    ],
)
def test_fused_operations_are_named_together(bad, unseen, expected):
    assert localise.name(SubmoduleTrace(rotary=True), bad, unseen) == expected


def test_a_fault_is_confirmed_only_if_its_intervention_was_necessary_and_sufficient():
    off, less, right = confirm.Logits(0.3, False), confirm.Logits(0.1, False), confirm.Logits(1e-6, True)
    assert [confirm.verdict({0: off, 1: less, 2: right}, n)[0] for n in (1, 2)] == [True, True]
    assert [confirm.verdict({0: off, 1: right, 2: right}, n)[0] for n in (1, 2)] == [True, False]
    assert not confirm.verdict({0: off, 1: less}, 1)[0]
    assert not confirm.verdict({0: right, 1: right}, 1)[0]
    assert not confirm.Logits.of([], "float32").agree


def test_numbers_are_listed_as_spans():
    assert spans([7, 0, 1, 2, 3]) == "0-3, 7"
    assert spans(list(range(0, 20, 2)), 2) == "0, 2, ... (10 in all)"


@pytest.fixture
def case_file(tmp_path):
    (tmp_path / "fix.py").write_text("def apply(model): pass\n", encoding="utf-8")
    setup = {"engine": "vllm", "patch": "fix.py:apply", "env": {"HF_TOKEN": "hunter2hunter2", "MODE": "fast"}}
    content = {
        "model": {"tiny": "llama"},
        "engines": {"mine": setup | {"args": {"block_size": 16}}, "other": setup, "sglang": None},
        "inputs": [{"prompt": "a: #b"}, {"messages": [{"role": "user", "content": "Hi"}]}],
        "layers": 2,
    }
    (tmp_path / "case.yaml").write_text(yaml.safe_dump(content), encoding="utf-8")
    return tmp_path / "case.yaml"


def test_a_reproduction_loads_from_another_folder_and_contains_no_secret(case_file, tmp_path):
    case = load_case(case_file)
    (setup,) = (setup for setup in case.engines if setup.name == "mine")
    text = repro.text(repro.content(case, "float32", setup), Secrets([case], {}).redact)
    assert "hunter2" not in text and "HF_TOKEN" in text
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "repro.yaml").write_text(text, encoding="utf-8")
    again = load_case(tmp_path / "elsewhere" / "repro.yaml")
    assert again.engines == (setup.model_copy(update={"env": {"MODE": "fast"}}),)
    assert (again.model, again.inputs, again.layers, again.dtypes) == (case.model, case.inputs, 2, ("float32",))


def test_a_reproduction_keeps_the_effort_and_quoted_numbers_and_drops_short_secrets(tmp_path):
    args = {"tag": "1e3", "build": "089", "scale": 1e-5, "seed": 3}
    setup = Setup(name="vllm", engine="vllm", args=args | {"password": 8675}, env={"DB_PASSWORD": "zq"})
    case = Case(name="c", model="a/b", engines=(setup,), effort="deep")
    (tmp_path / "repro.yaml").write_text(repro.text(repro.content(case, None, setup), Secrets([case], {}).redact))
    again = load_case(tmp_path / "repro.yaml")
    assert (again.effort, again.engines[0].env) == ("deep", {})
    assert again.engines[0].args == args | {"password": "[redacted]"}


def test_the_journal_contains_no_secret_and_ignores_a_damaged_probe(case_file, tmp_path):
    journal = Journal(tmp_path, Secrets([load_case(case_file)], {}).redact, print)
    journal.save("key", result(Verdict.CRASHED, crash("Bad token hunter2hunter2")))
    assert journal.load("key", EngineResult).findings[0].message == "Bad token [redacted]"
    assert journal.load("another", EngineResult) is None
    (kept,) = tmp_path.rglob("*.json")
    kept.write_text("{", encoding="ascii")
    assert journal.load("key", EngineResult) is None


def test_text_cannot_leave_its_code_block():
    finding = wrong_output("a`b", "```\n<script>\x1b[2J")
    case = CaseResult(id="c", name="c", model="[m](x)", dtype=None, engines=[result(Verdict.DIVERGED, finding)])
    text = issue.text(Answer(result=case, details=Details(over="layers")), None, issue.Extras())
    assert "````text\n```\n<script>\\x1b[2J\n````" in text
    assert text.startswith("# `vllm` differs from `the reference` at `` a`b ``, with `[m](x)`")


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [
        ({}, "Say which to search with --engine"),
        ({"engine": "vllm"}, "mine, other"),
        ({"engine": "sglng"}, 'Did you mean "sglang"'),
        ({"engine": "nope"}, '^--engine, for .*: unknown engine "nope"'),
        ({"over": "args", "good": "nope", "bad": "mine"}, '^--good, for .*: unknown engine "nope"'),
        ({"over": "args", "good": "mine", "bad": "nope"}, '^--bad, for .*: unknown engine "nope"'),
        ({"over": "arg"}, 'Did you mean "args"'),
        ({"good": "mine"}, "go with --over args"),
        ({"over": "args", "good": "mine", "bad": "sglang"}, 'differ in "engine"'),
        ({"over": "args", "good": "mine", "bad": "mine"}, "are both"),
        ({"over": "versions", "engine": "mine", "good": "0.35.0", "bad": "0.34.0"}, "must be older"),
        ({"over": "versions", "engine": "mine", "good": "old", "bad": "0.34.0"}, "take releases"),
    ],
)
def test_bad_usage_is_reported_before_anything_runs(case_file, asked, complaint):
    with pytest.raises(BadUsage, match=complaint):
        request = Request(target=str(case_file), **asked)
        request.check()
        subject_of(request, Overrides())
