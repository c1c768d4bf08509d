"""Find the transformers class for a checkpoint, and the parameter that each of its tensors loads into."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from difftest.checkpoint import kernels
from difftest.checkpoint.schemes import weight_of
from difftest.checkpoint.task import architecture, task_in
from difftest.errors import CouldNotTest, stop_if_exhausted
from difftest.trace.task import POOLING, Task

_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES",
}


def model_class(config: Any, trust_remote_code: bool = False, task: Task | None = None) -> Any:
    """Return the Auto class for ``config``, which is a transformers config or the content of config.json.

    The task defaults to that of the class which the config names.
    """
    read = config.get if isinstance(config, dict) else lambda key: getattr(config, key, None)
    model_type, remote = read("model_type"), read("auto_map") or {}
    named_class = {"architectures": read("architectures"), "auto_map": remote}
    if (task := task or task_in(named_class)) in POOLING:
        return _pooling_class(architecture(named_class), task, remote if trust_remote_code else {})
    offered = [auto for auto in (*_AUTO_CLASSES, "AutoModel") if auto in remote and hasattr(transformers, auto)]
    if offered and trust_remote_code:
        kernels.reveal()  # the checkpoint's own code may have no other implementation
        return getattr(transformers, offered[0])
    if known := builtin_classes(model_type):
        # A type such as gemma3 or qwen3_5 has both a multimodal class and a text-only one.
        named = [auto for auto, name in known.items() if name in (read("architectures") or ())]
        return getattr(transformers, (named or list(known))[0])
    if offered:
        raise CouldNotTest(f'Model type "{model_type}" needs the checkpoint\'s own code. Set trust_remote_code.')
    raise CouldNotTest(f'transformers {transformers.__version__} has no text generation class for "{model_type}".')


def _pooling_class(name: str, task: Task, remote: dict[str, Any]) -> Any:
    head = "Token" if name.endswith("TokenClassification") else "Sequence"
    auto = "AutoModel" if task == "embed" else f"AutoModelFor{head}Classification"
    if remote:
        kernels.reveal()
    return getattr(transformers, "AutoModel" if auto not in remote and "AutoModel" in remote else auto)


def builtin_classes(model_type: Any) -> dict[str, str]:
    """Map Auto class names to model class names, for transformers' text generation classes of ``model_type``."""
    tables = {auto: getattr(modeling_auto, table, {}) for auto, table in _AUTO_CLASSES.items()}
    return {auto: table[model_type] for auto, table in tables.items() if str(model_type) in table}


def on_meta(config: Any, trust_remote_code: bool = False) -> Any:
    """Build the model on the meta device, which allocates no weights, so the cost is independent of their size."""
    with torch.device("meta"):
        auto = model_class(config, trust_remote_code)
        return auto.from_config(config, trust_remote_code=trust_remote_code, attn_implementation="eager")


@contextmanager
def silenced() -> Iterator[None]:
    """Silence transformers' logs, warnings and progress bars, for trying out configs."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def suppress_errors() -> Iterator[None]:
    """Suppress any exception, unless its cause is running out of memory or disk."""
    try:
        yield
    except Exception as error:
        stop_if_exhausted(error)


def first_line(error: BaseException) -> str:
    """Describe an exception in one line.

    For transformers' validation errors, describe the cause, which has the detail.
    """
    while "validat" in type(error).__name__.lower() and error.__cause__:
        error = error.__cause__
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, ValueError | OSError) and text else f"{type(error).__name__}: {text}"


def parameter_names(model: Any, tensor_names: Iterable[str]) -> dict[str, list[str]]:
    """Map each tensor to the parameters or buffers of ``model`` that it loads into, or to [] if loading skips it.

    A tensor is not listed under the other names of a tied parameter.
    """
    router = Router(model)
    names = {}
    for name in tensor_names:
        route = router.route(name)
        if not route.targets and (weight := weight_of(name)):
            route = router.route(weight)
        names[name] = list(route.targets)
    return names


@dataclass(frozen=True)
class Route:
    """The parameters that one checkpoint tensor loads into, and how it is converted."""

    targets: tuple[str, ...] = ()
    converter: Any = None
    """The transformers converter that merges, splits or transposes the tensor while loading."""
    pattern: str | None = None
    """The converter's source pattern that the tensor's name matches."""


class Router:
    """A mapping from tensor names to parameters, through the conversions that ``from_pretrained`` applies."""

    def __init__(self, model: Any) -> None:
        self.state = model.state_dict(keep_vars=True)
        self._prefix = getattr(model, "base_model_prefix", "")
        transforms = _transforms(model)
        self._patterns = {} if transforms else getattr(model, "_checkpoint_conversion_mapping", None) or {}
        self._renamings = [transform for transform in transforms if not hasattr(transform, "operations")]
        self._converters = [transform for transform in transforms if hasattr(transform, "operations")]

    def route(self, name: str) -> Route:
        renamed = self._renamed(name)
        for converter in self._converters:
            converted, pattern = converter.rename_source_key(renamed)
            if pattern is not None:
                first = converter.target_patterns[0]
                if targets := self._present(converted.replace(first, other) for other in converter.target_patterns):
                    return Route(targets, converter, pattern)
                break
        return Route(self._present([renamed]) or self._present([name]))

    def _renamed(self, name: str) -> str:
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        for pattern, replacement in self._patterns.items():
            name, hits = re.subn(pattern, replacement, name)
            if hits:
                break
        return name

    def _present(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the ``names`` that the model has, adding or removing the base model prefix as loading does."""
        found = []
        for name in names:
            spellings = (name, f"{self._prefix}.{name}", name.removeprefix(f"{self._prefix}."))
            found += [spelling for spelling in spellings if spelling in self.state][:1]
        return tuple(found)


def _transforms(model: Any) -> list[Any]:
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # transformers 4 has only _checkpoint_conversion_mapping
        return []
    return list(get_model_conversion_mapping(model))
