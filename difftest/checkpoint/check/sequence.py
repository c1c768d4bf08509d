"""Run the checks, in the order in which a loader reads the files."""

from __future__ import annotations

from collections.abc import Sequence

from difftest.checkpoint.architecture import first_line, silenced
from difftest.checkpoint.check.changes import check_changes
from difftest.checkpoint.check.competing import check_competing
from difftest.checkpoint.check.config import check_config
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.fallback import check_fallback
from difftest.checkpoint.check.paths import check_links, check_path
from difftest.checkpoint.check.processor import check_processor
from difftest.checkpoint.check.quantisation import check_quantisation
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.check.shards import check_shards
from difftest.checkpoint.check.template import check_template
from difftest.checkpoint.check.tensors import check_tensors
from difftest.checkpoint.check.tokenizer import check_tokenizer
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import CONFIG
from difftest.errors import stop_if_exhausted
from difftest.folder_kinds import GGUF_ADVICE

_CHECKS = {
    "path": check_path,
    "weight files": check_shards,
    "other weight files": check_competing,
    "config": check_config,
    "tensors": check_tensors,
    "layers and embeddings": check_fallback,
    "quantisation": check_quantisation,
    "tokenizer": check_tokenizer,
    "chat template": check_template,
    "processor": check_processor,
    "changes from the original": check_changes,
}


def run_checks(
    contents: Contents, original: Contents | None, modalities: Sequence[str] | None, trust_remote_code: bool
) -> CheckResult:
    result = CheckResult()
    if not check_links(contents, result):
        result.gap("Nothing else was checked, since files are missing.")
        return result
    if CONFIG not in contents.files and not contents.shards:
        result.gap(f"There is no {CONFIG} and no safetensors file, so this is not a transformers checkpoint.")
        if any(file.endswith(".gguf") for file in contents.files):
            result.gap(GGUF_ADVICE)
        return result
    context = Context(contents, original, modalities is not None and set(modalities) <= {"text"}, trust_remote_code)
    with silenced():
        for topic, run in _CHECKS.items():
            try:
                run(context, result)
            except Exception as error:  # any value may have the wrong type, and the other checks must still run
                stop_if_exhausted(error)
                result.gap(f"The {topic} could not be checked: {first_line(error)}")
    result.findings.sort(key=lambda finding: finding.severity != "error")
    return result
