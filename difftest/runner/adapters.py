"""Find, build and check a case's LoRA adapters, for the reference and the engines to load."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from difftest.case import Case
from difftest.case.model import Lora
from difftest.checkpoint.files import NamesAnAdapter, fetch
from difftest.checkpoint.lora import files
from difftest.errors import CouldNotTest
from difftest.findings import Finding, Gap
from difftest.trace import records
from difftest.trace.lora import LoraAdapter

_JOBS = "difftest.reference.lora"


class CaseAdapters:
    """The adapters of one case. The results of their checks are in `findings`, `gaps` and `checked`."""

    def __init__(self, case: Case) -> None:
        self.folders: dict[str, Path] = {}
        """Adapter -> its local or downloaded folder. Tiny adapters are not listed."""
        self.findings: list[Finding] = []
        self.gaps: list[Gap] = []
        self.checked = 0
        self._case, self._adapters = case, list(case.lora)

    def fetch_base(self, model: str, revision: str | None, *, layers: int | None) -> Path:
        """Return the folder of the case's model. If that is an adapter on the hub, add it, and return its base's."""
        try:
            return fetch(model, revision, layers=layers)
        except NamesAnAdapter:
            folder, name = files.fetch(model, revision), model.rpartition("/")[2]
            self._adapters = [Lora(name=name, path=model), *(other for other in self._case.lora if other.name != name)]
            self.folders[name] = folder
            return fetch(*files.base_of(folder), layers=layers)

    def locate(self) -> None:
        for adapter in self._adapters:
            if adapter.path is not None and adapter.name not in self.folders:
                self.folders[adapter.name] = files.fetch(adapter.path)

    def prepare(self, call: Callable[..., Any], checkpoint: Path, scratch: Path) -> list[LoraAdapter]:
        """Build, cut and check each adapter. Raise `CouldNotTest` if one is faulty, or of a kind that is not judged.

        `call` runs a job in the reference's interpreter.
        """
        case, found = self._case, []
        files.refuse_mixed(checkpoint)
        if self._adapters and case.reference.engine != "hf":
            raise CouldNotTest(
                f'An adapter is compared with peft, not with {case.reference.engine}. Remove "reference".'
            )
        base = {"base": checkpoint, "trust_remote_code": case.trust_remote_code}
        for index, adapter in enumerate(self._adapters):
            folder, out = self.folders.get(adapter.name), scratch / f"lora-{index}"
            if folder is None:
                keys = dict(adapter.tiny or {})
                call(f"{_JOBS}:build", seed=keys.pop("seed", index), keys=keys, out=(folder := out), **base)
            elif case.layers is not None:
                folder = Path(call(f"{_JOBS}:first_layers", folder=folder, layers=case.layers, out=out))
            self._note(adapter.name, call(f"{_JOBS}:check", folder=folder, **base))
            found.append(LoraAdapter(name=adapter.name, folder=str(folder)))
        return found

    def _note(self, name: str, result: dict[str, Any]) -> None:
        findings, gaps = records.build(list[Finding], result["findings"]), records.build(list[Gap], result["gaps"])
        if not result["checked"]:
            raise CouldNotTest(f'difftest cannot judge adapter "{name}". {gaps[-1].reason}')
        self.findings += [replace(finding, message=f'Adapter "{name}": {finding.message}') for finding in findings]
        self.gaps += gaps
        self.checked += result["checked"]
        if any(finding.severity == "error" for finding in findings):
            raise CouldNotTest(f'The files of adapter "{name}" are faulty, so no engine was started.')
