"""Check that pickled weights are all there and complete."""

from __future__ import annotations

import zipfile
from pathlib import Path

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import PICKLE, PICKLE_INDEX, pickle_names, weight_map
from difftest.checkpoint.safetensors_file import LFS_POINTER, DamagedFile
from difftest.errors import stop_if_exhausted
from difftest.findings import Code

_ZIP = b"PK\x03\x04"
_BARE_PICKLE = b"\x80"
_SKIPPED_BY_ENGINES = ("training_args.bin", "optimizer.bin")
_NOT_TORCH = "is not a file that torch.save wrote"


def check_pickles(contents: Contents, result: CheckResult) -> dict[str, DamagedFile]:
    """Report missing and competing files, and return the damaged ones."""
    result.gap("The weights are pickled .bin files, which have no headers, so no tensor was checked.")
    # A hub checkpoint's pickles and their index have not been downloaded.
    present = [name for name in pickle_names(contents.files) if (contents.folder / name).is_file()]
    indexed = sorted(set(weight_map(contents.folder, PICKLE_INDEX).values()))
    read = [PICKLE] if PICKLE in present else indexed
    result.checked += len(present)
    if absent := [name for name in read if name not in contents.files]:
        message = f"{PICKLE_INDEX} names {wording.count(len(absent), 'file')} that the checkpoint lacks"
        advice = "Download or upload what is missing."
        result.error(Code.MISSING_SHARD, f"{message}: {wording.some(absent)}.", advice, file=absent[0])
    elif not read and present:
        result.error(
            Code.MISSING_INDEX,
            f"The weights are in {wording.some(present)}, but there is no usable {PICKLE_INDEX}.",
            f"transformers finds them only through that index, or in {PICKLE}.",
            file=PICKLE_INDEX,
        )
    elif read and (others := [name for name in _read_by_engines(contents.files) if name not in read]):
        # A file under another name need not hold the model's weights.
        (result.error if any(name in present for name in others) else result.warning)(
            Code.COMPETING_WEIGHTS,
            f"transformers reads {wording.some(read)}. vLLM and SGLang also read {wording.some(others)}.",
            "Move the files that are out of date to another folder.",
            file=others[0],
        )
    return {name: damage for name in present if (damage := _damage(contents.folder / name))}


def _read_by_engines(names: list[str]) -> list[str]:
    return [
        name for name in names if name.endswith(".bin") and "/" not in name and not name.endswith(_SKIPPED_BY_ENGINES)
    ]


def _damage(path: Path) -> DamagedFile | None:
    try:
        with path.open("rb") as file:
            lead = file.read(len(LFS_POINTER))
            complete = zipfile.is_zipfile(file)  # an archive ends with its directory
    except OSError as error:
        stop_if_exhausted(error)
        return DamagedFile(Code.UNREADABLE_FILE, f"cannot be read: {error.strerror}")
    if lead == LFS_POINTER:
        return DamagedFile(Code.LFS_POINTER, "is a Git LFS pointer, not the weights")
    if len(lead) < len(LFS_POINTER) or (lead.startswith(_ZIP) and not complete):
        return DamagedFile(Code.TRUNCATED_FILE, f"is cut short, at {path.stat().st_size:,} bytes")
    if lead.startswith(_ZIP):
        return None
    return _bare_damage(path) if lead.startswith(_BARE_PICKLE) else DamagedFile(Code.DAMAGED_FILE, _NOT_TORCH)


def _bare_damage(path: Path) -> DamagedFile | None:
    """Check the format from before torch 1.6, which has no directory, by loading it onto the meta device."""
    import torch

    try:
        torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:  # a file that stops early raises one of several types
        stop_if_exhausted(error)
        if isinstance(error, EOFError) or "EOF" in str(error):
            return DamagedFile(Code.TRUNCATED_FILE, f"is cut short, at {path.stat().st_size:,} bytes")
        return DamagedFile(Code.DAMAGED_FILE, "cannot be loaded by torch as weights")
    return None
