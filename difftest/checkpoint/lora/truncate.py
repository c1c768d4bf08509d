"""Cut an adapter to a model's first text layers."""

from __future__ import annotations

import shutil
from pathlib import Path

from safetensors.torch import save_file

from difftest.checkpoint.architecture import suppress_errors
from difftest.checkpoint.layers import in_first_layers
from difftest.checkpoint.lora.injected import import_peft, stored_tensors
from difftest.errors import CouldNotTest
from difftest.folder_kinds import ADAPTER_CONFIG, ADAPTER_WEIGHTS


def first_layers(folder: Path, layers: int, out: Path) -> Path:
    """Return `folder` if the adapter changes only the first `layers` text layers, and else a cut copy in `out`."""
    import_peft()
    tensors = {}
    with suppress_errors():  # a damaged file is left for the check to report
        tensors = stored_tensors(folder)
    kept = in_first_layers(tensors, layers)
    if len(kept) == len(tensors):
        return folder
    if not kept:
        raise CouldNotTest(f"The adapter {folder} changes none of the first {layers} layers. Load more of them.")
    out.mkdir(parents=True, exist_ok=True)
    save_file({name: tensors[name].clone() for name in kept}, out / ADAPTER_WEIGHTS[0], metadata={"format": "pt"})
    for name in (ADAPTER_CONFIG, "added_tokens.json"):
        if (folder / name).exists():
            shutil.copyfile(folder / name, out / name)
    return out
