"""Turn an engine's `measures` into the SVG shapes and table cells of report.html."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from difftest.findings import EngineResult, Stage
from difftest.trace.ranges import ranges

WIDTH, LEFT, RIGHT = 520, 62, 508
"""The width of both charts and the edges of their plot area, in SVG units."""
TOP, BOTTOM = 10, 200
_FLOOR_DECADE, _LAST_DECADE = -3, 6
_MAX_TICKS = 8
_MAX_TABLE_ROWS = 200


def figures(engine: EngineResult) -> dict[str, Any]:
    profile = engine.measures.get("profile") or {}
    return {
        "depth": _depth(profile["depth"]) if profile.get("depth") else None,
        "heat": _heat(profile["heat"]) if profile.get("heat") else None,
        "tokens": [_tokens(span) for span in profile.get("tokens", ())],
        "settings": _table(engine.measures.get(Stage.SETTINGS, {}).get("table", [])),
        "caches": _table(engine.measures.get(Stage.CACHE, {}).get("shapes", [])),
    }


def _depth(marks: list[dict[str, Any]]) -> dict[str, Any]:
    """Lay out the chart of error by depth, on a logarithmic axis. Non-finite values are drawn at the top."""
    shares = [float(mark["share"]) for mark in marks]
    decades = [math.log10(share) for share in shares if 0 < share < math.inf]
    low = max(_FLOOR_DECADE, math.floor(min([*decades, -1])))
    high = min(_LAST_DECADE, math.ceil(max([*decades, 0.5])))
    step = (RIGHT - LEFT) / len(marks)

    def height(share: float) -> float:
        decade = min(high, math.log10(max(share, 10.0**low))) if math.isfinite(share) else high
        return round(BOTTOM - (decade - low) / (high - low) * (BOTTOM - TOP), 1)

    points: list[dict[str, Any]] = [
        {"x": round(LEFT + (index + 0.5) * step, 1), "y": height(share), "over": not share <= 1, "tip": _tip(mark)}
        for index, (mark, share) in enumerate(zip(marks, shares, strict=True))
    ]
    # The rounding baseline can overflow too, and is then meaningless.
    noises = [noise if math.isfinite(noise := float(mark["noise"])) else 0.0 for mark in marks]
    band = "".join(f"V{height(noise)}H{LEFT + (index + 1) * step:.1f}" for index, noise in enumerate(noises))
    middles: dict[int, float] = {}
    for layer, run in itertools.groupby(zip(marks, points, strict=True), key=lambda pair: pair[0]["layer"]):
        if layer is not None:
            middles[layer] = round(statistics.fmean(point["x"] for _, point in run), 1)
    return {
        "points": points,
        "line": " ".join(f"{point['x']},{point['y']}" for point in points),
        "band": f"M{LEFT},{BOTTOM}{band}V{BOTTOM}z" if any(noises) else None,
        "limit": height(1),
        "bottom": BOTTOM,
        "grid": [(height(10.0**decade), f"{10.0**decade:.7g}") for decade in range(low, high + 1)],
        "ticks": [(x, layer) for layer, x in spread(list(middles.items()))],
    }


def _tip(mark: dict[str, Any]) -> str:
    side = {"in": " (input)", "out": ""}.get(mark["side"], f" ({mark['side']})")
    return (
        f"{mark['location']}{side}: relative error {float(mark['error']):g}, {float(mark['share']):g} times the limit"
    )


def _heat(heat: dict[str, Any]) -> dict[str, Any]:
    """Lay out the heat map as one SVG path per level, which keeps a page with hundreds of maps small."""
    rows, columns = heat["rows"], len(heat["rows"][0]["cells"])
    width, height = (RIGHT - LEFT) / columns, (BOTTOM - TOP) / len(rows)
    paths: dict[int, str] = {}
    for index, row in enumerate(rows):
        column = 0
        for level, run in itertools.groupby(row["cells"]):
            length = len(list(run))
            if level != ".":
                corner = f"M{LEFT + column * width:.1f},{TOP + index * height:.1f}"
                box = f"{corner}h{length * width:.1f}v{height * 0.92:.1f}h-{length * width:.1f}z"
                paths[int(level)] = paths.get(int(level), "") + box
            column += length
    levels = heat["levels"]
    return {
        "input": heat["input"],
        "paths": [(level, path, level > levels.index(1)) for level, path in sorted(paths.items())],
        "legend": [f"≤{limit:g}" for limit in levels] + [f">{levels[-1]:g}"],
        "first_over": levels.index(1) + 1,
        "layers": spread([(round(TOP + (index + 0.5) * height, 1), row["layer"]) for index, row in enumerate(rows)]),
        "ticks": spread([(round(LEFT + (at + 0.5) * width, 1), at * heat["bin"]) for at in range(columns)]),
        "decode": round(LEFT + heat["prompt"] / heat["bin"] * width, 1) if heat["prompt"] < heat["positions"] else None,
        "bottom": BOTTOM,
    }


def _tokens(span: dict[str, Any]) -> dict[str, Any]:
    def cell(token: int | None) -> dict[str, Any] | None:
        return None if token is None else {"id": token, "text": span["text"].get(str(token), "")}

    pairs = itertools.zip_longest(span["reference"], span["engine"])
    columns = [
        {"position": position, "reference": cell(ours), "engine": cell(theirs), "differs": ours != theirs}
        for position, (ours, theirs) in enumerate(pairs, span["start"])
    ]
    return {name: span[name] for name in ("input", "differs_at", "lengths")} | {"columns": columns}


def _table(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def layers(value: Any) -> Any:
        return (
            ",".join(ranges(value)) if isinstance(value, list) and all(type(item) is int for item in value) else value
        )

    return [row | {"layers": layers(row.get("layers"))} for row in rows[:_MAX_TABLE_ROWS]]


def spread(items: Sequence[Any]) -> Sequence[Any]:
    """Return evenly spaced items, few enough to label an axis."""
    return items[:: max(1, math.ceil(len(items) / _MAX_TICKS))]
