import dataclasses
import io
import json

import pytest

from difftest.case import Case, Setup
from difftest.errors import BadUsage
from difftest.findings import CaseResult, EngineResult, Finding, Gap, Stage, Verdict, exit_code
from difftest.report import shell
from difftest.report.folder import make_folder
from difftest.report.json_file import RunningReport, from_json, to_json
from difftest.report.kept_tensors import read_tensors
from difftest.report.progress import Progress
from difftest.report.results import merge, untested
from difftest.report.screen import Screen
from difftest.report.secrets import Secrets
from difftest.report.terminal import case_view
from difftest.trace import records
from difftest.trace.kept import INDEX, KeptFile, KeptIndex
from tests.support.reports import write_report

COVERAGE = {"processor": 4, "weights": 47, "activations": 96, "logits": 4}
ATTENTION = "model.layers.2.self_attn"


def result(message="Too far off.", **changes):
    findings = [
        Finding(code="bos", severity="warning", stage=Stage.PROCESSOR, message="Two BOS.\nDetail."),
        Finding(code="out", stage=Stage.ACTIVATIONS, location=ATTENTION, input="long", position=0, message=message),
        Finding(code="out", stage=Stage.ACTIVATIONS, location="model.norm", message="Scaled twice."),
        Finding(code="logits", stage=Stage.LOGITS, message="Follows.", consequence=True),
    ]
    gaps = [Gap(stage=Stage.CACHE, location=f"l{n}", reason="Packed.") for n in range(5)]
    bad = EngineResult(
        name="chunked", engine="vllm", version="1", verdict=Verdict.DIVERGED, findings=findings, coverage=COVERAGE
    )
    good = EngineResult(name="sglang", engine="sglang", verdict=Verdict.MATCH, coverage=COVERAGE, gaps=gaps)
    engines = [good, dataclasses.replace(bad, **changes)]
    return CaseResult(id="q-float32", name="q", model="a/b", dtype="float32", reference="hf 5", engines=engines)


def printed(case_result, encoding="utf-8", verbose=False):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    screen = Screen(stream)
    screen.show(case_view(case_result, unicode=screen.unicode, verbose=verbose))
    stream.seek(0)
    return stream.read()


def test_the_view_puts_the_divergence_first():
    text = printed(result(device="cpu", substitutes=["paging"]), verbose=True)
    assert [line.rstrip() for line in text.splitlines()] == [
        "q · float32 · reference: hf 5",
        "                  processor  load  settings  weights  activations  cache  logits  output",
        "sglang                ✓       ✓       ·         ✓          ✓         ·      ✓       ·     match",
        "chunked (vllm 1)      !       ✓       ·         ✓          ✗         ·      !       ·     diverged",
        "                  ! a consequence or a warning   · nothing compared",
        "",
        f"chunked first diverges at {ATTENTION}",
        "  Too far off.",
        '  Stage activations (out), input "long", position 0.',
        "  Also at model.norm: Scaled twice.",
        "  Warning in the processor stage: Two BOS.",
        "  Consequences: 1, in logits.",
        "  Compared: processor 4, weights 47, activations 96, logits 4.",
        "  Ran chunked (vllm 1) on cpu.",
        "  Substituted: paging.",
        "",
        "sglang matches",
        "  Not compared: cache of l0, l1, l2 and 2 more. Packed.",
        "  Compared: processor 4, weights 47, activations 96, logits 4.",
        "",
    ]


def test_a_crash_names_its_log_and_marks_no_stage_as_agreeing():
    crash = Finding(code="exception", stage=Stage.LOAD, message="KeyError: 'x'")
    text = printed(result(verdict=Verdict.CRASHED, findings=[crash], coverage={}, log="logs/q.log"))
    assert "chunked crashed in the load stage\n  KeyError: 'x'" in text
    assert "Log: logs/q.log" in text
    assert "✓" not in next(line for line in text.splitlines() if line.startswith("chunked (vllm 1)"))


def test_repeated_findings_are_grouped_and_a_later_crash_is_not_lost():
    alike = [Finding(code="out", stage=Stage.ACTIVATIONS, location=f"l.{n}.mlp", message="Off.") for n in (0, 1, 2, 5)]
    crash = Finding(code="exception", stage=Stage.ACTIVATIONS, message="KeyError: 'x'\nRaised.", consequence=True)
    case = result(verdict=Verdict.CRASHED, findings=[*alike, crash])
    case.engines[0] = dataclasses.replace(case.engines[1], name="first")
    text = printed(case)
    assert "  Then it crashed in the activations stage: KeyError: 'x'\n  Also at l.{1-2,5}.mlp: Off.\n" in text
    assert "chunked crashed, and first diverges at l.0.mlp\n  Same as first.\n" in text


def test_text_is_escaped_even_on_an_ascii_terminal():
    text = printed(result("[bold]a[/] :smile: \x1b[2J\r\u202e\ud800 世"), "ascii")
    assert r"[bold]a[/] :smile: \x1b[2J\r\u202e\ud800 \u4e16" in text
    assert " X " in text


def test_progress_is_plain_lines_in_a_pipe():
    stream = io.StringIO()
    progress = Progress(stream)
    for line in ("one", "one", "[red]two\x1b"):
        progress.update(line)
    assert stream.getvalue() == "one\n[red]two\\x1b\n"


def test_a_report_that_is_written_after_each_case_has_each_change(tmp_path):
    results, running = [result("one"), result("two\nlines"), result("three")], RunningReport()
    for change in ({}, {"notes": ["Later."]}, {"engines": []}):
        results[1] = dataclasses.replace(results[1], **change)
        text = running.write(tmp_path, results).read_text()
        assert json.loads(text)["cases"] == to_json(results)
        assert text == json.dumps(json.loads(text), indent=2) + "\n"
    assert json.loads(running.write(tmp_path, []).read_text())["cases"] == []


def test_report_is_strict_json_with_every_field(tmp_path):
    path = write_report(tmp_path, [result("\ud800", measures={"worst": float("nan"), "all": [float("inf"), 1.5]})])
    report = json.loads(path.read_text(), parse_constant=pytest.fail)
    good, bad = report["cases"][0]["engines"]
    assert report["format"] == 1
    assert set(bad) == ({field.name for field in dataclasses.fields(EngineResult)} - {"unfinished", "tensors"}) | {
        "first_divergence"
    }
    assert (good["first_divergence"], bad["first_divergence"]) == (None, bad["findings"][1])
    assert bad["measures"] == {"worst": "nan", "all": ["inf", 1.5]}
    assert list(tmp_path.iterdir()) == [path]


def test_results_survive_a_json_round_trip():
    assert from_json(json.loads(json.dumps(to_json(result("\ud800"))))) == result("\ud800")


def test_an_untested_engine_keeps_a_run_from_passing():
    matched = dataclasses.replace(result(), engines=result().engines[:1])
    merged = merge([untested(Case(name="q", model="a/b"), None, only="vllm"), matched])
    assert (merged.id, [engine.name for engine in merged.engines]) == ("q-float32", ["vllm", "sglang"])
    assert (exit_code([matched]), exit_code([merged])) == (0, 3)


def test_runs_never_share_a_default_folder(tmp_path):
    assert len({make_folder(None, tmp_path) for _ in range(3)}) == 3
    (tmp_path / "file").touch()
    with pytest.raises(BadUsage, match="a file is in the way"):
        make_folder(tmp_path / "file", tmp_path)


def secrets(env, inherited=None):
    return Secrets([Case(name="q", model="a/b", engines=(Setup(name="v", engine="vllm", env=env),))], inherited or {})


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("HF_TOKEN", "abcd1234", "abcd1234"),
        ("db_password", "it's\\odd", "odd"),
        ("AWS_SECRET_ACCESS_KEY", "/wJalr/K7MDENG", "wJalr"),
        ("PRIVATE_KEY", "first-line\nsecond-line", "second-line"),
        ("PROXY", "http://me:hunter22@example.org", "hunter22"),
        ("ANYTHING", "hf_" + "x" * 30, "x" * 30),
    ],
)
def test_secrets_are_redacted_in_results_and_logs(tmp_path, name, value, secret):
    echoed = f"ValueError: {value} {value!r} {json.dumps(value)}"
    redacted = secrets({name: value}).redact(result(echoed, reason=echoed, notes=[echoed], measures={"a": [echoed]}))
    assert secret not in write_report(tmp_path, [redacted]).read_text() + printed(redacted)
    assert redacted.engines[1].first_divergence.message.startswith("ValueError: ")
    log = tmp_path / "logs/q/v.log"
    log.parent.mkdir(parents=True)
    log.write_bytes(b"\xff" + echoed.encode())
    secrets({name: value}).redact_logs(tmp_path)
    assert log.read_bytes().startswith(b"\xffValueError")
    assert secret.encode() not in log.read_bytes()


def test_settings_are_not_secrets():
    env = {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "8192", "USE_AUTH": "true", "BACKEND": "FLASH_ATTN"}
    redacted = secrets(env, {"HF_TOKEN": "from-the-shell"}).redact("false 8192 true FLASH_ATTN from-the-shell")
    assert redacted == "false 8192 true FLASH_ATTN [redacted]"


@pytest.mark.parametrize(
    ("args", "secret"),
    [
        ({"password": 86753099}, "86753099"),
        ({"loader": {"db_password": 867}}, "867"),
        ({"secret_key": "zq"}, "zq"),
        ({"token": 8675309911}, "8675309911"),
        ({"credentials": {"user": "me", "value": "hunter2hunter2"}}, "hunter2"),
        ({"extra_config": '{"user": "me", "password": "hunter2"}'}, "hunter2"),
        ({"store": "host=db password=zq port=5"}, "zq"),
    ],
)
def test_a_secret_in_args_is_redacted_whatever_its_type_and_length(tmp_path, args, secret):
    settings = {"hf_overrides": {"image_token_id": 151655, "num_experts_per_token": 2, "key_multiplier": 0.08838834}}
    setup = Setup(name="v", engine="vllm", args=args | settings)
    flags = [f"--arg v.{name.replace('_', '-')}={value}" for name, value in args.items()]
    found = result(f"ValueError: {args!r} {json.dumps(args)}", args=setup.args, notes=flags)
    redacted = Secrets([Case(name="q", model="a/b", engines=(setup,))], {}).redact(found)
    assert secret not in write_report(tmp_path, [redacted]).read_text() + printed(redacted, verbose=True)
    assert redacted.engines[1].args["hf_overrides"] == settings["hf_overrides"]


def test_a_word_that_zsh_would_expand_is_quoted():
    assert shell.join(["--prompt", "=ls", "a=b"]) == "--prompt '=ls' a=b"


def test_a_module_that_merges_patches_is_not_given_the_first_patches_as_its_input(tmp_path):
    import torch
    from safetensors.torch import save_file

    index = KeptIndex()
    for kind, rows in (("input", 8), ("output", 2)):
        values = {"engine": torch.ones(rows, 3), "reference": torch.ones(rows, 3), "positions": torch.arange(rows)}
        save_file(values, tmp_path / kind)
        index.files.append(KeptFile(module="visual.merger", input="image", kind=kind, file=kind))
    records.write(tmp_path / INDEX, index)
    cases = [{"id": "q", "name": "q", "engines": [{"name": "vllm", "tensors": str(tmp_path)}]}]
    output, given = (
        read_tensors(cases, case=None, engine=None, module=None, input=None, kind=kind) for kind in (None, "input")
    )
    assert (len(output.engine), output.engine_input, len(given.engine)) == (2, None, 8)
