"""The flags of `run` that Typer does not handle by itself."""

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from difftest.cli.app import app


@pytest.mark.parametrize(
    ("line", "target", "globs"),
    [
        ("./model --keep-tensors", "./model", [""]),
        ("--keep-tensors ./model", "./model", [""]),
        ("--keep-tensors case.yaml", "case.yaml", [""]),
        ("./model --keep-tensors --served", "./model", [""]),
        ("--keep-tensors *.mlp --keep-tensors lm_head gpt2", "gpt2", ["*.mlp", "lm_head"]),
    ],
)
def test_the_glob_of_keep_tensors_may_be_left_out(line, target, globs):
    given = get_command(app).commands["run"].make_context("run", line.split()).params
    assert ([*given["targets"]], [*given["keep_tensors"]]) == ([target], globs)


@pytest.mark.parametrize("flag", ["--watch", "--keep-tensors"])
def test_ray_is_refused(flag):
    ended = CliRunner().invoke(app, ["run", "./model", flag, "--ray", "auto"])
    assert str(ended.exception) == f"{flag} works only on this machine. Remove it, or --ray."


def test_a_prompt_may_look_like_the_flag():
    given = get_command(app).commands["run"].make_context("run", ["gpt2", "--prompt", "--keep-tensors"]).params
    assert [*given["prompts"]] == ["--keep-tensors"]
