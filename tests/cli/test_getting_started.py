import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from difftest import api
from difftest.case import Overrides, case_file, load_case, load_targets
from difftest.case.schema import schema
from difftest.cli.app import app
from difftest.report.folder import make_folder

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", None),
        ("pytest.ini", "[pytest]\r\naddopts = -ra\r\n"),
        ("pyproject.toml", '[project]\nname = "mine"'),
        ("pyproject.toml", '[tool.pytest.ini_options]  # mine\naddopts = "-ra"\n\n[tool.other]\n'),
        ("setup.cfg", "[tool:pytest]\naddopts = -ra\n"),
    ],
)
def test_init_adds_to_the_settings_that_pytest_reads(pytester, name, text):
    if text is not None:
        Path(name).write_bytes(text.encode())
    assert CliRunner().invoke(app, ["init"]).exit_code == 0
    config = pytester.parseconfig()
    assert (config.inipath.name, config.getini("difftest_cases")) == (name, ["cases"])
    assert config.getini("addopts") == (["-ra"] if "addopts" in (text or "") else [])
    (case,) = load_targets(["cases"])
    jsonschema.validate(
        yaml.safe_load(case.source.read_text()), json.loads(Path("cases/difftest.schema.json").read_text())
    )

    case.source.write_text("model: my/own")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert CliRunner().invoke(app, ["init"]).exit_code == 0
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    assert Path(name).read_text().count("difftest_cases") == 1


def test_the_schema_has_every_key_and_accepts_the_documented_cases():
    validator = jsonschema.Draft7Validator(schema())
    validator.check_schema(schema())
    assert set(schema()["properties"]) == set(case_file._KEYS)
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/cases.md").read_text(), re.DOTALL)
    assert examples
    for text in [*examples, *(path.read_text() for path in (ROOT / "cases").rglob("*.yaml"))]:
        validator.validate(yaml.safe_load(text))
    for wrong in ("engnies: [vllm]", "layers: many", "engines: {vllm: {arg: {}}}", "inputs: [{promt: a}]"):
        assert not validator.is_valid(yaml.safe_load(wrong))


def test_the_reported_command_gives_the_same_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("-my case.yaml").write_text("model: a/b\ndtype: [bf16, fp32]")
    overrides = Overrides(engines=["vllm"], layers=1, prompts=["it's $x"], args=["vllm.a=[1]"], trust_remote_code=True)
    case, seen = load_case("-my case.yaml", overrides), []

    def stop_at_loading(targets, flags):
        seen.extend(load_targets(targets, flags))
        raise SystemExit

    monkeypatch.setattr("difftest.suite.load_targets", stop_at_loading)
    CliRunner().invoke(app, "run " + shlex.join(overrides.arguments(case, "float32")))
    assert seen == [case.model_copy(update={"dtypes": ("float32",)})]


def test_the_python_api_raises_on_a_bad_case(tmp_path):
    (tmp_path / "q.yaml").write_text("model: a/b\nengnies: [vllm]\n")
    with pytest.raises(api.DifftestError, match=r"q\.yaml:2: unknown key"):
        api.run(tmp_path / "q.yaml", out=tmp_path / "out")


@pytest.mark.parametrize("has_user_files", [False, True])
def test_init_ignores_reports_after_a_run_unless_the_folder_has_user_files(tmp_path, has_user_files):
    make_folder(None, tmp_path)
    if has_user_files:
        (tmp_path / "reports/results.md").touch()
    assert CliRunner().invoke(app, ["init", str(tmp_path)]).exit_code == 0
    ignore = tmp_path / ".gitignore"
    assert (ignore.read_text() if ignore.exists() else None) == (None if has_user_files else "/reports/\n")
