"""Compute the key under which one engine's trace of one case is stored."""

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
from difftest.case.speculation import most_draft_tokens
from difftest.runner.options import RunOptions
from difftest.runner.reference_client import ReferenceClient, shortest_context
from difftest.runner.resources import Resources, threads
from difftest.runner.store import checkpoint, machine, named, source
from difftest.runner.store.fingerprint import Fingerprint

_IMPORTED = time.time_ns()
_NOT_IN_A_TRACE = {"name", "source", "dtypes", "engines", "reference", "expect", "tolerance", "requires", "tags"}
_NOT_IN_A_TRACE |= {"input_notes"}
"""Case keys left out of the digest: they are added separately or only affect judging. New keys are included."""
_SYSTEM = ("/proc/", "/sys/", "/dev/")


@dataclass(frozen=True)
class Key:
    covered: Fingerprint
    made: int
    """When the key was computed, in nanoseconds since the epoch."""

    @property
    def digest(self) -> str:
        return self.covered.digest


class Keys:
    """A factory of keys, which caches their shared parts.

    Code is fingerprinted before a worker imports it, and a checkpoint before the reference loads it, because those
    processes keep using the version that they loaded.
    """

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._sources: dict[tuple[object, ...], Fingerprint] = {}
        self._shared: WeakKeyDictionary[ReferenceClient, Key] = WeakKeyDictionary()

    def of(self, reference: ReferenceClient, setups: Iterable[Setup], options: RunOptions) -> list[Key]:
        """Return one key per setup. `reference.locate` must have been called."""
        if reference not in self._shared:
            self._shared[reference] = self._case_key(reference, options)
        shared = self._shared[reference]
        return [Key(self._setup_fingerprint(setup, reference.case, shared.covered), shared.made) for setup in setups]

    @cached_property
    def _own_code(self) -> Fingerprint:
        found = Fingerprint()
        found.add_folder(Path(difftest.__file__).parent)
        if found.changed_since(_IMPORTED):
            found.incomplete = "difftest's own code has changed since it was imported"
        return found

    def _case_key(self, reference: ReferenceClient, options: RunOptions) -> Key:
        made, case, found = time.time_ns(), reference.case, Fingerprint()
        found.include(self._own_code)
        found.add(case.model_dump(exclude=_NOT_IN_A_TRACE), reference.asked_dtype, shortest_context(case))
        found.add(case.captured_copies)
        found.add(most_draft_tokens(case))
        found.add(replace(options, install=False, require_gpu=False, reuse=False))  # new options are included
        found.include(self._setup_fingerprint(reference.setup, case))
        if case.reference is not reference.setup:
            found.include(self._setup_fingerprint(case.reference, case))
        for folder in reference.folders.values():
            found.include(checkpoint.fingerprint(folder, with_code=case.trust_remote_code))
        for folder in reference.adapters.folders.values():
            found.add_folder(folder, lambda inner: False)  # a trainer keeps earlier checkpoints in there
        for file in (file for given in case.inputs or () for file in given.files):
            found.add_file(file)
        return Key(found, made)

    def _setup_fingerprint(self, setup: Setup, case: Case, *shared: Fingerprint) -> Fingerprint:
        found, python = Fingerprint(), self._resources.python(setup)
        where = (python, setup.engine, *(item for item in sorted(setup.env.items()) if item[0].startswith("PYTHON")))
        if where not in self._sources:
            package = registry.spec(setup.engine).distribution.replace("-", "_")
            self._sources[where] = source.fingerprint(python, setup.env, package)
        found.add(setup.model_dump(exclude={"name"}), threads(setup), threads(setup, case.parallel_of(setup).ranks))
        found.include(*shared, self._sources[where], machine.fingerprint(setup.env), named.fingerprint(setup))
        return found


def fingerprint_reads(paths: Iterable[str]) -> Fingerprint:
    """Fingerprint the paths that `observe.reads` recorded after a patch loaded. They are known only after the run."""
    found = Fingerprint()
    for path in (path for path in paths if not path.startswith(_SYSTEM)):
        (found.add_listing if path.endswith("/") else found.add_file)(path)
        if path.endswith("config.json"):  # transformers opens the weights beside it in native code, unrecorded
            for weights in sorted(Path(path).parent.glob("*.safetensors")):
                found.add_file(weights)
    return found
