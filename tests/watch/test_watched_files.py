"""What counts as a change, and which changes a worker survives."""

import os
import py_compile
import subprocess
import sys
import time

import pytest

from difftest.runner.store.fingerprint import walk
from difftest.watch.files import Change, Files
from difftest.watch.stale import outdates_worker, remove_bytecode

LATER = 1 << 62


@pytest.fixture
def watched(tmp_path):
    (tmp_path / "model.py").write_text("a = 1")
    time.sleep(0.02)  # the file system's clock must tick before the next write
    files = Files(lambda path: False)
    files.add_listing("code", lambda: walk(str(tmp_path), lambda folder: True), LATER)
    return files


def test_an_edit_that_was_undone_is_a_change_until_it_is_accepted(watched, tmp_path):
    file = tmp_path / "model.py"
    before = file.stat()
    file.write_text("a = 2")
    file.write_text("a = 1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert watched.changes() == watched.changes(accept=True) == [Change(str(file), edited=True)]
    assert watched.changes() == []


def test_new_and_removed_files_count_and_an_editors_own_do_not(watched, tmp_path):
    for name in (".model.py.swp", "model.py~", "#model.py#"):
        (tmp_path / name).touch()
    assert watched.changes() == []
    (tmp_path / "model.py").rename(tmp_path / "other.py")
    assert watched.changes() == [Change(str(tmp_path / name), edited=False) for name in ("model.py", "other.py")]


def test_a_file_that_is_first_seen_after_the_run_counts_if_it_changed_during_it(tmp_path):
    started, files = time.time_ns(), Files(lambda path: False)
    (tmp_path / "helper.py").touch()
    files.add([tmp_path / "helper.py", tmp_path / "absent.py", __file__], started)
    assert [change.path for change in files.changes()] == [str(tmp_path / "helper.py")]


@pytest.mark.parametrize(
    ("change", "imported", "restarts"),
    [
        (Change("qwen3.py", edited=True), {"layer.py"}, False),
        (Change("layer.py", edited=True), {"layer.py"}, True),
        (Change("new_model.py", edited=False), {"layer.py"}, True),
        (Change("_C.so", edited=True), {"layer.py"}, True),
        (Change("qwen3.py", edited=True), None, True),
    ],
)
def test_a_worker_survives_only_an_edit_to_a_module_that_it_never_opened(change, imported, restarts):
    assert outdates_worker([change], imported) is restarts


def test_an_edit_of_the_same_size_in_the_same_second_is_not_hidden_by_bytecode(tmp_path):
    def imported():
        return subprocess.check_output([sys.executable, "-Bc", "import model; print(model.a)"], cwd=tmp_path, text=True)

    file = tmp_path / "model.py"
    file.write_text("a = 1")
    py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = file.stat()
    file.write_text("a = 2")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert imported() == "1\n"
    remove_bytecode(file)
    assert imported() == "2\n"
