"""Every link between the pages leads to a file and a heading that exist."""

import re
from pathlib import Path

import pytest

from benchmarks import tables
from difftest.case import load_case
from difftest.hunt import ledger

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_is_broken(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_generated_tables_follow_the_ledger():
    assert [path.name for path, text in tables.pages().items() if path.read_text(encoding="utf-8") != text] == []


def test_each_published_finding_has_its_case_and_a_silent_one_its_cause():
    findings = ledger.read(ROOT / "reports/ledger.json").findings
    assert findings
    assert [bug.id for bug in findings if load_case(ROOT / "reports" / bug.case).model.tiny != bug.types[0]] == []
    assert [bug.id for bug in findings if bug.silent and not bug.cause] == []
