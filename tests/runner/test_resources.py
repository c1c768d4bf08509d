import sys
from pathlib import Path

import pytest

from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.runner import Runner


@pytest.fixture
def closed_resources(tmp_path):
    with Runner(tmp_path) as runner:
        return runner.resources


def test_no_worker_starts_once_the_runner_is_closed(closed_resources):
    with closed_resources.workers.cancelling():
        pass
    with pytest.raises(CouldNotTest, match="was stopped"):
        closed_resources.workers.get(Path(sys.executable), Setup(name="hf", engine="hf"))


def test_no_two_runs_share_a_log(closed_resources):
    runs = [f"{'long' * 40}-float32", f"{'long' * 40}-bfloat16", "a b-float32", "a_b-float32"]
    folders = [closed_resources.log(run, "hf").parent.name for run in runs]
    assert (len(set(folders)), folders[-1]) == (4, "a_b-float32")
