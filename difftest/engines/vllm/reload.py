"""Live weight updates and sleep in vLLM: the arguments, the calls, and the hooks in each worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from difftest.engines.reload import Updater
from difftest.observe import crash
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch

_SLEEP = "enable_sleep_mode"
_DISCARD_WEIGHTS = 2


def arguments(launch: Launch) -> dict[str, Any]:
    if launch.reload is None:
        return {}
    from vllm.platforms import current_platform

    return {_SLEEP: True} if current_platform.is_sleep_mode_available() else {}


class VllmUpdater(Updater):
    def __init__(self, llm: Any, forget_media: Callable[[], None]) -> None:
        self._llm, self._forget_media = llm, forget_media

    def update(self, folder: str) -> None:
        self._reload(folder)
        # vLLM leaves these caches to the caller.
        self._llm.reset_prefix_cache()
        self._llm.reset_mm_cache()
        self._llm.llm_engine.reset_encoder_cache()

    def cannot_sleep(self) -> str | None:
        enabled = self._llm.llm_engine.vllm_config.model_config.enable_sleep_mode
        return None if enabled else f'"{_SLEEP}" is off, or this device has no sleep mode.'

    def sleep_and_update(self, folder: str) -> None:
        self._llm.sleep(level=_DISCARD_WEIGHTS)  # this one clears the caches itself
        self._llm.wake_up(["weights"])
        self._reload(folder)
        self._llm.wake_up(["kv_cache"])

    def _reload(self, folder: str) -> None:
        config = self._llm.llm_engine.vllm_config.model_config
        first = config.model
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
        # The worker renames the model, and here shares its config with the frontend, whose hashes of media have that
        # name. In a process of its own the frontend keeps the name, and so can hit a stale encoder cache.
        config.model = first
        self._forget_media()


def install(probe: Any, worker: Any) -> None:
    """Report the worker's updates to the probe."""
    from difftest.observe.reload import updating

    def reload_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
        with updating(probe):
            return original(*args, **kwargs)

    if probe.launch.reload is not None:
        with private_api("a weight update", "vllm"):  # no public hook sees the tensors
            wrap(worker, "reload_weights", reload_weights)
            for name in ("sleep", "wake_up"):
                wrap(worker, name, crash.reporting)
