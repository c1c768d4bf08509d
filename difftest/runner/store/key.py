"""The name that one engine's trace of one case is stored under."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from weakref import WeakKeyDictionary

import difftest
from difftest import registry
from difftest.case import Case, Setup
from difftest.runner.options import RunOptions
from difftest.runner.reference_client import ReferenceClient, shortest_context
from difftest.runner.resources import Resources, threads
from difftest.runner.store import checkpoint, machine, named, source
from difftest.runner.store.fingerprint import Fingerprint

_IMPORTED = time.time_ns()
_NOT_IN_A_TRACE = {"name", "source", "dtypes", "engines", "reference", "expect", "tolerance", "requires", "tags"}
"""Of a case's keys. Some count in another way, and the judge applies the rest afresh. A new key counts by default."""
_SYSTEM = ("/proc/", "/sys/", "/dev/")


@dataclass(frozen=True)
class Key:
    covered: Fingerprint
    made: int
    """In nanoseconds."""

    @property
    def digest(self) -> str:
        return self.covered.digest


class Keys:
    """Looks at code before a worker imports it, and at a checkpoint before the reference loads it: they keep that."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._sources: dict[tuple[object, ...], Fingerprint] = {}
        self._shared: WeakKeyDictionary[ReferenceClient, Key] = WeakKeyDictionary()

    def of(self, reference: ReferenceClient, setups: Iterable[Setup], options: RunOptions) -> list[Key]:
        """One for each set-up. The reference has located its checkpoints."""
        if reference not in self._shared:
            self._shared[reference] = self._of_case(reference, options)
        shared = self._shared[reference]
        return [Key(self._setup(setup, reference.case, shared.covered), shared.made) for setup in setups]

    @cached_property
    def _own_code(self) -> Fingerprint:
        found = Fingerprint()
        found.add_folder(Path(difftest.__file__).parent)
        if found.changed_since(_IMPORTED):
            found.blind = "difftest's own code has changed since it was imported"
        return found

    def _of_case(self, reference: ReferenceClient, options: RunOptions) -> Key:
        made, case, found = time.time_ns(), reference.case, Fingerprint()
        found.include(self._own_code)
        found.add(case.model_dump(exclude=_NOT_IN_A_TRACE), reference.asked_dtype, shortest_context(case))
        found.add(replace(options, install=False, require_gpu=False, reuse=False))  # a new option counts by default
        found.include(self._setup(reference.setup, case))
        if case.reference is not reference.setup:
            found.include(self._setup(case.reference, case))
        for folder in reference.folders.values():
            found.include(checkpoint.fingerprint(folder, with_code=case.trust_remote_code))
        for file in (file for given in case.inputs or () for file in given.files):
            found.add_file(file)
        return Key(found, made)

    def _setup(self, setup: Setup, case: Case, *shared: Fingerprint) -> Fingerprint:
        found, python = Fingerprint(), self._resources.python(setup)
        where = (python, setup.engine, *(item for item in sorted(setup.env.items()) if item[0].startswith("PYTHON")))
        if where not in self._sources:
            package = registry.spec(setup.engine).distribution.replace("-", "_")
            self._sources[where] = source.fingerprint(python, setup.env, package)
        found.add(setup.model_dump(exclude={"name"}), threads(setup), threads(setup, case.parallel.ranks))
        found.include(*shared, self._sources[where], machine.fingerprint(setup.env), named.fingerprint(setup))
        return found


def of_reads(paths: Iterable[str]) -> Fingerprint:
    """What `engines.reads` noted once a patch had been loaded. It is known only after the run."""
    found = Fingerprint()
    for path in (path for path in paths if not path.startswith(_SYSTEM)):
        (found.add_listing if path.endswith("/") else found.add_file)(path)
        if path.endswith("config.json"):  # transformers loads the weights beside it where Python does not see
            for weights in sorted(Path(path).parent.glob("*.safetensors")):
                found.add_file(weights)
    return found
