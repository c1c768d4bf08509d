import signal
import subprocess
import sys

import pytest

from difftest import __version__


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=False)


def test_version():
    assert python("-m", "difftest", "--version").stdout == f"difftest {__version__}\n"


def test_help_imports_no_model_library():
    done = python("-X", "importtime", "-m", "difftest", "run", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--require-gpu" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "difftest.case", "difftest.runner", "ray"}


@pytest.mark.parametrize(("flags", "code"), [(["--git-bisect"], 125), ([], 2)])
def test_an_unknown_flag_does_not_mark_a_commit_as_bad(flags, code):
    done = python("-m", "difftest", "bisect", "case.yaml", *flags, "--nonsense")
    assert done.returncode == code
    assert "nonsense" in done.stderr


def test_a_bad_case_is_a_message_and_writes_nothing(tmp_path):
    (tmp_path / "q.yaml").write_text("model: a/b\nengnies: [vllm]\n")
    done = python("-m", "difftest", "run", "q.yaml", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, 'q.yaml:2: unknown key "engnies". Did you mean "engines"?\n')
    assert not (tmp_path / "reports").exists()


COMMAND = """
import signal, typer
from difftest.cli.exits import Commands, run_and_exit
from difftest.errors import CouldNotTest

signal.signal(signal.SIGINT, signal.default_int_handler)
app = typer.Typer(cls=Commands, callback=lambda: None)

@app.command()
def go():
    try:
        {statement}
    finally:
        print("closed")

run_and_exit(app)
"""


@pytest.mark.parametrize(
    ("statement", "code", "text"),
    [
        ("raise CouldNotTest('No disk.')", 3, "No disk."),
        ("1 / 0", 3, "ZeroDivisionError"),
        ("raise EOFError", 3, "Traceback"),
        ("raise BrokenPipeError(32, 'pipe')", 3, "Traceback"),
        ("signal.raise_signal(signal.SIGINT)", 128 + signal.SIGINT, "Interrupted."),
        ("signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM, "Interrupted."),
    ],
)
def test_no_failure_exits_as_a_pass_or_a_divergence(statement, code, text):
    done = python("-c", COMMAND.format(statement=statement), "go")
    assert (done.returncode, done.stdout) == (code, "closed\n")
    assert text in done.stderr
