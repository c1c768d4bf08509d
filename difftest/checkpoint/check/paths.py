"""Check that loaders can reach the files: that links have targets, and that the folder's path is not a pattern."""

from __future__ import annotations

import glob

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.config import READ_BY_LOADERS
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import INDEX, PICKLE_INDEX, pickle_names
from difftest.findings import Code
from difftest.folder_kinds import RELINK_ADVICE

_NEEDED = (*READ_BY_LOADERS, INDEX, PICKLE_INDEX, "chat_template.jinja", "tokenizer.model", "merges.txt", "vocab.txt")


def check_links(contents: Contents, result: CheckResult) -> bool:
    """Report the files that loading needs and that are links to nothing. Return whether there are none."""
    links = sorted(path.name for path in contents.folder.glob("*") if path.is_symlink() and not path.exists())
    pickles = [] if contents.shards else pickle_names(links)
    shards = [name for name in links if name.endswith(".safetensors") and name in (contents.index.values() or [name])]
    dangling = [name for name in links if name in (*_NEEDED, *shards, *pickles) and name not in contents.files]
    if dangling:
        first, *others = dangling
        result.checked += len(dangling)
        result.error(
            Code.DANGLING_LINK,
            f"{first} is a link to {(contents.folder / first).readlink()}, which does not exist.",
            f"The same holds for {wording.some(others)}." if others else "",
            "This happens when a snapshot is copied or mounted without the rest of the hub cache.",
            RELINK_ADVICE,
            file=first,
        )
    return not dangling


def check_path(context: Context, result: CheckResult) -> None:
    folder = str(context.contents.folder)
    if glob.glob(folder) != [folder]:  # noqa: PTH207 (this is the call that the engines make)
        # With an index, vLLM finds the shards anyway.
        report, who = (result.warning, "SGLang") if context.contents.index else (result.error, "vLLM and SGLang")
        report(
            Code.PATH_IS_A_PATTERN,
            f"{folder} has brackets or a wildcard, which {who} will read as a glob pattern, and so miss the weights.",
            "Rename or move the folder to a path without [ ] * and ?.",
        )
