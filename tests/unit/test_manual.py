"""The manual's links lead somewhere, and they lead to every page."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from eglab.paths import REPO

README = REPO / "README.md"
PAGES = [README, *sorted(REPO.glob("docs/**/*.md")), *sorted(REPO.glob("etc/*/README.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """GitHub drops a heading's punctuation, and numbers the headings that repeat."""
    headings = re.findall(r"^#+ (.+)", re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", prose(page)), re.M)
    slugs = Counter(re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{repeat}" if repeat else slug for slug, count in slugs.items() for repeat in range(count)}


def links(page):
    """Each relative link or picture: as it is written, the file that it names, and its anchor."""
    for written in re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        url = urlsplit(written)
        if not url.scheme:
            yield written, (page.parent / unquote(url.path)).resolve() if url.path else page, url.fragment


def broken_links(page):
    return [
        written
        for written, file, anchor in links(page)
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file))
    ]


def reachable_from(start):
    found, unread = {start}, [start]
    while unread:
        new = {file for _, file, _ in links(unread.pop())} - found
        found |= new
        unread += [file for file in new if file.suffix == ".md" and file.exists()]
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_every_link_anchor_and_picture_resolves(page):
    assert broken_links(page) == []


def test_every_page_and_picture_can_be_reached_from_the_readme():
    assert {*PAGES, *REPO.glob("docs/**/*.png")} - reachable_from(README) == set()


def test_the_checks_find_what_is_broken_and_nothing_else(tmp_path):
    (tmp_path / "other.md").write_text("# The `%kernel` command\n## Twice\n## Twice\n```sh\n# A comment\n```\n")
    (tmp_path / "unlinked.md").write_text("# Unlinked\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n[a](#top) [b](other.md#the-kernel-command) [c](other.md#twice-1) [d](https://jupyter.org/no.md)\n"
        "`[e](in-code.md)` [f](#bottom) [`g`](gone.md) ![h](gone.png) [i](other.md#a-comment)\n"
    )
    assert broken_links(page) == ["#bottom", "gone.md", "gone.png", "other.md#a-comment"]
    assert {file.name for file in reachable_from(page) if file.exists()} == {"page.md", "other.md"}
