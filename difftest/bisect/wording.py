"""Render a search's answer as plain lines."""

from __future__ import annotations

from collections.abc import Iterator

from difftest.bisect import annotate
from difftest.bisect.answer import Details, Releases


def conclusions(details: Details) -> Iterator[str]:
    if found := details.arguments:
        cause = " together with ".join(found.cause) + (" alone" if len(found.cause) == 1 else "")
        yield f'Of {len(found.differences)} differences from "{found.good}", the cause is {cause}.'
    if details.releases:
        yield from _releases(details.releases)
    for number, fault in enumerate((fault for fault in details.faults if not fault.inferred), 1):
        yield f"{number}. {annotate.headline(fault)}"
        yield from (f"   {line}" for line in (*fault.evidence, fault.proof))
    if inferred := [fault for fault in details.faults if fault.inferred]:
        places = ", ".join(dict.fromkeys(fault.within or "" for fault in inferred))
        yield f"The same fault is inferred in other diverging blocks, which were not traced: {places}."
    if shrunk := details.shrunk:
        tokens = len(shrunk.token_ids) + len(shrunk.completion_ids)
        decoded = f", the last {len(shrunk.completion_ids)} in decode" if shrunk.completion_ids else ""
        yield f'Input "{shrunk.input}" shrinks from {shrunk.tokens_before} tokens to {tokens}{decoded}.'
    if details.reproduced is False:
        yield "When the case was run again, the fault did not show. It may be intermittent."
    yield from details.notes


def _releases(found: Releases) -> Iterator[str]:
    if len(found.first_bad) == 1:
        yield f"The first bad release is {found.first_bad[0]}."
    else:
        yield f"The first bad release is one of {', '.join(found.first_bad)}. All but the last could not be tested."
    if refused := [version for version, outcome in found.outcomes.items() if outcome == "refused"]:
        yield f"These releases refused the model or crashed, and count as neither good nor bad: {', '.join(refused)}."
