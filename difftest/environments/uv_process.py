"""Run uv: log its output, report its steps as progress, and quote its error message if it fails."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import uv

from difftest.environments.packages import without_credentials
from difftest.environments.uv_settings import hub_offline, index_arguments, uv_environment
from difftest.errors import CouldNotTest

# uv reads settings from any project in or above its working directory, so it runs in the root directory.
_NO_PROJECT = Path(os.sep)
_STEP = re.compile(r"\s*(Resolved|Downloading|Downloaded|Building|Built|Prepared|Installed|Bytecode compiled) ")
_FAILURE = re.compile(r"\s*(error\b|\N{MULTIPLICATION SIGN})")
_REASON_LINES = 24


class Uv:
    def __init__(self, subject: str, log: Path, progress: Callable[[str], None]) -> None:
        self._subject = subject
        self._log = log
        self._progress = progress
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("")

    def run(self, *arguments: str) -> str:
        """Run uv and return its standard output."""
        stderr_lines = []
        if arguments[0] == "pip":
            arguments = (*arguments, *index_arguments())
        with self._log.open("a", buffering=1, encoding="utf-8") as log, tempfile.TemporaryFile() as output:
            log.write(f"$ uv {shlex.join(arguments)}\n")
            with subprocess.Popen(
                [_executable(), "--color=never", *arguments],
                cwd=_NO_PROJECT,
                env=uv_environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            ) as process:
                try:
                    for line in map(without_credentials, process.stderr or ()):
                        log.write(line)
                        stderr_lines.append(line.rstrip())
                        self._show(line)
                    process.wait()
                finally:
                    process.kill()
            if process.returncode:
                raise self._failure(stderr_lines, process.returncode)
            output.seek(0)
            return output.read().decode(errors="replace")

    def _show(self, line: str) -> None:
        if _STEP.match(line):
            # uv prints nothing while it compiles byte-code, which is its longest step.
            next_step = "; compiling byte-code" if line.startswith("Installed") else ""
            self._progress(f"{self._subject}: {line.strip()}{next_step}")

    def _failure(self, stderr_lines: list[str], code: int) -> CouldNotTest:
        start = next((index for index, line in enumerate(stderr_lines) if _FAILURE.match(line)), None)
        reason = [f"uv ended with status {code}."] if start is None else [line for line in stderr_lines[start:] if line]
        if len(reason) > _REASON_LINES:
            reason = [*reason[: _REASON_LINES // 2], "...", *reason[-_REASON_LINES // 2 :]]
        lines = [f"Could not install {self._subject}:", *(f"  {line}" for line in reason)]
        if hub_offline():
            lines.append("HF_HUB_OFFLINE is set, so uv ran offline too. Unset it to let uv download.")
        return CouldNotTest("\n".join([*lines, f"Log: {self._log}"]))


def uv_cache_dir() -> Path | None:
    command = [_executable(), "--color=never", "cache", "dir"]
    answer = subprocess.run(command, cwd=_NO_PROJECT, env=uv_environment(), capture_output=True, check=False)
    return None if answer.returncode else _NO_PROJECT / os.fsdecode(answer.stdout.strip())


def _executable() -> str:
    try:
        return uv.find_uv_bin()
    except FileNotFoundError as error:
        if found := shutil.which("uv"):
            return str(Path(found).absolute())
        raise CouldNotTest('The uv program is missing. Run "pip install --force-reinstall uv".') from error
