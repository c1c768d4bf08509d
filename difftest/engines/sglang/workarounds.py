"""What difftest changes in SGLang's setup to avoid a problem, mostly on a GPU. docs/gpu.md lists them."""

from __future__ import annotations

import copy
import importlib.metadata
import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from difftest.checkpoint.files import read_config
from difftest.checkpoint.layers import text_section
from difftest.cpu import on_cpu_route
from difftest.engines.workarounds import NEVER_SECONDS, Workaround, apply, has_both_formats, report
from difftest.errors import BadUsage, CouldNotTest, RefusedDtype
from difftest.findings import Stage
from difftest.trace.capture import Launch

_FLOAT32_BACKENDS = ("triton", "torch_native", "flex_attention")
"""The attention backends on CUDA that are not built from kernels for 16-bit types."""
_SMALL_PAGE = 16
"""The runner's size for the KV cache allows for pages of up to this many tokens."""
_USUAL_WINDOW_SHARE = 0.8
"""It also allows for sliding-window layers to get this share of it. SGLang gives some models far less."""


def needed(launch: Launch) -> Iterator[Workaround]:
    if not launch.served and importlib.metadata.version("sglang").startswith("0."):
        yield Workaround("This release does not wait for a forced token.", {"disable_overlap_schedule": True})
    if launch.pooling and not launch.pooling.causal and not launch.prefix_cache:
        reason = "SGLang may leave that cache on for an encoder, whose output a hit makes wrong. Serve it the same way."
        yield Workaround(reason, {"disable_radix_cache": True}, untested=Stage.CACHE)
    if on_cpu_route():
        return
    reason = "Kernels compile as the steps need them, and only the case's timeout ends a slow step."
    yield Workaround(reason, {"watchdog_timeout": NEVER_SECONDS}, {"SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0"})
    if launch.dtype == "float32":
        reason = "The conv state is otherwise bfloat16, whatever the model's dtype."
        yield Workaround(reason, variables={"SGLANG_MAMBA_CONV_DTYPE": "float32"})
    from sglang.srt.server_args import ServerArgs

    if launch.media and not launch.served and "mm_feature_transport" in inspect.signature(ServerArgs).parameters:
        reason = "Pixel values that stay on the GPU cannot be read, so that transport was not tested."
        yield Workaround(reason, {"mm_feature_transport": "cpu"}, untested=Stage.PROCESSOR)


def fitted(arguments: dict[str, Any], launch: Launch) -> dict[str, Any]:
    """Return the arguments, fitted to the page size that SGLang resolves them to. Refuse what it cannot run."""
    _refuse_mistral_format(launch)
    resolved = arguments if on_cpu_route() and not _has_large_pages(launch) else _resolved(arguments)
    if launch.dtype == "float32" and resolved.get("device") == "cuda":
        for phase in ("prefill", "decode"):
            backend = resolved.get(f"{phase}_attention_backend") or resolved["attention_backend"]
            if backend not in _FLOAT32_BACKENDS:  # SGLang chooses it whatever the dtype, and fails in the first step
                raise RefusedDtype.by_backend("sglang", backend)
    return arguments | apply(_sizes(resolved, arguments, launch), launch)


def _has_large_pages(launch: Launch) -> bool:
    """Return whether SGLang chooses large pages even on a CPU, as it does for a sparse indexer that pools its keys."""
    with suppress(BadUsage, CouldNotTest):  # SGLang is to meet a broken config itself
        return "index_kpool" in text_section(read_config(Path(launch.model)))
    return False


def decode_jpeg_on_cpu(launch: Launch) -> None:
    """Keep SGLang from decoding JPEG files on the GPU, whose decoder gives other pixels than the reference's."""
    if on_cpu_route() or "image" not in launch.media or launch.served:
        return
    with suppress(ImportError):
        from sglang.srt.multimodal import media_io

        if hasattr(media_io, "is_jpeg_with_cuda"):  # no argument or variable turns it off
            media_io.is_jpeg_with_cuda = lambda *args, **kwargs: False
            report(
                "difftest had SGLang decode any JPEG on the CPU, so its GPU decoder was not tested.", Stage.PROCESSOR
            )


def _sizes(resolved: dict[str, Any], arguments: dict[str, Any], launch: Launch) -> Iterator[Workaround]:
    page, pool = resolved.get("page_size"), arguments["max_total_tokens"]
    if type(page) is not int or page <= 0 or type(pool) is not int:
        return
    if (chunk := arguments.get("chunked_prefill_size")) and launch.chunk and chunk % page:
        reason = f"A chunk must be whole pages of the KV cache, and a page holds {page} tokens here."
        yield Workaround(reason, {"chunked_prefill_size": page * math.ceil(chunk / page)})
    if page > _SMALL_PAGE:
        # Each request of a batch takes at least a page, and SGLang holds some more back when it admits one.
        pool = page * (max(math.ceil(pool / page), launch.max_batch) + 4)
    if (share := resolved.get("swa_full_tokens_ratio")) and share < _USUAL_WINDOW_SHARE:
        pool = page * math.ceil(pool * _USUAL_WINDOW_SHARE / share / page)
    if pool != arguments["max_total_tokens"]:
        yield Workaround(f"A full batch needs that much, in pages of {page} tokens.", {"max_total_tokens": pool})


def _resolved(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return what SGLang would make of the arguments. They cannot be changed afterwards, so this resolves a copy."""
    from sglang.srt.server_args import ServerArgs

    with suppress(ImportError):
        from sglang.srt.plugins import load_plugins

        load_plugins()  # a plugin may change how arguments are resolved
    settings = ServerArgs(**copy.deepcopy(arguments))
    if not hasattr(settings, "resolve_once"):  # earlier releases resolve in the constructor
        return dict(vars(settings))
    settings.resolve_once()
    return dict(settings.resolved_dict())


def _refuse_mistral_format(launch: Launch) -> None:
    if not has_both_formats(launch) or "load_format" in launch.args:
        return
    with suppress(ImportError):
        from sglang.srt.hf_transformers.mistral_utils import is_mistral_native_checkpoint

        if is_mistral_native_checkpoint(launch.model, None):
            raise CouldNotTest("SGLang loads this model only in Mistral's own format, which difftest cannot judge.")
