"""What the terminal says by default, what -v adds, and that printed text is safe to paste and to log."""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from difftest.case import Case, Overrides, Setup
from difftest.cli.app import app
from difftest.cli.console import Console
from difftest.cli.flags import say
from difftest.engines.base import check_arguments
from difftest.errors import CouldNotTest
from difftest.findings import CaseResult, EngineResult, Finding, Gap, SourceBuild, Stage, Verdict
from difftest.report import markdown, shell, wording
from difftest.report.results import with_arguments
from difftest.report.secrets import Secrets
from difftest.report.writer import ReportWriter
from tests.support.reports import write_reports

GOLDEN = Path(__file__).parents[1] / "formats/golden"
REACH = {"effort": "standard", "prompts": 24, "tokens": 12_345, "longest_position": 2100}
REACH |= {
    "widest_step": 512,
    "widest_batch": 17,
    "screened_only": 9,
    "paths": [f"path-{number}" for number in range(10)],
}


def match(name, version, **changes):
    gaps = [Gap(stage=stage, reason=f"Unread {stage}.") for stage in (Stage.SETTINGS, Stage.ACTIVATIONS, Stage.CACHE)]
    engine = EngineResult(name=name, engine=name, version=version, verdict=Verdict.MATCH, device="cpu", gaps=gaps)
    engine.coverage = {stage: 3 for stage in Stage if stage != Stage.PROCESSOR}
    engine.notes, engine.substitutes, engine.measures = ["KL 1e-13."], ["paged attention"], {"reach": REACH}
    return replace(engine, **changes)


def diverged(*findings, **changes):
    return match("vllm", "0.35.0", verdict=Verdict.DIVERGED, findings=list(findings), **changes)


def wrong(location, message="It differs.", **changes):
    return replace(Finding(code="output", stage=Stage.ACTIVATIONS, location=location, message=message), **changes)


def case_of(*engines, name="SmolLM2-135M-Instruct"):
    keys = {"name": name, "model": name, "dtype": "bfloat16", "reference": "transformers 5.25.1"}
    return CaseResult(id=f"{name}-bfloat16", engines=list(engines), **keys)


@pytest.fixture
def printed(capsys, tmp_path, monkeypatch):
    """All that a run of one case prints on stdout, as lines."""
    monkeypatch.chdir(tmp_path)

    def show(result, verbose=False):
        with ReportWriter(None) as writer, Console(writer.secrets, verbose=verbose) as console:
            console.result(writer.add(result))
            console.finish(writer)
        return capsys.readouterr().out.splitlines()

    return show


def compare(name, tmp_path, *flags):
    return CliRunner().invoke(app, ["compare", str(GOLDEN / name / "capture"), "--out", str(tmp_path), *flags]).stdout


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"reused": "2026-01-01T00:00:00"},
        {"findings": [Finding(code="eos-mismatch", severity="warning", stage=Stage.CHECKPOINT, message="Odd. " * 20)]},
        {
            "version": "0.35.1.dev7+g0123abcde.d20261229",
            "source": SourceBuild(path="/home/me/vllm", commit="0123abcde" * 4, dirty=True, edited=["vllm/a.py"]),
        },
    ],
    ids=["plain", "reused", "warning", "source"],
)
def test_a_match_on_two_engines_fits_in_12_lines_of_100_columns(printed, changes):
    lines = printed(case_of(replace(match("vllm", "0.35.0"), **changes), match("sglang", "1.0.1")))
    assert len(lines) <= 12
    assert max(map(len, lines)) <= 100
    assert lines[-4:-2] == [
        "Reached 24 prompts, 12,345 tokens, position 2,100, 10 serving paths (effort standard).",
        "Not tested: 3 gaps in settings, activations, cache; GPU kernels. -v has the details.",
    ]
    assert ("vllm: Warning in the checkpoint stage: Odd." in "".join(lines)) == ("findings" in changes)
    assert ("vllm ran from /home/me/vllm at 0123abcde012, dirty: vllm/a.py." in lines) == ("source" in changes)


def test_verbose_adds_the_gaps_the_paths_and_the_figures(printed, tmp_path):
    text = "\n".join(printed(case_of(match("vllm", "0.35.0")), verbose=True))
    for detail in (
        "Not compared: cache. Unread cache.",
        "path-9",
        "17 requests",
        "by layer: 9",
        "KL 1e-13",
        "paged attention",
    ):
        assert detail in text
    assert "KL" not in compare("match", tmp_path)
    assert "KL 8.3e-05" in compare("match", tmp_path, "-v")
    assert "KL 8.3e-05" in (tmp_path / "report.html").read_text()


def test_what_was_reached_is_never_more_than_either_engine_reached():
    less = match("sglang", "1", measures={"reach": REACH | {"tokens": 9, "paths": ["path-3", "other"]}})
    assert wording.reached([match("vllm", "1"), less]) == [
        "Reached 24 prompts, 9 tokens, position 2,100; paths: path-3 (effort standard)."
    ]
    for unusable in ({}, {"reach": "far"}, {"reach": REACH | {"tokens": "nan"}}):
        assert wording.reached([match("vllm", "1", measures=unusable)]) == []


def test_a_match_says_when_no_native_model_code_ran(printed):
    lines = printed(case_of(match("vllm", "1", implementation="transformers"), match("sglang", "1")))
    assert "vllm ran transformers' modules, and no native model code." in lines


def test_a_divergence_shows_its_cause_and_at_most_three_others(printed):
    findings = [wrong(f"part{number}", f"Fault {number}.") for number in range(6)]
    result = case_of(diverged(*findings, wrong("odd", "Fault 6.", severity="warning")))
    short, full = ("\n".join(printed(result, verbose)) for verbose in (False, True))
    assert re.findall(r"Fault (\d)", short) == list("0123")
    assert "3 more: -v lists them." in short
    assert re.findall(r"Fault (\d)", full) == list("0123456")


def test_a_later_stage_agrees_only_given_the_same_input(tmp_path):
    _, header, row, _, legend, *rest = compare("setting", tmp_path).splitlines()
    marks = dict(zip(header.split(), row.split()[2:], strict=False))
    assert [marks[stage] for stage in ("settings", "weights", "cache", "logits")] == ["✗", "✓", "(✓)", "(✓)"]
    assert "(✓) agrees, given the same input" in legend
    assert "  End to end, top-1 agreement with the reference is 27.3%." in rest
    assert "KL" not in "".join(rest)
    assert any("agree with each other against the reference" in line for line in rest)
    assert "(✓)" not in compare("match", tmp_path) + compare("crash", tmp_path)


def test_reports_name_the_arguments_and_the_build_without_their_secrets(tmp_path):
    args = {"block_size": 32, "model_loader_extra_config": {"s3_secret_access_key": "wJalrXUtnFEMI"}}
    case = Case(name="q", model="a/b", engines=(Setup(name="vllm", engine="vllm", args=args),))
    source = SourceBuild(path="/src/vllm", commit="a" * 40, dirty=False)
    write_reports(tmp_path, [Secrets([case], {}).redact(case_of(match("vllm", "1", args=args, source=source)))])
    (engine,) = json.loads((tmp_path / "report.json").read_text())["cases"][0]["engines"]
    assert engine["args"] == {"block_size": 32, "model_loader_extra_config": {"s3_secret_access_key": "[redacted]"}}
    assert engine["source"] == {"path": "/src/vllm", "commit": "a" * 40, "dirty": False, "edited": []}
    for name in ("summary.md", "report.html"):
        assert "from /src/vllm at aaaaaaaaaaaa, clean, with block_size=32" in (tmp_path / name).read_text()


def test_all_unknown_arguments_are_reported_at_once():
    with pytest.raises(CouldNotTest) as raised:
        check_arguments("vllm", ["blok_size", "seed", "zzz"], ["block_size", "seed"])
    assert str(raised.value).splitlines() == [
        'vllm has no argument "blok_size". Did you mean "block_size"?',
        'vllm has no argument "zzz".',
    ]


def as_bash_reads(command):
    done = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True)
    return done.stdout.decode(errors="surrogateescape").split("\0")[:-1]


PROMPTS = [
    "two\nlines\n",
    "it's\ta \\n $HOME `id`!",
    "世界\u202e\x1b[2J\r",
    "##[error]x\n::error::y",
    "--engines",
    "é\n7",
]


def test_the_printed_commands_paste_back_exactly(printed):
    overrides = Overrides(engines=["vllm,sglang"], prompts=PROMPTS, args=["vllm.seed=1", "sglang.random_seed=2"])
    given = [*overrides.arguments(Case(name="b", model="a/b"), None), "--served"]
    result = with_arguments(case_of(diverged(wrong("mlp"))), given)
    (line,) = [line for line in printed(result) if "Narrow it down:" in line]
    prompts = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    expected = ["difftest", "bisect", "a/b", *prompts, "--arg", "vllm.seed=1", "--engine", "vllm"]
    assert as_bash_reads(line.partition("down:")[2]) == expected

    long = with_arguments(result, [*given, "--prompt", "word " * 400])
    (line,) = [line for line in markdown.summary([long]).splitlines() if line.startswith("Reproduce:")]
    assert as_bash_reads(line.removeprefix("Reproduce:")) == ["difftest", "run", *long.arguments]


def test_a_command_pastes_back_from_an_ascii_terminal():
    words = [*PROMPTS, "世", "bad-\udcff-byte", ""]
    assert (command := shell.join(words, unicode=False)).isascii()
    assert as_bash_reads(command) == words


def test_no_text_becomes_a_command_to_the_ci_runner(printed, capsys):
    text = "::error::a\n::add-mask::b\n \u3000::stop-commands::c ##[error]d ###vso[task.complete]e std::vector"
    engines = diverged(wrong(text, text), wrong("other", text), notes=[text]), match("sglang", "1", reason=text)
    result = with_arguments(case_of(*engines, name=text), ["--prompt", text, "--prompt", "##[error]"])
    lines = [*printed(result), *printed(result, verbose=True), *markdown.summary([result]).splitlines()]
    console = Console(Secrets([], {}))
    for show in (console.progress, console.log, console.say, lambda line: console.error(CouldNotTest(line)), say):
        show(text)
    lines += "".join(capsys.readouterr()).splitlines()
    assert sum("std::vector" in line for line in lines) > 10
    assert [line for line in lines if line.strip().startswith("::") or re.search(r"##\w*\[", line)] == []
