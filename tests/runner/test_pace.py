"""A time limit measures lack of progress, and long work gets a bar with an estimate. The clock is the test's."""

import os
from types import SimpleNamespace

import pytest

from difftest.observe import crash_dump, progress
from difftest.runner.process import pace as pace_module
from difftest.runner.process.pace import Pace


class Job:
    def __init__(self, folder):
        self.folder, self.now, self.lines = folder, 0, []
        self.pace = Pace(folder, None, 100, self.lines.append, lambda: self.now)

    def after(self, seconds):
        """Let time pass, and return the seconds that the job has left."""
        self.now += seconds
        for path in self.folder.iterdir():  # the file system's clock is too coarse to tell two writes apart
            if path.stat().st_mtime > 10**6:
                os.utime(path, (self.now, self.now))
        self.pace.look()
        return self.pace.deadline - self.now

    def runs_a_module(self):
        (self.folder / f"{os.getpid()}.json").write_text("{}")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv(crash_dump.LOG_VARIABLE, str(tmp_path / "log"))
    progress.report("an earlier job", 0.5)
    return Job(crash_dump.folder_for(tmp_path / "log"))


def test_each_kind_of_progress_renews_the_limit(job, monkeypatch):
    monkeypatch.setattr(progress, "_last_beat", float("-inf"))
    assert job.after(30) == 70
    for step in (job.runs_a_module, progress.beat, lambda: progress.report("replaying", 0.1)):
        step()
        assert job.after(30) == 100
        assert job.after(40) == 60
    assert job.after(61) < 0


def test_computing_the_same_positions_again_is_no_progress(job):
    positions, left = progress.Positions(total=100), []
    for ends in ([("a", 8), ("b", 4)], [("a", 4)], [("a", 8), ("b", 4)], [("a", 4), ("b", 5)]):
        positions.step(ends)
        job.runs_a_module()
        left.append(job.after(30))
    assert left == [100, 70, 40, 100]
    assert job.lines[-1].startswith("running [##..................] 13%")


@pytest.mark.parametrize(
    ("name", "cpu_seconds", "megabytes", "left"),
    [("python", 30, 1, 10), ("ptxas", 30, 0, 100), ("ptxas", 0, 0, 40), ("python", 0, 20, 100)],
)
def test_compiling_and_loading_are_progress_and_spinning_is_not(job, monkeypatch, name, cpu_seconds, megabytes, left):
    process = SimpleNamespace(
        pid=1,
        name=lambda: name,
        cpu_times=lambda: (cpu_seconds * job.now / 30, 0),
        io_counters=lambda: SimpleNamespace(read_bytes=megabytes * 10**6 * job.now / 30),
    )
    monkeypatch.setattr(pace_module, "_family", lambda pid: [process])
    assert [job.after(30) for _ in range(3)][-1] == left


def test_long_work_shows_few_lines_with_an_estimate_and_short_work_none(job):
    for doing, seconds in (("screening", 9), ("replaying", 600)):
        for second in range(seconds):
            progress.report(doing, second / seconds)
            job.after(1)
    assert job.lines[0] == "replaying [....................] 1%, about 10 min left"
    assert "replaying [##########..........] 50%, about 5 min left" in job.lines
    assert job.lines[-1] == "replaying [###################.] 95%, about 30 s left"
    assert len(job.lines) == 20
