"""Load a checkpoint into transformers."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from difftest.checkpoint.architecture import model_class
from difftest.checkpoint.files import read_config
from difftest.checkpoint.keys import leaves
from difftest.engines.hf.paging import choice
from difftest.engines.hf.paging.loader import paging
from difftest.engines.hf.paging.store import Store
from difftest.engines.observe.probe import apply_patch
from difftest.trace.plan import Brief

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json", "*.tiktoken")
_PLACED_BY_TRANSFORMERS = {"device_map", "quantization_config", "gguf_file"}
"""With one of these `args`, the weights are not plain parameters that could be paged."""
_SMALL_PARAMETER = 1 / 2000
"""Of the resident limit. Norms, biases and convolutions stay in memory, where any custom kernel can take them."""


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def load_model(folder: str, dtype: str, trust_remote_code: bool, args: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The model, and the parameters that transformers filled at random for want of a tensor."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    config = read_config(Path(folder))
    settings: dict[str, Any] = {"trust_remote_code": trust_remote_code, "output_loading_info": True}
    major, minor = (int(number) for number in transformers.__version__.split(".")[:2])
    settings["dtype" if (major, minor) >= (4, 56) else "torch_dtype"] = getattr(torch, dtype)
    if any(value and "softcap" in key and "final" not in key for key, value in leaves(config)):
        settings["attn_implementation"] = "eager"  # sdpa drops the soft cap without a word
    if major >= 5:
        settings["experts_implementation"] = "eager"  # the grouped kernel takes only some dtypes and sizes
    model, info = model_class(config, trust_remote_code).from_pretrained(folder, **(settings | dict(args)))
    missing = [*info["missing_keys"], *(key if isinstance(key, str) else key[0] for key in info["mismatched_keys"])]
    for module in model.modules():
        if type(module).__name__ == "Conv1D":  # as stored, a CPU multiplies by it far more slowly in 16 bits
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
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            return None
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self._trust)

    @cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=self._trust)


class Reference:
    """Loads each dtype once, for all the replays of a case."""

    def __init__(self, brief: Brief, scratch: Path | None = None) -> None:
        torch.set_num_threads(brief.threads)
        self.brief = brief
        self.frontend = Frontend(brief.reference, brief.trust_remote_code)
        self.missing: list[str] = []
        self.passes: dict[Any, Any] = {}
        """Its runs with nothing put in, which are the same for every engine."""
        size = choice.float32_bytes(Path(brief.reference))
        self._resident_limit = choice.resident_limit()
        paged = size > self._resident_limit and not _PLACED_BY_TRANSFORMERS & brief.args.keys()
        self.store = Store(scratch) if paged else None
        """None: the weights are in memory."""
        self._models: dict[str, Any] = {}

    def model(self, dtype: str) -> Any:
        if dtype not in self._models:
            brief, small = self.brief, int(self._resident_limit * _SMALL_PARAMETER)
            with nullcontext() if self.store is None else paging(self.store, small):
                model, self.missing = load_model(brief.reference, dtype, brief.trust_remote_code, brief.args)
            apply_patch(brief.patch, model)
            self._models[dtype] = model
        return self._models[dtype]
