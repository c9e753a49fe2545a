import re
from pathlib import Path

import pytest

from benchmarks import report

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs_and_gives_finite_results(code):
    exec(code, names := {})
    assert next(reversed(names.values())).isfinite().all()


def test_the_tables_are_those_of_the_saved_results():
    page, timings = (ROOT / "docs" / "performance.md").read_text("utf-8"), report.read()
    assert page == report.with_tables(page, timings), "run `python -m benchmarks.report`"
    assert [table for table in report.tables(timings).values() if table not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        titles = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text("utf-8"), flags=re.MULTILINE)
        assert heading in ["", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)]
