"""Render the results as Markdown tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.detection import clean, faults
from benchmarks.detection.engine_bugs import bugs_behind
from benchmarks.detection.faults import FAULTS, Fault
from benchmarks.detection.results import Result
from benchmarks.detection.runs import clean_id, fault_id
from benchmarks.detection.scoring import COMMON_RULES, RULES, alarmed, named
from difftest.findings import Verdict

Results = Mapping[str, Result]


def render(results: Results) -> str:
    clean_ids = [clean_id(run, engine) for run in clean.cases() for engine in faults.ENGINES]
    planted_ids = [fault_id(f, dtype, engine) for f in FAULTS for dtype in f.dtypes for engine in f.engines]
    unplanted = [results[run] for run in clean_ids if run in results]
    counted = [result for result in unplanted if result.verdict is not Verdict.ERROR and not bugs_behind(result)]
    done = [f"{sum(run in results for run in ids)} of {len(ids)}" for ids in (planted_ids, clean_ids)]
    sections = {
        "Score": _score(results, counted),
        "Faults": _faults(results),
        "Clean margins": _margins(counted),
        "Runs without a planted fault that did not match": _unmatched(unplanted),
    }
    heading = f"Done: {done[0]} runs with a fault, and {done[1]} without."
    return "\n\n".join([heading, *(f"## {title}\n\n{table}" for title, table in sections.items())])


def _score(results: Results, counted: Sequence[Result]) -> str:
    """Return the summary table. A fault counts as caught only if it is caught on every engine it was planted in."""
    rows = []
    for dtype in faults.DTYPES:
        scored = [(fault, runs) for fault in FAULTS if (runs := _runs_of(fault, dtype, results))]
        caught = [sum(all(map(rule, runs)) for _, runs in scored) for rule in RULES.values()]
        right = sum(all(named(fault, run) for run in runs) for fault, runs in scored)
        rows.append([f"Caught in {dtype}, of {len(scored)}", *caught])
        rows.append(["... and named first", right, *["-"] * len(COMMON_RULES)])
    for dtype in clean.DTYPES:
        runs = [result for result in counted if result.dtype == dtype]
        rows.append([f"False alarms in {dtype}, of {len(runs)}", *(sum(map(rule, runs)) for rule in RULES.values())])
    return table(["", *RULES], rows)


def _faults(results: Results) -> str:
    def cells(fault: Fault, dtype: str) -> list[str]:
        if not (runs := _runs_of(fault, dtype, results)):
            return ["not run" if dtype in fault.dtypes else "no fault", ""]
        outcomes = {run.engine: _outcome(fault, run) for run in runs}
        alike = len(set(outcomes.values())) == 1
        ours = outcomes[runs[0].engine] if alike else "; ".join(f"{name}: {text}" for name, text in outcomes.items())
        return [
            ours,
            " ".join(_letter(name, rule, runs) for name, rule in COMMON_RULES.items() if any(map(rule, runs))),
        ]

    rows = [
        [
            fault.stage,
            fault.what,
            f"`{fault.module}`" if fault.module else "",
            *cells(fault, "float32"),
            *cells(fault, "bfloat16"),
        ]
        for fault in FAULTS
    ]
    return table(["Stage", "Fault", "Module", "float32", "Others", "bfloat16", "Others"], rows)


def _letter(name: str, rule: Callable[[Result], bool], runs: Sequence[Result]) -> str:
    letter = {"Top 5": "T", "Log-probabilities": "P", "Layer outputs": "L"}[name]
    return letter if all(map(rule, runs)) else f"({letter})"


def _outcome(fault: Fault, result: Result) -> str:
    if named(fault, result):
        return result.causes[0].stage
    if alarmed(result):
        return f"**named `{result.causes[0].location}`**"
    return "**could not test**" if result.verdict is Verdict.ERROR else "**missed**"


def _margins(counted: Sequence[Result]) -> str:
    def worst(runs: Sequence[Result], statistic: str) -> str:
        shares = [(margin[statistic], run.id) for run in runs for margin in run.margins.values()]
        share, run = max(shares)
        return f"{share:.2f} ({_short(run)})"

    groups = {dtype: [r for r in counted if r.dtype == dtype and not alarmed(r)] for dtype in clean.DTYPES}
    groups |= {
        f"{dtype}, 4,096 tokens": [result for result in runs if "/4096/" in result.id] for dtype, runs in groups.items()
    }
    rows = [[name, len(runs), worst(runs, "rms"), worst(runs, "token")] for name, runs in groups.items() if runs]
    paths = Counter(path for result in counted for path in result.paths)
    taken = ", ".join(f"{path} {count}" for path, count in paths.most_common())
    return table(["", "Runs", "Worst RMS", "Worst token"], rows) + f"\n\nRuns that took each serving path: {taken}."


def _unmatched(unplanted: Sequence[Result]) -> str:
    def why(result: Result) -> str:
        if bugs := bugs_behind(result):
            return " ".join(["Engine bug:", *(bug.evidence for bug in bugs)])
        if alarmed(result):
            first = result.causes[0]
            return f"**False alarm**: {first.code} at `{first.location}`"
        return f"Could not test: {(result.reason or '').partition('. ')[0]}"

    counts = Counter((r.subject, r.engine, why(r)) for r in unplanted if r.verdict is not Verdict.MATCH)
    return table(["Family", "Engine", "Why", "Runs"], [[*key, count] for key, count in sorted(counts.items())])


def _runs_of(fault: Fault, dtype: str, results: Results) -> list[Result]:
    """Return the fault's result on each engine, or an empty list unless every engine has one."""
    ids = [fault_id(fault, dtype, engine) for engine in fault.engines if dtype in fault.dtypes]
    return [results[run] for run in ids] if all(run in results for run in ids) else []


def _short(run: str) -> str:
    _, family, label, _, engine = run.split("/")
    return f"{family}, {label}, {engine}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)
