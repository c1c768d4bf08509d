"""Decide what counts as caught, and render the results as Markdown tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import product

from benchmarks.detection.results import Result
from benchmarks.detection.scoring import RULES, alarmed
from benchmarks.detection.tables import table
from benchmarks.mutation.components import COMPONENTS, ENGINES
from benchmarks.mutation.results import OUTCOMES, Scored, Screened, control_id
from difftest.findings import Verdict


def caught(rule: Callable[[Result], bool], mutant: Scored, control: Scored) -> bool:
    """Return whether the rule fires because of the mutant: its code ran, and the run without it is clean."""
    clean = control.result.verdict is Verdict.MATCH and not rule(control.result)
    return clean and mutant.reached and rule(mutant.result)


def screening(screened: Collection[Screened]) -> str:
    counts = Counter((entry.engine, entry.component, entry.outcome) for entry in screened)
    rows = [[*key, *(counts[*key, outcome] for outcome in OUTCOMES)] for key in product(ENGINES, COMPONENTS)]
    total = ["All", "", *(sum(entry.outcome == outcome for entry in screened) for outcome in OUTCOMES)]
    return table(["Engine", "Component", *map(str.capitalize, OUTCOMES)], [*rows, total])


def scoring(silent: Sequence[Screened], scores: Mapping[str, Scored]) -> str:
    def is_caught(rule: Callable[[Result], bool], entry: Screened) -> bool:
        return caught(rule, scores[entry.id], scores[control_id(entry.engine, entry.model)])

    done = [entry for entry in silent if entry.id in scores]
    groups = {name: [entry for entry in done if entry.component == name] for name in COMPONENTS}
    groups |= {name: [entry for entry in done if entry.engine == name] for name in ENGINES} | {"All": done}
    score = [
        [name, len(group), *(sum(is_caught(rule, entry) for entry in group) for rule in RULES.values())]
        for name, group in groups.items()
    ]
    stages = Counter(_first_divergence(scores[entry.id].result) for entry in done if is_caught(alarmed, entry))
    escaped = [_escape(entry, scores[entry.id]) for entry in done if not is_caught(alarmed, entry)]
    controls = [scores.get(name) for name in sorted({control_id(entry.engine, entry.model) for entry in silent})]
    failures = [
        f"{run.id} does not match without a mutant, so its mutants are not scored: {run.result.verdict}."
        for run in controls
        if run and run.result.verdict is not Verdict.MATCH
    ]
    sections = {
        "Caught": table(["", "Mutants", *RULES], score),
        "First divergence": table(["Verdict and stage", "Mutants"], stages.most_common()),
        "Escaped": table(["Component", "Line", "Mutation", "What it changes", "difftest"], escaped),
    }
    heading = f"Done: {len(done)} of {len(silent)} silent mutants."
    return "\n\n".join([heading, *failures, *(f"## {title}\n\n{text}" for title, text in sections.items())])


def _first_divergence(result: Result) -> str:
    return f"{result.verdict}, {result.causes[0].stage}" if result.causes else result.verdict


def _escape(entry: Screened, scored: Scored) -> list[str]:
    verdict = scored.result.verdict + ("" if scored.reached else ", never ran the line")
    changed = "; ".join(entry.changed[:3]) + ("; ..." if entry.changed[3:] else "")
    return [entry.component, f"`{entry.engine}/{entry.file}:{entry.line}`", f"`{scored.change}`", changed, verdict]
