import json
import math
import shutil
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from difftest.case import Case, Expectation, Tolerance
from difftest.errors import DifftestError
from difftest.findings import CaseResult, EngineResult, Verdict
from difftest.judge import Evidence, saved
from difftest.judge.profile import profile
from difftest.trace.capture import Processed
from difftest.trace.plan import Plan, PlannedInput, Point
from difftest.trace.replay import Replay, Series

CASE = Case(name="../q", model="a/b", expect=(Expectation(engine="vllm", stage="weights"),))


def evidence(layers=2, length=4, wrong=math.inf):
    """Return evidence in which the last layer is wrong at the last position."""
    points = [Point(name=f"layers.{layer}", kind="block", layer=layer) for layer in range(layers)]
    rows = {"positions": list(range(length)), "steps": [0] * length, "noise": [0.004] * length, "dtype": "bfloat16"}
    series = [
        Series(
            input="a",
            point=point.name,
            side="out",
            order=point.layer,
            layer=point.layer,
            error=[0.004] * length,
            **rows,
        )
        for point in points
    ]
    series[-1].error[-1] = wrong
    planned = PlannedInput(name="a", ids=list(range(length)))
    plan = Plan(dtype="bfloat16", inputs=[planned], points=points, reference="hf", token_text={"0": "<s>"})
    return Evidence(
        plan=plan, replay=Replay(series=series), tolerance=Tolerance(kl=1), processed=Processed(ids={"a": [0, 9]})
    )


def capture(folder, outcome=None):
    engines = [EngineResult(name=name, engine=name, verdict=Verdict.ERROR) for name in ("vllm", "sglang")]
    result = CaseResult(id="../q", name="../q", model="a/b", dtype=None, engines=engines)
    saver = saved.Saver(folder, lambda content: content)
    for engine in engines:
        saver.see(CASE, result, engine, evidence())
        engine.verdict, engine.reason = outcome or (Verdict.MATCH, None)
    saver.add(result, ["q.yaml"])
    saver.finish()
    return folder


def test_evidence_round_trips_and_is_judged_again(tmp_path):
    (case,) = saved.load(capture(tmp_path / "out"))
    found = case.traces["vllm"].evidence
    for series in found.replay.series:  # loading packs the lists into arrays
        vars(series).update({name: [*value] for name, value in vars(series).items() if isinstance(value, array)})
    assert (found, case.traces["vllm"].expect) == (evidence(), list(CASE.expect))
    assert [engine.verdict for engine in saved.judge(case, tmp_path).engines] == ["diverged", "diverged"]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_error_on_the_capturing_machine_is_kept(tmp_path):
    (case,) = saved.load(capture(tmp_path, (Verdict.ERROR, "It ran on the CPU.")))
    assert {(e.verdict, e.reason) for e in saved.judge(case, tmp_path).engines} == {("error", "It ran on the CPU.")}


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


DAMAGE = {
    "1.json is from another capture": lambda one, other: shutil.copy(other / "traces/1.json", one / "traces"),
    "1.json is not the trace": lambda one, other: shutil.copy(one / "traces/2.json", one / "traces/1.json"),
    "3.json does not belong": lambda one, other: shutil.copy(other / "traces/1.json", one / "traces/3.json"),
    "2.json: cannot be read": lambda one, other: (one / "traces/2.json").unlink(),
    "1.json is truncated": lambda one, other: edit(one / "traces/1.json", "}}", ""),
    "1.json is damaged": lambda one, other: edit(one / "traces/1.json", "Infinity", "0.004"),
    "1.json has format 2": lambda one, other: edit(one / "traces/1.json", '"format": 1', '"format": 2'),
    "capture.json has format 2": lambda one, other: edit(one / "capture.json", '"format": 1', '"format": 2'),
    "capture.json is missing": lambda one, other: (one / "capture.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_and_named(tmp_path, message):
    DAMAGE[message](capture(tmp_path / "one"), capture(tmp_path / "other"))
    with pytest.raises(DifftestError, match=message):
        saved.load(tmp_path / "one")


def test_any_edit_is_refused_or_changes_nothing(tmp_path):
    whole = saved.load(capture(tmp_path))
    files = {path: path.read_bytes() for path in sorted(tmp_path.rglob("*.json"))}

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(list(files)), st.integers(0, 3000), st.integers(0, 3000), st.binary(max_size=3))
    def check(path, at, cut, filling):
        at %= len(files[path])
        path.write_bytes(files[path][:at] + filling + files[path][at + cut :])
        try:
            assert saved.load(tmp_path) == whole
        except DifftestError as error:
            assert path.name in str(error)
        finally:
            path.write_bytes(files[path])

    check()


@pytest.mark.parametrize("wrong", [0.5, math.inf])
def test_a_profile_is_bounded_and_keeps_one_wrong_token(wrong):
    outline = profile(evidence(layers=250, length=700, wrong=wrong))
    assert len(json.dumps(outline)) < 30_000
    assert [mark["location"] for mark in outline["depth"] if mark["share"] > 1] == ["layers.249"]
    cells = "".join(row["cells"] for row in outline["heat"]["rows"])
    assert (cells[-1], max(cells[:-1])) == ("5", "2")
    (tokens,) = outline["tokens"]
    assert (tokens["differs_at"], tokens["engine"], tokens["text"]) == (1, [0, 9], {"0": "<s>"})
