"""Stored captures, reports and baselines give the same results, key for key, as in the release that wrote them.

Each folder in golden/ comes from the case of that name in golden/cases/, run by difftest 0.1.0 on the CPU with
vLLM 0.35.0, SGLang 1.0.1 and transformers 5.25.1, in a copy of that folder at /tmp/cases:

    capture/          difftest capture NAME.yaml, less the logs. "setting" had --shard 1/1. "served" had the runner's
                      served=True, for which that command has no flag.
    report.json       difftest compare capture
    baseline.json     difftest gate --from report.json --baseline baseline.json --update
    bisect-NAME.json  the report.json of difftest bisect capture --engine NAME

golden/unfinished.json is the report.json of a `difftest run match.yaml` that was interrupted.

Never edit these files or make them again: they stand for what users hold. Where a change is meant, state it in
`REWORDED` or `ADDED`. Only the command line is used here, so moving or renaming code needs no change in this file.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from difftest.cli.app import app

REWORDED: dict[str, str] = {
    "Module in hand: ": "Current module: ",
    "The run as served was": "The served run was",
    "to hold the settings against": "to compare the settings with",
    "unless the set-up's args are": "unless the setup's args are",
    "they part from it": "they differ from it",
    "processor makes something else of input": "processor gives a different result for input",
    "it gives another output than the reference.": "its output differs from the reference's.",
    "holds attention, MLP and norms as wholes. To look inside them, to prove a fault and to get": (
        "has only the inputs and outputs of attention, MLP and norms. "
        "To trace their submodules, confirm a fault and get"
    ),
}
"""Old phrase -> new phrase, for what is judged again. Baselines, and reports that are only read, keep their words."""

ADDED = {"report": {"shard": None}, "case": {}, "engine": {"reused": None, "source": None, "args": None}}
"""Keys that report.json has gained, each with the value that it takes where a stored report lacks it."""

EXPECT_NOT_MET = {
    "level": "warning",
    "code": "expect-not-met",
    "case": "expect-float32",
    "engine": "vllm",
    "message": 'A divergence that the case lists under "expect" is gone. Remove the entry.',
    "evidence": [],
}
"""The gate says this even where the baseline has it too."""

HERE = Path(__file__).parent
GOLDEN = HERE / "golden"
NAMES = sorted(case.stem for case in (GOLDEN / "cases").glob("*.yaml"))
BISECTED = sorted(GOLDEN.glob("*/bisect-*.json"))

every_folder = pytest.mark.parametrize(
    "stored", [HERE / "1", *(GOLDEN / name for name in NAMES)], ids=lambda folder: folder.name
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def difftest(*arguments):
    """Gives the exit code and the report."""
    done = CliRunner().invoke(app, [*map(str, arguments), "--out", "out"], catch_exceptions=False)
    assert Path("out/report.json").exists(), done.output
    return done.exit_code, normalised(read(Path("out/report.json")))


def read(path):
    return json.loads(path.read_bytes())


def normalised(report):
    """A log's path starts with the capture's folder, which is wherever the repository is."""
    for engine in engines_of(report):
        engine["log"] = engine["log"] and engine["log"].rpartition("capture/")[2]
        # What the gate has measured since is checked in tests/gate.
        engine["measures"].pop("tested", None)
        for finding in filter(None, [engine["first_divergence"], *engine["findings"]]):
            finding.pop("sizes", None)
            finding.pop("signature", None)
    return report | {"difftest": "any version"}


def engines_of(report):
    return [engine for case in report["cases"] for engine in case["engines"]]


def as_stored(path):
    report = ADDED["report"] | read(path)
    report["cases"] = [
        ADDED["case"] | case | {"engines": [ADDED["engine"] | engine for engine in case["engines"]]}
        for case in report["cases"]
    ]
    return normalised(report)


def reworded(value):
    if isinstance(value, dict):
        return {key: reworded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [reworded(item) for item in value]
    if isinstance(value, str):
        for old, new in REWORDED.items():
            value = value.replace(old, new)
    return value


def in_format_1(baseline):
    for entry in (entry for case in baseline["cases"].values() for entry in case.values()):
        for key in ("model", "config", "effort", "errors", "added_by"):
            entry.pop(key, None)
        for cause in entry.get("causes", ()):
            cause.pop("signature", None)
    return baseline | {"format": 1}


def exit_code_of(report):
    return int(any(engine["verdict"] in ("diverged", "crashed") for engine in engines_of(report)))


def test_the_golden_files_are_all_here():
    assert (len(NAMES), len(BISECTED)) == (15, 7)


@every_folder
def test_compare_gives_the_stored_report(stored):
    code, report = difftest("compare", stored / "capture")
    assert report == reworded(as_stored(stored / "report.json"))
    assert code == exit_code_of(report)


@pytest.mark.parametrize("stored", BISECTED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_bisect_gives_the_stored_answer(stored):
    code, report = difftest("bisect", stored.parent / "capture", "--engine", stored.stem.removeprefix("bisect-"))
    assert report == reworded(as_stored(stored))
    assert code == exit_code_of(report)


@every_folder
@pytest.mark.parametrize("source", ["report", "capture"])
def test_update_records_the_stored_baseline(stored, source):
    """The gate reads some messages, so it must understand the old wording and the present one."""
    report = stored / "report.json"
    if source == "capture":
        difftest("compare", stored / "capture")
        report = Path("out/report.json").rename("judged.json")
    code, _ = difftest("gate", "--from", report, "--baseline", "baseline.json", "--update")
    assert code == 0
    assert in_format_1(read(Path("baseline.json"))) == read(stored / "baseline.json")
    code, _ = difftest("gate", "--from", report, "--baseline", stored / "baseline.json")
    assert code == 0


@every_folder
def test_a_stored_report_passes_its_baseline_and_comes_back_unchanged(stored):
    Path("baseline.json").write_bytes((stored / "baseline.json").read_bytes())
    code, report = difftest("gate", "--from", stored / "report.json", "--baseline", "baseline.json")
    changes = reworded([EXPECT_NOT_MET]) if stored.name == "expect" else []
    passed = {"baseline": "baseline.json", "exit_code": 0, "action": "weighed", "changes": changes}
    accepted = [known["engine"] for known in report["gate"].pop("accepted")]
    causes = [engine for engine in engines_of(report) if engine["first_divergence"]]
    assert accepted == sorted(e["name"] for e in causes if e["first_divergence"]["code"] != "expect-not-met")
    # The gate joins shards, so its own report is of none.
    assert report == as_stored(stored / "report.json") | {"gate": passed, "shard": None}
    assert code == 0


def test_the_report_of_an_unfinished_run_is_refused():
    """In a process of its own, since an error becomes an exit code outside `app`."""
    arguments = ["gate", "--from", GOLDEN / "unfinished.json", "--baseline", GOLDEN / "match/baseline.json"]
    done = subprocess.run([sys.executable, "-m", "difftest", *arguments], capture_output=True, text=True)
    assert done.returncode == 2, done.stdout + done.stderr
    assert "match-bfloat16" in done.stderr
