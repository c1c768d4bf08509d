"""The mutation benchmark's own logic: what it mutates, how it applies and draws mutants, and what it counts."""

import builtins
import importlib
import sys
from dataclasses import asdict, replace

import pytest

from benchmarks.detection.results import Result
from benchmarks.detection.scoring import alarmed
from benchmarks.mutation import apply, screening, tables, workload
from benchmarks.mutation.mutants import Mutant, drawn
from benchmarks.mutation.operators import MARKER, edits
from benchmarks.mutation.results import Log, Scored, Screened
from difftest.findings import Verdict

SOURCE = """\
import functools

LIMIT = 4


def hooked(function):
    return functools.wraps(function)(lambda *args: function(*args))


class Pool:
    @staticmethod
    @hooked
    def blocks(tokens, size: int = 16):
        assert tokens > 0
        if tokens < 0:
            raise ValueError(tokens + 1)
        whole = ("é", tokens
                 // size)[-1]
        whole += bool(tokens % size)
        return min(whole, LIMIT)
"""
EVERY_LINE = set(range(1, 30))


def test_only_code_that_computes_is_mutated():
    assert sorted((edit.line, edit.new) for edit in edits(SOURCE, EVERY_LINE)) == [
        (17, "tokens * size"),
        (18, "1"),
        (18, "2"),
        (19, "pass"),
        (19, "tokens // size"),
        (19, "whole -= bool(tokens % size)"),
        (20, "max(whole, LIMIT)"),
    ]


def test_only_executed_lines_are_mutated():
    assert [edit.new for edit in edits(SOURCE, {20})] == ["max(whole, LIMIT)"]


def test_every_edit_compiles_and_keeps_the_line_numbers():
    for edit in edits(SOURCE, EVERY_LINE):
        compile(mutated := edit.applied_to(SOURCE), "pool.py", "exec")
        assert mutated.count("\n") == SOURCE.count("\n")


@pytest.mark.parametrize(("new", "blocks"), [("pass", 2), ("tokens * size", 4), ("whole -= bool(tokens % size)", 1)])
def test_a_mutant_reaches_a_function_that_is_already_wrapped_and_imported(new, blocks, tmp_path, monkeypatch):
    (tmp_path / "mutated_pool.py").write_text(SOURCE, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(builtins, MARKER, None, raising=False)
    monkeypatch.delitem(sys.modules, "mutated_pool", raising=False)
    held = importlib.import_module("mutated_pool").Pool.blocks
    assert held(40) == 3
    (edit,) = (edit for edit in edits(SOURCE, EVERY_LINE) if edit.new == new)
    apply.install("mutated_pool", asdict(edit), str(reached := tmp_path / "reached"))
    assert not reached.exists()
    assert held(40) == blocks
    assert reached.exists()
    assert (tmp_path / "mutated_pool.py").read_text(encoding="utf-8") == SOURCE


def mutants(component="cache", lines=100):
    source = "def f(x):\n" + "    x += 1\n" * lines
    found = edits(source, set(range(lines + 2)))
    return [Mutant(engine="vllm", component=component, model="qwen3", file=f"{component}.py", edit=e) for e in found]


def screened(mutant, outcome="silent"):
    return Screened(id=mutant.id, component=mutant.component, model="qwen3", outcome=outcome, changed=[], digest="")


def test_the_tuning_seed_shares_no_line_with_another():
    tuning, held_out = ({mutant.line for mutant in drawn(mutants(), seed)} for seed in (0, 1))
    assert tuning and held_out and not tuning & held_out
    assert drawn(mutants(), 1) == drawn(mutants()[::-1], 1) != drawn(mutants(), 2)


def test_screening_fills_each_quota_from_different_lines_and_resumes():
    def run(done, most):
        for mutant, _ in zip(screening.unscreened(order, 2, done), range(most), strict=False):
            done[mutant.id] = screened(mutant, "same" if mutant.edit.line % 2 else "silent")
        return done

    order = mutants("cache") + mutants("sampler")
    whole = run({}, 1000)
    silent = [(entry.component, entry.line) for entry in whole.values() if entry.outcome == "silent"]
    assert silent == [("cache", 2), ("sampler", 2), ("cache", 4), ("sampler", 4)]
    assert run(run({}, 4), 1000) == whole


def test_lines_that_run_only_at_the_start_are_mutated_in_model_code_alone(tmp_path):
    files = ("model_executor/models/qwen3.py", "v1/core/block_pool.py", "utils.py")
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("def f():\n    g()\n    h()\n", encoding="utf-8")
    survey = {"package": tmp_path, "starting": {file: {2} for file in files}, "serving": {file: {3} for file in files}}
    found = {(mutant.component, mutant.edit.old) for mutant in screening.population("vllm", {"qwen3": survey})}
    assert found == {("model", "g()"), ("model", "h()"), ("cache", "h()")}


def test_rounding_is_not_a_visible_change():
    expected = {"a": {"tokens": [1, 2], "logprobs": [{"1": [-0.5, "x"]}]}}
    assert workload.differences(expected, {"a": {"tokens": [1, 2], "logprobs": [{"1": [-0.50001, "x"]}]}}) == []
    assert workload.differences(expected, {"a": {"tokens": [1], "logprobs": [{"1": [-0.51, "x"]}]}}) == [
        "a: tokens",
        "a: logprobs",
    ]


def scored(identity, verdict, reached=True):
    figures = dict.fromkeys(("reason", "top5", "gap", "layer_error", "seconds"))
    result = Result(
        id=identity, subject="", engine="vllm", dtype="", verdict=verdict, causes=[], margins={}, paths=[], **figures
    )
    return Scored(id=identity, change="x += 1 → pass", reached=reached, result=result)


@pytest.mark.parametrize(
    ("verdict", "reached", "control", "counts"),
    [
        (Verdict.DIVERGED, True, Verdict.MATCH, True),
        (Verdict.CRASHED, True, Verdict.MATCH, True),
        (Verdict.ERROR, True, Verdict.MATCH, False),
        (Verdict.MATCH, True, Verdict.MATCH, False),
        (Verdict.DIVERGED, False, Verdict.MATCH, False),
        (Verdict.DIVERGED, True, Verdict.DIVERGED, False),
        (Verdict.DIVERGED, True, Verdict.ERROR, False),
    ],
)
def test_what_counts_as_a_catch(verdict, reached, control, counts):
    assert tables.caught(alarmed, scored("mutant", verdict, reached), scored("control", control)) is counts


def test_the_tables_list_an_escape_from_the_latest_stored_result(tmp_path):
    first, second = map(screened, drawn(mutants(), 1)[:2])
    log = Log(tmp_path / "scored.jsonl", Scored)
    for identity in (first.id, second.id):
        log.add(scored(identity, Verdict.DIVERGED))
    log.add(scored("vllm/qwen3", Verdict.MATCH))
    log.add(scored(second.id, Verdict.MATCH, reached=False))
    second = replace(second, changed=["a: text"])
    text = tables.scoring([first, second], Log(tmp_path / "scored.jsonl", Scored).by_id)
    assert "| All | 2 | 1 | 0 | 0 | 0 |" in text
    assert f"| `vllm/cache.py:{second.line}` | `x += 1 → pass` | a: text | match, never ran the line |" in text
