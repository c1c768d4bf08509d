"""Write given results as the reports of a run."""

from difftest.report.writer import ReportWriter


def write_reports(folder, results, gate=None):
    """Return the HTML page."""
    with ReportWriter(folder) as writer:
        writer.results, writer.gate = list(results), gate
        return writer.finish()


def write_report(folder, results):
    """Return report.json."""
    with ReportWriter(folder) as writer:
        writer.results = list(results)
        writer.write_json()
    return folder / "report.json"
