"""The checkpoint stage: check that the files agree with each other. Reads no weights, only their headers."""

from __future__ import annotations

from collections.abc import Sequence

from difftest.checkpoint.check.result import CheckResult
from difftest.folder_kinds import ADAPTER_CONFIG, holds_adapter

__all__ = ["CheckResult", "check"]


def check(
    model: str,
    *,
    revision: str | None = None,
    modalities: Sequence[str] | None = None,
    reference_model: str | None = None,
    trust_remote_code: bool = False,
) -> CheckResult:
    """Check a folder or a hub checkpoint. A malformed checkpoint gives findings.

    An adapter is checked against `reference_model`, or else against the base model that it names.
    Raises only if a model cannot be found, or memory or disk runs out.
    """
    from difftest.checkpoint.contents import read_contents

    contents = read_contents(model, revision)
    original = read_contents(reference_model, tensors=False) if reference_model else None
    if holds_adapter(contents.files):
        from difftest.checkpoint.check.lora import check_adapter
        from difftest.checkpoint.lora.files import base_of

        readable = contents.json_problem(ADAPTER_CONFIG) is None
        base = original or (read_contents(*base_of(contents.folder), tensors=False) if readable else contents)
        return check_adapter(contents, base.folder, trust_remote_code)
    from difftest.checkpoint.check.sequence import run_checks

    return run_checks(contents, original, modalities, trust_remote_code)
