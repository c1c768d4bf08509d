"""``report.html``: a single file with no scripts and no external resources."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from difftest import __version__
from difftest.findings import CaseResult, EngineResult, Stage, Verdict
from difftest.report import figures, rollouts, wording
from difftest.report.results import GateOutcome
from difftest.report.screen import escaped
from difftest.report.stage_table import VERDICT_LOOKS, mark

_WORST_FIRST = (Verdict.CRASHED, Verdict.DIVERGED, Verdict.ERROR, Verdict.EXPECTED, Verdict.SKIPPED, Verdict.MATCH)


def page(results: Sequence[CaseResult], gate: GateOutcome | None = None) -> str:
    names = list(dict.fromkeys(engine.name for result in results for engine in result.engines))
    return _template().render(
        results=sorted(results, key=lambda result: min(map(_rank, result.engines), default=0)),
        names=names,
        gate=gate,
        worst_first=lambda engines: sorted(engines, key=_rank),
    )


def _rank(engine: EngineResult) -> int:
    return _WORST_FIRST.index(engine.verdict)


def environment() -> jinja2.Environment:
    """Return an environment for the templates, in which every value is shown as text."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader("difftest.report"),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )


@cache
def _template() -> jinja2.Template:
    templates = environment()
    templates.globals |= {"wording": wording, "figures": figures, "figures_of": _figures_of, "mark": mark}
    templates.globals |= {"stages": list(Stage), "looks": VERDICT_LOOKS, "version": __version__}
    return templates.get_template("report.html")


def _figures_of(engine: EngineResult) -> dict[str, Any]:
    """Return the figures, or mark them unreadable: `measures` is free-form, and may come from another release."""
    try:
        return figures.figures(engine) | {"rollouts": rollouts.figures(engine)}
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError):
        return {"unreadable": True}


def _as_text(value: Any) -> Any:
    if isinstance(value, Markup):
        return value
    return "" if value is None else escaped(str(value), keep="\n")
