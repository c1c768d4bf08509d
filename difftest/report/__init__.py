"""Render results: ``report.json`` and the terminal view."""
