"""Build the reference as it would be without some keys of config.json, and find the keys for which that matters."""

from __future__ import annotations

import copy
import json
import textwrap
from collections.abc import Collection
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch

from difftest.engines.hf import encoding, settings
from difftest.observe import amplify
from difftest.reference.changes.attempt import attempt
from difftest.trace.changes import TRIAL_IDS, UnreadKey
from difftest.trace.plan import Plan
from difftest.trace.settings import Setting

_ROUNDING = 1e-4
"""The relative change of a float32 output up to which a key may only have reordered operations."""


def without(model: Any, keys: Collection[str]) -> Any:
    """Return a model that has the weights of `model`, and a config that lacks `keys`.

    Return None if that model has other weights. The weights stage reports such a key, by its tensors.
    """
    config = copy.deepcopy(model.config)
    section = config.get_text_config()
    bare = _lacking(section, keys)
    for key in keys:
        vars(section).pop(key, None)
        vars(section).update({key: vars(bare)[key]} if key in vars(bare) else {})
    with torch.device("meta"):
        built = type(model)(config).eval()
    if _shapes(built) != _shapes(model):
        return None
    originals = dict(model.named_modules())
    for name, module in built.named_modules():
        if name in originals:
            module._parameters.update(originals[name]._parameters)
            module._buffers.update(originals[name]._buffers)
    return built


def _lacking(section: Any, keys: Collection[str]) -> Any:
    """Return the config that transformers makes of `section` without `keys`, with the defaults that it derives."""
    return type(section).from_dict({key: value for key, value in section.to_dict().items() if key not in keys})


def _shapes(model: Any) -> dict[str, torch.Size]:
    held = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: tensor.shape for name, tensor in held}


class KeyEffects:
    """The effect of each config key on a float32 reference. The engines of a case share the results."""

    def __init__(self, model: Any, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._known: dict[tuple[str, bool], UnreadKey | None] = {}

    def of(self, key: str, *, outputs_differ: bool) -> UnreadKey | None:
        """Describe `key`, or return None if leaving it out changes nothing, or something that other checks compare.

        `outputs_differ` says that the engine was seen to differ. A key is then also described if it has no effect on a
        short input.
        """
        if (key, outputs_differ) not in self._known:
            self._known[key, outputs_differ] = None
            with attempt():
                self._known[key, outputs_differ] = self._measure(key, outputs_differ)
        return self._known[key, outputs_differ]

    def _measure(self, key: str, outputs_differ: bool) -> UnreadKey | None:
        section = self._model.config.get_text_config()
        value, default = getattr(section, key), getattr(_lacking(section, [key]), key, None)
        if value == default or (other := without(self._model, [key])) is None:
            return None
        pairs = zip(self._outputs, self._run(other), strict=True)
        matters = any((theirs - ours).norm() > _ROUNDING * ours.norm() for ours, theirs in pairs)
        if not (matters or outputs_differ) or self._changes_a_setting(other, outputs_differ=outputs_differ):
            return None
        return UnreadKey(key=key, value=_as_text(value), default=_as_text(default), matters=matters)

    @cached_property
    def _outputs(self) -> list[torch.Tensor]:
        return self._run(self._model)

    @cached_property
    def _settings(self) -> dict[tuple[str, str], Any]:
        return self._settings_of(self._model)

    def _run(self, model: Any) -> list[torch.Tensor]:
        """Return the logits of a short input, first as it is and then amplified."""
        parts, outputs = [*map(model.get_submodule, amplify.text_parts(self._plan))], []
        for amplified in (False, True):
            with torch.no_grad(), amplify.amplified(parts) if amplified else nullcontext():
                outputs.append(encoding.logits(model, [*TRIAL_IDS], {}))
        return outputs

    def _changes_a_setting(self, other: Any, *, outputs_differ: bool) -> bool:
        """Return whether `other` differs in a setting that the reference shows, and the settings stage so compares.

        That stage reports a time step limit only where an input reaches it.
        """
        theirs = self._settings_of(other)
        changed = (place[1] for place, value in self._settings.items() if theirs.get(place) != value)
        return any(outputs_differ or setting != Setting.TIME_STEP for setting in changed)

    def _settings_of(self, model: Any) -> dict[tuple[str, str], Any]:
        found = settings.read(model, {point.name: point.name for point in self._plan.points}, self._plan)
        return {
            (point, setting): [found["tables"][index] for index in held.values()] if setting == Setting.ROTARY else held
            for point, values in found["values"].items()
            for setting, held in values.items()
        }


def _as_text(value: Any) -> str:
    return textwrap.shorten(json.dumps(value, default=str), 60, placeholder=" ...")
