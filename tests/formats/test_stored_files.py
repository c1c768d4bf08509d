"""What users stored with a release opens in every later one.

Each numbered folder holds the files of one real run, as that format's first release wrote them. Never edit them: a new
format gets a new folder.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from difftest.case import load_case

pytestmark = pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)


def difftest(*arguments):
    return subprocess.run([sys.executable, "-m", "difftest", *map(str, arguments)], capture_output=True, text=True)


def only_engine(report):
    (case,) = json.loads(report.read_text())["cases"]
    (engine,) = case["engines"]
    return engine


def test_a_case_loads(stored):
    case = load_case(stored / "window.yaml")
    assert (case.model.config["sliding_window"], case.decode_steps, case.paths) == (8, 1, ())


def test_a_capture_is_judged_as_it_was(stored, tmp_path):
    assert difftest("compare", stored / "capture", "--out", tmp_path).returncode == 1
    now, then = only_engine(tmp_path / "report.json"), only_engine(stored / "report.json")
    assert then.keys() <= now.keys()
    for field in ("stage", "location", "layer", "phase", "position"):
        assert now["first_divergence"][field] == then["first_divergence"][field]


def test_a_report_passes_its_baseline(stored, tmp_path):
    gate = difftest("gate", "--from", stored / "report.json", "--baseline", stored / "baseline.json", "--out", tmp_path)
    assert gate.returncode == 0, gate.stdout + gate.stderr
    assert only_engine(tmp_path / "report.json")["findings"] == only_engine(stored / "report.json")["findings"]
