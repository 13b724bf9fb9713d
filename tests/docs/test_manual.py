"""The README and the manual: their links, the specs that they show, and the words that readers search for."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from paceline.spec import chain, parse_job, parse_yaml
from paceline.spec.sweep import parse_sweep

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = {
    path: MarkdownIt("commonmark").enable("table").parse(path.read_text())
    for path in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))


def headings(page):
    tokens = PAGES[page]
    return [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]


def anchors(page):
    """As GitHub makes them: lower case, with no punctuation, and with hyphens for spaces."""
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings(page)]


def relative_links(page):
    """The path and the anchor of each link or picture that points into the repository."""
    inline = [child for token in PAGES[page] for child in token.children or []]
    targets = [urlsplit(url) for each in inline if (url := each.attrGet("href") or each.attrGet("src"))]
    return [((page.parent / to.path).resolve() if to.path else page, to.fragment) for to in targets if not to.scheme]


def code_blocks(page, language):
    return [token.content for token in PAGES[page] if token.type == "fence" and token.info == language]


@each_page
def test_every_relative_link_leads_to_a_file_and_to_one_heading(page):
    links = relative_links(page)
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links if anchor and anchors(path).count(anchor) != 1] == []


@pytest.mark.parametrize("index", [ROOT / "README.md", DOCS / "README.md"], ids=["README", "manual"])
def test_the_index_leads_to_every_page(index):
    assert set(DOCS.glob("*.md")) - {index} - {path for path, _ in relative_links(index)} == set()


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(code_blocks(page, "yaml"), start=1)
        if not text.startswith(("scrape_configs:", "apiVersion:"))  # Prometheus's and Kubernetes' files
    ],
)
def test_every_job_spec_that_is_shown_is_valid(text):
    document = parse_yaml(text.encode())
    specs = chain.members(document) if chain.is_chain(document) else {}
    ids = {name: f"job-{number:012x}" for number, name in enumerate(specs)}
    for spec in chain.linked(specs, ids).values() or [document]:
        parse_sweep(spec) if "sweep" in spec else parse_job(spec)


@pytest.mark.parametrize(
    ("term", "page"),
    [
        ("gradient accumulation", "distributed.md"),
        ("micro-batch", "distributed.md"),
        ("mixed precision", "distributed.md"),
        ("DDP", "distributed.md"),
        ("learning-rate finder", "training.md"),
        ("EMA", "training.md"),
        ("gradient clipping", "training.md"),
        ("early stopping", "training.md"),
        ("fine-tun", "training.md"),
        ("transfer learning", "training.md"),
        ("gang scheduling", "scheduling.md"),
        ("backfill", "scheduling.md"),
        ("fair share", "scheduling.md"),
        ("preemption", "scheduling.md"),
    ],
)
def test_a_search_for_the_usual_term_finds_a_heading_on_one_page(term, page):
    word = re.compile(rf"\b{term}", re.IGNORECASE)
    assert [path.name for path in PAGES if any(map(word.search, headings(path)))] == [page]
