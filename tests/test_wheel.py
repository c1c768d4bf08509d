import subprocess
import zipfile
from pathlib import Path

import pytest
import uv

pytestmark = pytest.mark.slow  # the build downloads its backend

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    """Pins and templates are read at run time, and an editable install would hide their absence."""
    subprocess.run([uv.find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = (path for path in (ROOT / "difftest").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert {path.relative_to(ROOT).as_posix() for path in files} <= set(zipfile.ZipFile(wheel).namelist())
