"""When the args set `load_format`, also run with the engine's default loader, to compare the loaded weights."""

from dataclasses import replace

from difftest.case import Setup
from difftest.judge import Evidence
from difftest.runner.extra.base import ExtraRun
from difftest.trace.capture import Capture, Launch

_LOADER_ARGUMENTS = ("load_format", "model_loader_extra_config")


def applies(setup: Setup) -> bool:
    return bool(setup.args.get("load_format", "auto") != "auto")


def without_loader_args(launch: Launch) -> Launch:
    return replace(launch, args={name: value for name, value in launch.args.items() if name not in _LOADER_ARGUMENTS})


class DefaultLoaderRun(ExtraRun):
    def before(self, launch: Launch) -> Launch:
        launch = replace(launch, inventory=True)
        with self.start(without_loader_args(launch), "default-loader") as engine:
            self._capture = engine.capture(self.reference.plan_file)
        self.proves_dtype = engine.crash is None
        return replace(launch, default_loader_root=str(self._capture.root))

    def after(self, evidence: Evidence, capture: Capture) -> None:
        evidence.inventories, evidence.usual_inventories = capture.inventories(), self._capture.inventories()
        evidence.usual_loaded = self._capture.loaded()
