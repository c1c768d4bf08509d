"""Replay one capture in a fresh process, and print what that took as JSON: ``streamed_replay.py FOLDER ROOT [alone]``.

FOLDER has the reference's plan, and ROOT the capture. With ``alone``, the inputs run one after another. The script
imports nothing from `benchmarks`, so that PYTHONPATH can point it at another checkout of difftest.
"""

from __future__ import annotations

import hashlib
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any


def main(folder: str, root: str, *flags: str) -> None:
    if "alone" in flags:
        sys.modules["greenlet"] = None  # type: ignore[assignment]
    from difftest.observe.wrapping import wrap
    from difftest.reference import jobs
    from difftest.reference.disk import File

    counts: Counter[str] = Counter()
    checkpoint = Path(json.loads(Path(folder, "plan-request.json").read_bytes())["checkpoint"])

    def fill(original: Any, file: File, buffer: memoryview, offset: int) -> None:
        counts["checkpoint" if Path(file.name).parent == checkpoint else "other"] += len(buffer)
        original(file, buffer, offset)

    wrap(File, "fill", fill)
    for dtype in {"float32", json.loads(Path(folder, "plan.json").read_bytes())["dtype"]}:
        jobs.reference_in(folder).model(dtype).register_forward_pre_hook(lambda *_: counts.update(calls=1))
    jobs.measure(folder, str(Path(folder, "plan.json")), root, "run", [])
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    digest = hashlib.sha256(Path(root, "run", "replay.json").read_bytes()).hexdigest()
    print(json.dumps({"checkpoint": 0, **counts, "peak": peak, "replay": digest}))


if __name__ == "__main__":
    main(*sys.argv[1:])
