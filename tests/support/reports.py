"""Write given results as the reports of a run."""

from difftest.report.writer import ReportWriter


def write_reports(folder, results, gate=None):
    """Write every report, and return the path of the HTML page."""
    with ReportWriter(folder) as writer:
        writer.results, writer.gate = list(results), gate
        return writer.finish()


def write_report(folder, results):
    """Write only report.json, and return its path."""
    with ReportWriter(folder) as writer:
        writer.results = list(results)
        writer.write_json()
    return folder / "report.json"
