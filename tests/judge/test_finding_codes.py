"""docs/finding-codes.md lists exactly the codes that a finding can have.

Users' reports and baselines store these values, so the page also pins them. If a renamed code fails here, restore its
value instead of editing the page.
"""

import re
from pathlib import Path

from difftest.findings import Code
from difftest.trace.settings import Setting

PAGE = Path(__file__).parents[2] / "docs" / "finding-codes.md"


def rows_of(text):
    """Return the cells of each table row, without the header rows."""
    lines = [line for line in text.splitlines() if line.startswith("|") and not line.startswith(("| Code |", "|---"))]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def codes_in(text):
    return sorted(row[0].strip("`") for row in rows_of(text))


def test_the_page_lists_every_code_once_and_no_other():
    assert codes_in(PAGE.read_text(encoding="utf-8")) == sorted(code.value for code in (*Code, *Setting))


def test_the_settings_section_lists_exactly_the_settings():
    sections = re.split(r"^## ", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    (section,) = [section for section in sections if section.startswith("Settings\n")]
    assert codes_in(section) == sorted(setting.value for setting in Setting)


def test_every_code_has_a_meaning_and_a_next_step():
    assert [row for row in rows_of(PAGE.read_text(encoding="utf-8")) if len(row) != 3 or not all(row)] == []
