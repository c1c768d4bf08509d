"""However a patch reads a file, a change to that file invalidates the trace."""

import importlib.util
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from difftest.observe import reads
from difftest.observe.crash_dump import LOG_VARIABLE
from difftest.runner.store.key import fingerprint_reads

LOAD = """
import runpy, safetensors.numpy
from difftest.observe import reads
reads.note_from_now_on()
runpy.run_path("fix.py", run_name="difftest_patch")
"""
EXTENSION = "safetensors._safetensors_rust"
IMPORT = f"""
from importlib import util
util.module_from_spec(util.spec_from_file_location("{EXTENSION}", "data/extension.so"))
"""


@pytest.mark.parametrize(
    ("patch", "changed"),
    [
        ("import safetensors.numpy; safetensors.numpy.load_file('data/w.safetensors')", "w.safetensors"),
        ("from safetensors import safe_open; safe_open('data/w.safetensors', 'np').keys()", "w.safetensors"),
        ("open('data/config.json').close()", "w.safetensors"),
        ("import glob; glob.glob('data/*.txt')", "new.txt"),
        ("import sys; sys.path.append('data/site-packages'); import other", "site-packages/other.py"),
        ("import ctypes; ctypes.CDLL('data/extension.so')", "extension.so"),
        (IMPORT, "extension.so"),
    ],
    ids=["load_file", "safe_open", "checkpoint", "listing", "another-environment", "library", "extension"],
)
def test_a_change_to_what_a_patch_read_is_seen(tmp_path, patch, changed):
    (data := tmp_path / "data").joinpath("site-packages").mkdir(parents=True)
    for name in ("config.json", "site-packages/other.py"):
        (data / name).write_text("{}")
    save_file({"w": np.ones(2)}, data / "w.safetensors")
    shutil.copy(importlib.util.find_spec(EXTENSION).origin, data / "extension.so")
    (tmp_path / "fix.py").write_text(patch)
    env = os.environ | {LOG_VARIABLE: str(tmp_path / "log")}
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, env=env, check=True)

    noted = sorted(path for path in reads.take(tmp_path / "log") if path.startswith(str(tmp_path)))
    before = fingerprint_reads(noted).digest
    (tmp_path / "report.json").touch()
    assert fingerprint_reads(noted).digest == before
    with (data / changed).open("ab") as file:
        file.write(b" ")
    assert fingerprint_reads(noted).digest != before
