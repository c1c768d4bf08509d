"""Read what a checkpoint does before and after its transformer. sentence-transformers runs its own modules."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from difftest.checkpoint.files import read_config
from difftest.checkpoint.folder import read_json
from difftest.checkpoint.task import MODULES
from difftest.errors import CouldNotTest, MissingExtra

_LIBRARY = "sentence_transformers."
_SUPPORTED = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
_UNBOUNDED = 10**8
"""A tokenizer with no limit states a huge number."""


class Recipe:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._folder, self._trust = folder, trust_remote_code
        self.config = read_config(folder)
        self._model = self._settings("config_sentence_transformers.json")
        self._transformer = self._settings("sentence_bert_config.json")

    @property
    def prompt(self) -> str:
        """The text that sentence-transformers puts before an input, unless its caller asks for another."""
        return str((self._model.get("prompts") or {}).get(self._model.get("default_prompt_name")) or "")

    def prepared(self, text: str) -> str:
        return (self.prompt + text).lower() if self._transformer.get("do_lower_case") else self.prompt + text

    def limit(self, tokenizer: Any, positions: int | None) -> int | None:
        """Return the tokens to which a longer text is cut."""
        stated = self._transformer.get("max_seq_length") or getattr(tokenizer, "model_max_length", None)
        return min((int(size) for size in (stated, positions) if size and size < _UNBOUNDED), default=None)

    @property
    def activation(self) -> torch.nn.Module | None:
        """The function that a cross-encoder's config asks for after its head."""
        name = (self.config.get("sentence_transformers") or {}).get("activation_fn")
        name = name or self.config.get("sbert_ce_default_activation_function")
        if name and not str(name).startswith("torch.nn."):
            raise CouldNotTest(f'config.json asks for the activation "{name}". difftest runs only those of torch.nn.')
        return pkgutil.resolve_name(name)() if name else None

    @cached_property
    def modules(self) -> list[torch.nn.Module]:
        """The modules of modules.json after the transformer, in float32. The first one pools."""
        if not (file := self._folder / MODULES).is_file():
            return []
        try:
            listed = [(str(item["type"]), str(item["path"])) for item in json.loads(file.read_bytes())]
        except (ValueError, KeyError, TypeError):
            raise CouldNotTest(f'{file} must be a JSON list of modules, each with a "type" and a "path".') from None
        self._refuse_others(listed)
        try:
            from sentence_transformers.util import import_from_string
        except ImportError as error:
            raise MissingExtra.of(
                f"A checkpoint with {MODULES} needs its library.", "sentence-transformers>=5"
            ) from error
        where = {"local_files_only": True, "trust_remote_code": self._trust}
        classes: list[tuple[Any, str]] = [(import_from_string(kind), path) for kind, path in listed[1:]]
        loaded = (kind.load(str(self._folder), subfolder=path, **where) for kind, path in classes)
        return [module.float().eval() for module in loaded]

    @torch.no_grad()
    def embed(self, hidden: torch.Tensor, prompt_tokens: int = 0) -> torch.Tensor:
        """Return the embedding, [1, width], of the last hidden states, [tokens, width]."""
        features: dict[str, Any] = {"token_embeddings": hidden[None], "attention_mask": torch.ones(1, len(hidden))}
        features |= {"prompt_length": prompt_tokens} if prompt_tokens else {}
        return _through(self.modules, features)[:, : self._model.get("truncate_dim")]

    @torch.no_grad()
    def projected(self, pooled: torch.Tensor) -> torch.Tensor:
        """Return a pooled vector after the modules that follow the pooling, without any normalisation."""
        modules = [module for module in self.modules[1:] if type(module).__name__ != "Normalize"]
        return _through(modules, {"sentence_embedding": pooled})

    def _refuse_others(self, listed: list[tuple[str, str]]) -> None:
        kinds = [kind.rpartition(".")[2] if kind.startswith(_LIBRARY) else kind for kind, _ in listed]
        if kinds[:2] != ["Transformer", "Pooling"] or listed[0][1] or {*kinds[1:]} - {*_SUPPORTED}:
            raise CouldNotTest(
                f"{MODULES} lists {', '.join(kinds) or 'nothing'}. difftest judges a Transformer in the top folder, "
                f"then Pooling, and then any of {', '.join(_SUPPORTED[1:])}."
            )
        if "message" in (self._transformer.get("modality_config") or ()) or self._transformer.get("processing_kwargs"):
            raise CouldNotTest(
                "sentence_bert_config.json sends texts through a chat template or sets processing_kwargs, and difftest "
                "follows neither."
            )

    def _settings(self, name: str) -> dict[str, Any]:
        try:
            return read_json(self._folder / name) if (self._folder / name).is_file() else {}
        except ValueError as error:
            raise CouldNotTest(f"{self._folder / name} {error}.") from None


def _through(modules: Sequence[torch.nn.Module], features: dict[str, Any]) -> torch.Tensor:
    for module in modules:
        features = module(features)
    return torch.as_tensor(features["sentence_embedding"])
