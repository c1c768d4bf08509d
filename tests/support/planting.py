"""Use the detection benchmark's faults in a test, several in one run."""

from pathlib import Path


def planting(*faults, before_start=()):
    """Return the text of a patch. Each fault is ``MODULE.FUNCTION`` in benchmarks.detection.planted.

    `before_start` holds whole calls of such functions.
    """
    modules = {fault.partition(".")[0] for fault in (*faults, *before_start)}
    lines = ["import sys", f"sys.path.append({str(Path(__file__).parents[2])!r})"]
    lines += [f"from benchmarks.detection.planted import {module}" for module in sorted(modules)]
    lines += ["def apply(model):", *(f"    {fault}(model)" for fault in faults), "    pass"]
    lines += ["def before_start():", *(f"    {call}" for call in before_start), "    pass"]
    return "\n".join(lines)


def causes(result):
    """Return the code and the location of each error that is not a consequence."""
    return {(f.code, f.location) for f in result.findings if f.severity == "error" and not f.consequence}
