"""Check that there is a tokenizer, and that its ids fit the embeddings and the config."""

from __future__ import annotations

import re
from typing import Any

import transformers

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.fallback import embeddings
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import CONFIG
from difftest.checkpoint.layers import text_key, text_section
from difftest.findings import Code

SETTINGS, VOCABULARY, GENERATION = "tokenizer_config.json", "tokenizer.json", "generation_config.json"
_HOLDS_TOKENS = re.compile(r"^(tokenizer|tekken|vocab)\.json$|^vocab\.txt$|\.(model|tiktoken|spm)$|^tokenizer\.model")


def check_tokenizer(context: Context, result: CheckResult) -> None:
    contents = context.contents
    _class(contents, result)
    if not any(_HOLDS_TOKENS.search(file) for file in contents.files):
        # A tokenizer that is remote code, or works on raw bytes, needs no vocabulary file.
        settings = contents.json(SETTINGS)
        optional = settings.get("auto_map") or "Byt" in str(settings.get("tokenizer_class"))
        (result.warning if optional else result.error)(
            Code.MISSING_TOKENIZER,
            f"There is no {VOCABULARY}, and no other vocabulary file. Copy the tokenizer from the original model.",
            file=VOCABULARY,
        )
        return
    if contents.json(VOCABULARY) and not isinstance(contents.json(VOCABULARY).get("model"), dict):
        result.error(
            Code.INVALID_TOKENIZER, f"{VOCABULARY} has no `model`, so no vocabulary.", file=VOCABULARY, key="model"
        )
        return
    ordinary, added = token_ids(contents)
    if not ordinary:
        result.gap(f"The vocabulary is not in a readable {VOCABULARY} or vocab.json, so its size was not checked.")
        return
    if rows := _embedding_rows(context):
        _range(contents, ordinary, added, rows, result)
    _end_of_text(contents, ordinary | added, result)


def token_ids(contents: Contents) -> tuple[dict[str, int], dict[str, int]]:
    """Return two maps from token to id: the ordinary tokens and the added ones."""
    described = contents.json(VOCABULARY)
    model = described.get("model")
    ordinary = (model.get("vocab") if isinstance(model, dict) else None) or contents.json("vocab.json")
    if isinstance(ordinary, list):  # Unigram lists pieces with their scores
        ordinary = {piece[0]: index for index, piece in enumerate(ordinary)}
    listed = contents.json(SETTINGS).get("added_tokens_decoder") or {}
    added = contents.json("added_tokens.json") | {token["content"]: int(index) for index, token in listed.items()}
    return ordinary, added | {token["content"]: token["id"] for token in described.get("added_tokens") or []}


def special_token(contents: Contents, role: str) -> str | None:
    token = contents.json(SETTINGS).get(role) or contents.json("special_tokens_map.json").get(role)
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def has_class(name: str) -> bool:
    """Return whether transformers has the class, with or without the ``Fast`` that version 5 dropped.

    Imports nothing.
    """
    return not {name, name.removesuffix("Fast"), f"{name}Fast"}.isdisjoint(transformers.__all__)


def _class(contents: Contents, result: CheckResult) -> None:
    for file in (SETTINGS, CONFIG):
        name = contents.json(file).get("tokenizer_class")
        if name and not contents.json(SETTINGS).get("auto_map") and not has_class(str(name)):
            generic = "Fix: use a transformers that has it, or set `tokenizer_class` to PreTrainedTokenizerFast."
            result.not_installed(
                Code.UNKNOWN_TOKENIZER_CLASS,
                f'`tokenizer_class` is "{name}", which transformers {transformers.__version__} does not have.',
                "Some releases fall back to a generic tokenizer, and others refuse to load.",
                generic if VOCABULARY in contents.files else "",
                file=file,
                key="tokenizer_class",
            )
            return


def _embedding_rows(context: Context) -> int | None:
    if name := embeddings(context.contents.tensors):
        return context.contents.tensors[name].shape[0]
    stated = text_section(context.contents.config).get("vocab_size")
    return stated if type(stated) is int else None


def _range(contents: Contents, ordinary: dict[str, int], added: dict[str, int], rows: int, result: CheckResult) -> None:
    beyond = {token: index for token, index in (ordinary | added).items() if index >= rows}
    if beyond:
        # Published checkpoints often list added tokens that they never use, such as an image token in a text model.
        essential = {special_token(contents, "bos_token"), special_token(contents, "eos_token")}
        template = str(contents.json(SETTINGS).get("chat_template", "")) + contents.text("chat_template.jinja")
        used = any(token not in added or token in essential or token in template for token in beyond)
        (result.error if used else result.warning)(
            Code.VOCABULARY_MISMATCH,
            f"The tokenizer has ids up to {max(beyond.values())}, but the embeddings have {rows} rows.",
            f"Out of range: {wording.some([wording.value(token) for token in beyond])}.",
            "Fix: resize the embeddings, or use the tokenizer that the model was trained with.",
            file=VOCABULARY if VOCABULARY in contents.files else SETTINGS,
        )
    for file, key, ids in _stated_ids(contents, ("bos_token_id", "eos_token_id")):
        if outside := [index for index in ids if index >= rows]:
            message = f"`{key}` in {file} is {outside[0]}, but the embeddings have {rows} rows."
            result.warning(Code.TOKEN_ID_OUT_OF_RANGE, message, file=file, key=key)


def _end_of_text(contents: Contents, ids: dict[str, int], result: CheckResult) -> None:
    token = special_token(contents, "eos_token")
    stated = _stated_ids(contents, ("eos_token_id",))
    if token is not None and token not in ids:
        message = f"`eos_token` is {wording.value(token)}, which is not in the vocabulary."
        result.warning(Code.EOS_MISMATCH, message, file=SETTINGS, key="eos_token")
    elif token is not None and stated and all(ids[token] not in configured for _, _, configured in stated):
        file, key, configured = stated[0]
        result.warning(
            Code.EOS_MISMATCH,
            f"The tokenizer ends text with {wording.value(token)}, id {ids[token]}, but `{key}` in {file} is "
            f"{wording.some(list(map(str, configured)))}.",
            "Generation may stop in one runtime and continue in another.",
            file=file,
            key=key,
        )


def _stated_ids(contents: Contents, keys: tuple[str, ...]) -> list[tuple[str, str, list[int]]]:
    """Return the file, dotted key and ids for each of ``keys`` that the generation config or the config sets."""
    config = contents.config
    stated = [(GENERATION, key, contents.json(GENERATION).get(key)) for key in keys]
    stated += [(CONFIG, text_key(config, key), text_section(config).get(key)) for key in keys]
    listed: list[tuple[str, str, list[Any]]] = [(f, key, v if isinstance(v, list) else [v]) for f, key, v in stated]
    return [(file, key, ids) for file, key, ids in listed if ids and all(type(index) is int for index in ids)]
