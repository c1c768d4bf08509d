"""Load a checkpoint into transformers."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from difftest.checkpoint import kernels
from difftest.checkpoint.architecture import model_class
from difftest.checkpoint.files import read_config
from difftest.checkpoint.keys import leaves
from difftest.checkpoint.task import task_in
from difftest.trace.task import Task

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json", "*.tiktoken")

kernels.hide()  # every process that runs a transformers model imports this module before any model's


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def load_model(
    folder: str, dtype: str, trust_remote_code: bool, args: Mapping[str, Any], task: Task | None = None
) -> tuple[Any, list[str]]:
    """Return the model, and the parameters initialised at random because their tensor is missing or misshapen."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # cuBLAS may otherwise sum in 16 bits, which would make rounding look larger than it is.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    config = read_config(Path(folder))
    settings: dict[str, Any] = {"trust_remote_code": trust_remote_code, "output_loading_info": True}
    major, minor = (int(number) for number in transformers.__version__.split(".")[:2])
    settings["dtype" if (major, minor) >= (4, 56) else "torch_dtype"] = getattr(torch, dtype)
    if any(value and "softcap" in key and "final" not in key for key, value in leaves(config)):
        settings["attn_implementation"] = "eager"  # sdpa silently ignores the soft cap
    if major >= 5:
        settings["experts_implementation"] = "eager"  # the grouped kernel takes only some dtypes and sizes
    model, info = model_class(config, trust_remote_code, task).from_pretrained(folder, **(settings | dict(args)))
    missing = [*info["missing_keys"], *(key if isinstance(key, str) else key[0] for key in info["mismatched_keys"])]
    if task == "embed" and getattr(model, "pooler", None) is not None:
        # BERT's own pooler serves its classifiers. An embedding is pooled from the last hidden states.
        model.pooler, missing = None, [name for name in missing if not name.startswith("pooler.")]
    for module in model.modules():
        if type(module).__name__ == "Conv1D":  # in the stored layout, 16-bit matmuls are far slower on a CPU
            module.weight.data = module.weight.data.t().contiguous().t()
    return model.to(device()).eval(), sorted(missing)


def accepts(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


class Frontend:
    """A checkpoint's tokenizer and processor."""

    def __init__(self, folder: str, trust_remote_code: bool) -> None:
        self.folder, self._trust = Path(folder), trust_remote_code
        self.has_tokenizer = any(next(self.folder.glob(pattern), None) for pattern in _TOKENIZER_FILES)

    @cached_property
    def transcribes(self) -> bool:
        return task_in(read_config(self.folder)) == "transcribe"

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            return None
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self._trust)

    @cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=self._trust)
