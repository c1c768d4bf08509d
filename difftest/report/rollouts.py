"""Show how an RL dump's mismatch splits: lines for the terminal, and the table and chart of report.html."""

import json
import math
from typing import Any

from difftest.findings import EngineResult, Stage
from difftest.report.figures import BOTTOM, LEFT, RIGHT, TOP, spread
from difftest.report.wording import counted

_PARTS = {
    "dump_vs_trainer": "Dump against its trainer",
    "total": "Dump against the reference",
    "dump_vs_engine": "Dump against a fresh engine",
    "unexplained": "... allowing for the causes found",
    "engine_vs_reference": "Engine against the reference",
    "trainer_vs_reference": "Trainer against the reference",
    "rounding": "Rounding alone",
}
_HEADER = ("", "k3 KL", "mean gap", "ratio: min", "1%", "99%", "max", "outside 0.8-1.2")
_SHOWN_TOKENS = 3
_LEAST_DECADE = -7
_UNREADABLE = (AttributeError, ArithmeticError, LookupError, TypeError, ValueError)


def measured(engine: EngineResult) -> dict[str, Any]:
    output = engine.measures.get(Stage.OUTPUT)
    return (output.get("rollouts") if isinstance(output, dict) else None) or {}


def lines(engine: EngineResult, *, tokens: bool) -> list[str]:
    """Return the split as a table of text, followed by the worst tokens if `tokens` is set."""
    try:
        if not (found := measured(engine)):
            return []
        rows = [_HEADER, *_rows(found)]
        widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADER))]
        table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        worst = [*map(_token_line, found["worst_tokens"][:_SHOWN_TOKENS])] if tokens else []
        return [
            f"{engine.name}: {_summary(found)}",
            *table,
            *_flips(found),
            *(["Worst tokens:", *worst] if worst else []),
        ]
    except _UNREADABLE:  # `measures` is free-form, and may come from another release
        return []


def figures(engine: EngineResult) -> dict[str, Any] | None:
    if not (found := measured(engine)):
        return None
    sides = [
        side for side in ("dump", "trainer", "engine", "reference") if any(side in t for t in found["worst_tokens"])
    ]
    return {
        "summary": " ".join([_summary(found), *_flips(found)]),
        "header": _HEADER,
        "rows": _rows(found),
        "sides": sides,
        "worst": found["worst_tokens"],
        "chart": _chart(found["by_position"]),
    }


def _summary(found: dict[str, Any]) -> str:
    scored = f"{counted(found['count'], 'rollout')}, {counted(found['parts']['total']['tokens'], 'token')}."
    return scored + "".join(f" {count:,} skipped for {why}." for why, count in found["skipped"].items())


def _flips(found: dict[str, Any]) -> list[str]:
    if not (flips := found["expert_flips"]) or flips["k3_without"] is None:
        return []
    flipped = counted(flips["tokens"], "token")
    return [f"Rounding flips an expert on {flipped}. On the others its k3 KL is {flips['k3_without']:.2g}."]


def _rows(found: dict[str, Any]) -> list[tuple[str, ...]]:
    return [
        (
            label,
            *(f"{part[name]:.2g}" for name in ("k3", "mean_gap")),
            *(f"{part['ratio'][name]:.3g}" for name in ("min", "p1", "p99", "max")),
            f"{part['outside']['0.8-1.2']:.1%}",
        )
        for name, label in _PARTS.items()
        if (part := found["parts"].get(name)) and part["tokens"]
    ]


def _token_line(token: dict[str, Any]) -> str:
    values = ", ".join(
        f"{side} {token[side]:.3g}" for side in ("dump", "trainer", "engine", "reference") if side in token
    )
    before, text = (json.dumps(part, ensure_ascii=False) for part in (token["before"][-24:], token["text"]))
    return f"  {token['input']}, position {token['position']}: {text} after {before}: {values}"


def _chart(by_position: dict[str, Any]) -> dict[str, Any]:
    """Lay out the mean gap by position, on a logarithmic axis. A gap of 0 is drawn at the bottom."""
    series = by_position["mean_gap"]
    decades = [math.log10(value) for values in series.values() for value in values if value] or [_LEAST_DECADE]
    low = max(_LEAST_DECADE, math.floor(min(decades)))
    high, bins = max(low + 1, math.ceil(max(decades))), max(map(len, series.values()))

    def x(index: int) -> float:
        return round(LEFT + (index + 0.5) * (RIGHT - LEFT) / bins, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (math.log10(max(value, 10.0**low)) - low) / (high - low) * (BOTTOM - TOP), 1)

    def path(values: list[float | None]) -> str:
        """Start a new line after masked positions. A step of no length draws a lone point as a dot."""
        starts = [index == 0 or values[index - 1] is None for index in range(len(values))]
        points = ((x(index), y(value), starts[index]) for index, value in enumerate(values) if value is not None)
        return "".join(f"M{across},{up}h0" if start else f"L{across},{up}" for across, up, start in points)

    return {
        "lines": [(name, label, path(series[name])) for name, label in _PARTS.items() if any(series.get(name, ()))],
        "grid": [(y(10.0**decade), f"{10.0**decade:g}") for decade in range(low, high + 1)],
        "ticks": spread([(x(index), index * by_position["bin"]) for index in range(bins)]),
        "bottom": BOTTOM,
    }
