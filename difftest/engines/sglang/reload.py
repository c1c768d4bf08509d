"""Live weight updates and sleep in SGLang: the arguments, the calls, and the hooks in each scheduler."""

from __future__ import annotations

import importlib.util
from typing import Any

from difftest.cpu import on_cpu_route
from difftest.engines.reload import Updater
from difftest.errors import CouldNotTest
from difftest.observe import crash
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch

_SLEEP, _ALLOCATOR = "enable_memory_saver", "torch_memory_saver"


def arguments(launch: Launch) -> dict[str, Any]:
    wanted = launch.reload is not None and not on_cpu_route()
    return {_SLEEP: True} if wanted and importlib.util.find_spec(_ALLOCATOR) else {}


class SglangUpdater(Updater):
    def __init__(self, engine: Any, launch: Launch) -> None:
        self._engine, self._launch = engine, launch

    def update(self, folder: str) -> None:
        done, message, *_ = self._engine.update_weights_from_disk(folder)  # it flushes the caches itself
        if not done:  # if the loader raised, its scheduler has recorded that crash, which takes precedence
            raise CouldNotTest(f"SGLang refuses to update this model's weights: {message}")

    def cannot_sleep(self) -> str | None:
        enabled = self._launch.args.get(_SLEEP, on_cpu_route() or bool(arguments(self._launch)))
        return None if enabled else f'"{_SLEEP}" is off, or SGLang\'s interpreter has no {_ALLOCATOR}.'

    def sleep_and_update(self, folder: str) -> None:
        self._engine.release_memory_occupation()
        self._engine.resume_memory_occupation(["weights"])
        self.update(folder)
        self._engine.resume_memory_occupation()


def install(probe: Any) -> None:
    """Report the scheduler's updates to the probe. Call this after the first load."""
    from difftest.observe.reload import updating

    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        with updating(probe):
            return original(*args, **kwargs)

    if probe.launch.reload is None:
        return
    with private_api("a weight update", "sglang"):  # SGLang returns only the text of the loader's exception
        from sglang.srt.model_loader.loader import DefaultModelLoader

        wrap(DefaultModelLoader, "load_weights_and_postprocess", load)
        if hasattr(DefaultModelLoader, "restore_weights_before_loading"):
            wrap(DefaultModelLoader, "restore_weights_before_loading", crash.reporting)
        if on_cpu_route():
            importlib.import_module(f"{__package__}.cpu.sleep").install(probe.model)
