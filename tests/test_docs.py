"""The examples in the manual run, and the manual's links lead somewhere."""

import re

import pytest

from docs.examples import PAGES, ROOT, run

pytestmark = pytest.mark.usefixtures("optimized")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8")],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_the_examples_of_a_page_run(page):
    # The last digits of an output depend on the processor, so it is only checked to be there.
    assert "```text\n```" not in run(page)


def leads_somewhere(page, file, anchor):
    target = page.parent / file if file else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    links = [
        (page, *link)
        for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("notebooks/*.ipynb")]
        for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("jaxhllm/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    named = {name for file in sources for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
