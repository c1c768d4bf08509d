"""Read the ``speculative`` key, and work out from it and from a setup's `args` how that setup speculates."""

import json
from contextlib import suppress
from typing import Any

from difftest.case import locations
from difftest.case.model import Case, Setup, Speculative
from difftest.case.place import Place
from difftest.case.wording import unknown
from difftest.errors import CouldNotTest
from difftest.registry import DEFAULT_ENGINES
from difftest.trace.speculation import Method, Speculation

METHODS: tuple[Method, ...] = ("ngram", "draft", "eagle", "eagle3", "mtp")

_SPELLINGS: dict[str, Method] = {method: method for method in METHODS}
_SPELLINGS |= {"ngram_gpu": "ngram", "draft_model": "draft", "standalone": "draft", "nextn": "mtp"}
_SHORT_FLAGS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_NOT_JUDGED = {
    "rejection_sample_method": (None, "standard", "block"),
    "speculative_accept_threshold_single": (None, 1),
    "speculative_accept_threshold_acc": (None, 1),
    "enable_adaptive_verification": (None, False),
    "speculative_adaptive": (None, False),
    "enable_multi_layer_eagle": (None, False),
    "prefill_context_kv_only": (None, False),
}
"""Settings that accept wrong drafts on purpose or verify in another way, each with the values that leave it off."""
_SGLANG_NGRAM_ROWS, _SGLANG_STEPS, _SGLANG_ROWS = 12, 5, 8
"""The most that SGLang chooses if its arguments do not say."""


def read_speculative(value: Any, place: Place) -> Speculative | None:
    """Read the key: a method's name, a mapping, or false to undo a default."""
    if value is False:
        return None
    body = {"method": value} if isinstance(value, str) else place.mapping(value, tuple(Speculative.model_fields))
    if "method" not in body:
        raise place.error(f'"speculative" needs a "method": {", ".join(METHODS)}.')
    if (method := _method(body["method"])) is None:
        raise (place if isinstance(value, str) else place / "method").error(
            unknown("method", str(body["method"]), METHODS)
        )
    key = place.parse(Speculative, body | {"method": method})
    if key.model is None:
        return key
    if method == "ngram":
        raise (place / "model").error('"ngram" drafts from the prompt, and takes no model. Remove "model".')
    return key.model_copy(update={"model": locations.checkpoint(key.model, place / "model")})


def speculation_of(case: Case, setup: Setup) -> Speculation | None:
    """Return how `setup` speculates, or None if it does not. Raise `CouldNotTest` if difftest cannot judge that.

    The setup's `args` override the key. An engine that is the reference speculates only by its own `args`.
    """
    given = _settings(setup)
    for name in (name for name, off in _NOT_JUDGED.items() if given.get(name) not in off):
        raise CouldNotTest(f'difftest cannot judge speculation with "{name}". Remove it from the args of {setup.name}.')
    key = None if setup.name == case.reference.name else case.speculative
    model = given.get("model") or given.get("speculative_draft_model_path")
    named = given.get("method") or given.get("speculative_algorithm")
    if str(named).lower() in ("none", "null"):
        named = None if key or not given.get("model") else _method_of_model(str(model))
    method = _method(named) if named else key and key.method
    if named and method is None:
        raise CouldNotTest(
            f'difftest cannot judge speculative decoding by "{named}", only by {", ".join(METHODS)}. '
            f"Change the args of {setup.name}."
        )
    if not method:
        return None
    if setup.engine not in DEFAULT_ENGINES:
        raise CouldNotTest(f"difftest cannot judge speculative decoding on {setup.engine}.")
    key = key if key and key.method == method else None
    tokens, rows = _sizes(given, method, key)
    model = None if method == "ngram" else model or (key and key.model)
    return Speculation(method=method, tokens=tokens, rows=rows, model=str(model) if model else None, from_key=bool(key))


def most_draft_tokens(case: Case) -> int:
    """Return the most drafts that any setup of the case can accept in a step, or 0 if none speculates."""
    counts = [0]
    for setup in (*case.candidates, case.reference):
        with suppress(CouldNotTest):  # that setup's own run reports it
            counts.append(found.tokens if (found := speculation_of(case, setup)) else 0)
    return max(counts)


def _method(word: Any) -> Method | None:
    name = str(word).strip().lower().replace("-", "")
    return "mtp" if name.endswith("_mtp") and name != "frozen_kv_mtp" else _SPELLINGS.get(name)


def _method_of_model(model: str) -> str:
    """Return the method that vLLM infers from a drafter's name. The hooks check what it really chose."""
    marks = {"ngram": "ngram", "eagle3": "eagle3", "eagle-": "eagle"}
    return next((method for mark, method in marks.items() if mark in model.lower()), "draft")


def _settings(setup: Setup) -> dict[str, Any]:
    """Return SGLang's arguments and the keys of vLLM's `speculative_config`, in one mapping."""
    config = setup.args.get("speculative_config") or {}
    with suppress(ValueError):
        config = json.loads(config) if isinstance(config, str) else config
    if not isinstance(config, dict):
        raise CouldNotTest(f'"speculative_config" in the args of {setup.name} must be a mapping.')
    flags = {key: setup.args[flag] for flag, key in _SHORT_FLAGS.items() if setup.args.get(flag)}
    return {name: value for name, value in setup.args.items() if name != "model"} | config | flags


def _sizes(given: dict[str, Any], method: Method, key: Speculative | None) -> tuple[int, int]:
    """Return `Speculation.tokens` and `Speculation.rows`."""

    def count(name: str) -> int:
        return value if type(value := given.get(name)) is int and value > 0 else 0

    sglang, rows = "speculative_algorithm" in given and not key, count("speculative_num_draft_tokens")
    if method == "ngram" and (rows or sglang):
        return max(1, (rows or _SGLANG_NGRAM_ROWS) - 1), rows or _SGLANG_NGRAM_ROWS
    tokens = count("num_speculative_tokens") or count("speculative_num_steps")
    if sglang and not tokens:
        return _SGLANG_STEPS, _SGLANG_ROWS
    tokens = tokens or (key or Speculative(method=method)).tokens
    return tokens, max(rows, tokens + 1)
