"""Every link between the documentation pages leads to an existing file and heading."""

import itertools
import re

from helpers import REPOSITORY_ROOT
from markdown_it import MarkdownIt

PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")])
SOURCE_DIRECTORIES = ("fl_crypt", "strategies", "clients", "conf", "scripts")


def parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def list_local_links(page):
    """Return the targets of a page's links and images, except for URLs."""
    inline_tokens = [child for token in parse_tokens(page) for child in token.children or ()]
    targets = [token.attrGet("href") or token.attrGet("src") for token in inline_tokens]
    return [target for target in targets if target and "://" not in target]


def list_anchors(page):
    """Return the anchors that GitHub generates for a page's headings."""
    titles = [
        next_token.content
        for token, next_token in itertools.pairwise(parse_tokens(page))
        if token.type == "heading_open"
    ]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def find_broken_links(page):
    for link in list_local_links(page):
        file_name, _, anchor = link.partition("#")
        target = page.parent / file_name if file_name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            yield link


def test_pages_have_no_broken_link():
    assert [(page.name, link) for page in PAGES for link in find_broken_links(page)] == []


def test_find_broken_links_detects_missing_file_heading_and_image(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`'s c\n[1](#a-bs-c) [2](page.md#d) ![3](e.svg)\n\n| [4](f.md) |\n|---|\n"
    )
    assert list(find_broken_links(page)) == ["page.md#d", "e.svg", "f.md"]


def test_readme_links_to_every_page():
    links = list_local_links(REPOSITORY_ROOT / "README.md")
    linked_pages = {REPOSITORY_ROOT / link.partition("#")[0] for link in links}
    assert set(REPOSITORY_ROOT.glob("docs/**/*.md")) - linked_pages == set()


def test_source_refers_only_to_existing_pages():
    source_paths = [
        path
        for directory in SOURCE_DIRECTORIES
        for path in (REPOSITORY_ROOT / directory).rglob("*")
        if path.suffix in (".py", ".yaml")
    ]
    page_names = {
        name for path in source_paths for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())
    }
    assert page_names
    assert {name for name in page_names if not (REPOSITORY_ROOT / name).exists()} == set()
