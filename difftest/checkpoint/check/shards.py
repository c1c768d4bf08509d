"""Check that the weight files are complete, and that the index matches them."""

from __future__ import annotations

from collections import defaultdict

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.pickles import check_pickles
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import INDEX, SINGLE, pickle_names
from difftest.checkpoint.safetensors_file import DamagedFile
from difftest.findings import Code
from difftest.folder_kinds import GGUF_ADVICE, what_it_is


def check_shards(context: Context, result: CheckResult) -> None:
    contents = context.contents
    result.checked += len(contents.shards)
    _damage(contents.damage, result)
    if INDEX in contents.files:
        result.checked += 1
        _index(contents, result)
    elif contents.shards and SINGLE not in contents.shards:
        result.error(
            Code.MISSING_INDEX,
            f"The weights are in {wording.some(contents.shards)}, but there is no {INDEX}.",
            f"transformers finds weights only through that index, or in {SINGLE}.",
            file=INDEX,
        )
    elif not contents.shards and pickle_names(contents.files):
        _damage(check_pickles(contents, result), result)
    elif not contents.shards:
        message = f"There is no {SINGLE}, no {INDEX} and no .bin weights."
        result.error(Code.MISSING_WEIGHTS, message, what_it_is(contents.folder) or _if_gguf(contents), file=SINGLE)
    _duplicates(contents, result)


def _if_gguf(contents: Contents) -> str:
    """Return advice for a hub checkpoint with GGUF files, which are listed but not on the disk."""
    return GGUF_ADVICE if any(file.endswith(".gguf") for file in contents.files) else ""


def _damage(damaged: dict[str, DamagedFile], result: CheckResult) -> None:
    by_code = defaultdict(list)
    for file, damage in damaged.items():
        by_code[damage.code].append(file)
    for code, (first, *others) in by_code.items():
        result.error(
            code,
            f"{first} {damaged[first]}.",
            f"The same kind of fault is in {wording.some(others)}." if others else "",
            "Run `git lfs pull` in the checkpoint's folder."
            if code == Code.LFS_POINTER
            else "Download or save it again.",
            file=first,
        )


def _index(contents: Contents, result: CheckResult) -> None:
    if not contents.index:
        problem = contents.json_problem(INDEX) or "has no `weight_map` from tensor names to files in this folder"
        result.error(Code.INVALID_INDEX, f"{INDEX} {problem}.", file=INDEX, key="weight_map")
        return
    if absent := sorted(set(contents.index.values()) - set(contents.files)):
        stale = SINGLE in contents.shards and SINGLE not in contents.index.values()
        result.error(
            Code.MISSING_SHARD,
            f"{INDEX} names {wording.count(len(absent), 'file')} that the checkpoint lacks: {wording.some(absent)}.",
            f"The weights are in {SINGLE}, so delete the index." if stale else "Download or upload what is missing.",
            file=absent[0],
        )
    read = {file for file, tensors in contents.shards.items() if tensors or file not in contents.damage}
    misplaced = [name for name, file in contents.index.items() if file in read and name not in contents.shards[file]]
    if misplaced:
        first = misplaced[0]
        found = f"it is in {contents.tensors[first].file}" if first in contents.tensors else "no shard holds it"
        result.error(
            Code.INDEX_MISMATCH,
            f"{INDEX} lists {wording.count(len(misplaced), 'tensor')} in the wrong file: {wording.tensors(misplaced)}.",
            f"It puts {first} in {contents.index[first]}, but {found}. Write the index again from the shards.",
            file=INDEX,
            key="weight_map",
            location=first,
        )
    if not absent and (unlisted := [name for name in contents.tensors if name not in contents.index]):
        result.warning(
            Code.INDEX_MISMATCH,
            f"{INDEX} leaves out {wording.count(len(unlisted), 'stored tensor')}: {wording.tensors(unlisted)}.",
            file=INDEX,
            key="weight_map",
            location=unlisted[0],
        )
    shard_like = [file for file in contents.files if file.startswith("model-") and file.endswith(".safetensors")]
    if stray := [file for file in shard_like if file not in contents.index.values()]:
        result.warning(Code.UNLISTED_SHARD, f"{INDEX} does not name {wording.some(stray)}.", file=stray[0])


def _duplicates(contents: Contents, result: CheckResult) -> None:
    twice = {
        name: file for file, shard in contents.shards.items() for name in shard if contents.tensors[name].file != file
    }
    if twice:
        first = next(iter(twice))
        result.warning(
            Code.DUPLICATE_TENSOR,
            f"Stored in more than one shard: {wording.tensors(twice)}.",
            f"{first} is in {twice[first]} and {contents.tensors[first].file}. The loader decides which is used.",
            file=twice[first],
            location=first,
        )
