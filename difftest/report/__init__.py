"""Render results: the terminal view, ``report.json``, ``report.html``, ``summary.md`` and ``junit.xml``."""
