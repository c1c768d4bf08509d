"""Write the checkpoints, patches and case files that the runs need."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import yaml
from safetensors.numpy import load_file, save_file

from benchmarks.detection import tokenizers
from benchmarks.detection.clean import TRAINED, Clean
from benchmarks.detection.faults import ENGINES, LORA_KEYS, MODELS, PARALLEL_ARGS, SPECULATIVE_ARGS, Fault
from difftest.case import Case, load_case
from difftest.checkpoint import tiny
from difftest.findings import Stage
from difftest.trace.task import Task

_ROOT = Path(__file__).parents[2]


class Workspace:
    def __init__(self, folder: Path, effort: str = "standard") -> None:
        self._folder, self._effort = folder.absolute(), effort

    def planted(self, model: str, dtype: str, faults: Sequence[Fault]) -> Case:
        """Return a case with default inputs and one setup per fault and engine, named ``FAULT-ENGINE``.

        The setups share one reference.
        """
        checkpoint = self._tiny(model, MODELS[model])
        setups = {
            f"{fault.name}-{engine}": {"engine": engine, **self._planting(fault, engine, checkpoint)}
            for fault in faults
            for engine in fault.engines
        }
        name, keys = (f"{model}-lora-{lora}", LORA_KEYS[lora]) if (lora := faults[0].lora) else (model, {})
        name, keys = (
            (f"{name}-reload", keys | {"reload": {"seed": 1}}) if faults[0].source == "reload" else (name, keys)
        )
        return self._case(
            f"planted-{name.replace(':', '-')}-{dtype}", model=str(checkpoint), dtype=dtype, engines=setups, **keys
        )

    def clean(self, run: Clean) -> Case:
        model = TRAINED.get(run.family) or str(self._reseeded(self._tiny(run.family, run.config), run.seed))
        name = f"{run.family}-{run.label}-{run.dtype}"
        return self._case(name, model=model, dtype=run.dtype, engines=[*ENGINES], **run.keys)

    def _planting(self, fault: Fault, engine: str, checkpoint: Path) -> dict[str, Any]:
        if fault.lora:
            patch = self._patch(fault.name, f"from {__package__}.planted.lora import {fault.name} as apply")
            head = (fault.lora, engine) == ("head", "vllm")
            return patch | ({"args": {"enable_lora_embedding_modules": True}} if head else {})
        if fault.source and fault.stage is Stage.PROCESSOR:
            return self._before_start(fault.name, fault.source, f"{fault.name}()")
        if fault.source:
            return self._patch(fault.name, f"from {__package__}.planted.{fault.source} import {fault.name} as apply")
        if fault.parallel:
            patch = self._patch(fault.name, f"from {__package__}.planted.parallel import {fault.name} as apply")
            return {**patch, "args": PARALLEL_ARGS[fault.parallel][engine]}
        if fault.speculative:
            patch = self._patch(fault.name, f"from {__package__}.planted.speculation import {fault.name} as apply")
            return {**patch, "args": SPECULATIVE_ARGS[fault.speculative][engine]}
        if fault.args:
            return self._unseen(fault, engine, fault.args[engine])
        if fault.stage is Stage.PROCESSOR:
            folder = self._path("tokenizers", fault.name)
            shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
            getattr(tokenizers, fault.name)(folder)
            return self._unseen(fault, engine, {tokenizers.ARGUMENT[engine]: str(folder)})
        return self._patch(fault.name, f"from {__package__}.planted.{fault.stage} import {fault.name} as apply")

    def _unseen(self, fault: Fault, engine: str, args: dict[str, Any]) -> dict[str, Any]:
        return self._before_start(f"{fault.name}-{engine}", "arguments", f"add_unseen({engine!r}, {args!r})")

    def _before_start(self, name: str, module: str, call: str) -> dict[str, Any]:
        imported = f"from {__package__}.planted import {module}"
        return self._patch(name, imported, f"def before_start(): {module}.{call}", "def apply(model): pass")

    def _patch(self, name: str, *lines: str) -> dict[str, Any]:
        # A patch runs as a standalone file, in an interpreter that does not have this package on its path.
        path = self._path("patches", f"{name}.py")
        path.write_text("\n".join(["import sys", f"sys.path.append({str(_ROOT)!r})", *lines, ""]), encoding="utf-8")
        return {"patch": f"{path}:apply"}

    def _case(self, name: str, **keys: Any) -> Case:
        path, keys = self._path("cases", f"{name}.yaml"), {"effort": self._effort, **keys}
        path.write_text(yaml.safe_dump(json.loads(json.dumps(keys)), sort_keys=False), encoding="utf-8")  # no aliases
        return load_case(path)

    def _tiny(self, family: str, config: dict[str, Any]) -> Path:
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:8]
        family, _, task = family.partition(":")
        folder = self._path("checkpoints", f"{family}-{task}{digest}")
        if not folder.exists():
            unfinished = folder.with_suffix(".partial")
            tiny.build(family, config, unfinished, cast(Task, task or "generate"))
            unfinished.rename(folder)
        return folder

    def _reseeded(self, checkpoint: Path, seed: int) -> Path:
        """Shuffle each tensor, to get new weights from the same distribution. The tiny builder has only one seed."""
        if not seed:
            return checkpoint
        folder = shutil.copytree(checkpoint, f"{checkpoint}-seed{seed}", dirs_exist_ok=True)
        path, rng = Path(folder, "model.safetensors"), np.random.default_rng(seed)
        tensors = {
            name: rng.permutation(values.ravel()).reshape(values.shape) if values.dtype.kind == "f" else values
            for name, values in sorted(load_file(path).items())
        }
        save_file(tensors, path, metadata={"format": "pt"})
        return path.parent

    def _path(self, kind: str, name: str) -> Path:
        (self._folder / kind).mkdir(parents=True, exist_ok=True)
        return self._folder / kind / name
