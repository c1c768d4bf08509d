import sys
from pathlib import Path

import pytest

from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.runner import Runner


@pytest.fixture
def closed_bench(tmp_path):
    with Runner(tmp_path) as runner:
        return runner.resources


def test_no_worker_starts_once_the_runner_is_closed(closed_bench):
    with closed_bench.workers.cut_off():
        pass
    with pytest.raises(CouldNotTest, match="was stopped"):
        closed_bench.workers.get(Path(sys.executable), Setup(name="hf", engine="hf"))


def test_no_two_runs_share_a_log(closed_bench):
    runs = [f"{'long' * 40}-float32", f"{'long' * 40}-bfloat16", "a b-float32", "a_b-float32"]
    folders = [closed_bench.log(run, "hf").parent.name for run in runs]
    assert (len(set(folders)), folders[-1]) == (4, "a_b-float32")
