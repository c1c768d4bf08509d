"""Resolve launches on stand-in cards: ``python -m card.resolve ENGINE ADAPTER FOLDER CARD...``."""

import dataclasses
import gc
import importlib
import json
import os
import pkgutil
import sys
import traceback
from pathlib import Path

from card import Resolved
from difftest.engines.workarounds import take_reported
from difftest.observe import crash
from difftest.trace import records
from difftest.trace.capture import Launch
from difftest.worker.environment import OFFLINE


def resolve(adapter, launch):
    before, found = dict(os.environ), {}
    try:
        adapter(launch)
    except Resolved as resolved:
        found["settings"] = resolved.args[0]
    except Exception as error:
        traceback.print_exc()
        found["crash"] = dataclasses.asdict(crash.describe(error))
    os.environ.clear()
    os.environ.update(before)
    return found | dataclasses.asdict(take_reported())


def main(engine, adapter_path, folder, *cards):
    adapter = pkgutil.resolve_name(adapter_path)
    os.environ.update(OFFLINE | adapter.environment(gpu=True, fork=False), HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    launches = records.build(dict[str, Launch], json.loads(Path(folder, "launches.json").read_text()))
    gc.disable()
    # The engines ask for the card as they are imported. These libraries do not, so the cards share their import.
    for library in ("torch._dynamo", "torchvision", "transformers.modeling_utils", "transformers.processing_utils"):
        importlib.import_module(library)
    for card in cards:
        if os.fork() == 0:
            importlib.import_module(f"card.{engine}_start").install(card)
            found = {name: resolve(adapter, launch) for name, launch in launches.items()}
            Path(folder, f"{card}.json").write_text(json.dumps(found, default=str))
            os._exit(0)
        if os.wait()[1]:
            os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
