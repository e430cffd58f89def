"""The manual's pages, parsed."""

import re
from collections import Counter
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


class Block(NamedTuple):
    language: str
    text: str
    runs: bool  # no `<!-- not run: reason -->` stands before it

    @property
    def needs_helm(self):
        return bool(re.search(r"\bhelm\s", self.text))

    @property
    def needs_transom(self):
        return bool(re.search(r":8000\b|^\s*transom ", self.text, re.MULTILINE))


class Page:
    def __init__(self, path):
        self.path = path

    def __str__(self):
        return self.path.name

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text())

    def _inline(self, *kinds):
        return [child for token in self._tokens for child in token.children or () if child.type in kinds]

    def code_spans(self):
        return [span.content for span in self._inline("code_inline")]

    def links(self):
        """The file and anchor of each relative link and image."""
        urls = [urlsplit(t.attrs.get("href") or t.attrs["src"]) for t in self._inline("link_open", "image")]
        return [
            ((self.path.parent / unquote(url.path or self.path.name)).resolve(), unquote(url.fragment))
            for url in urls
            if not url.scheme
        ]

    def anchors(self):
        """As GitHub makes them: lower case, no punctuation, hyphens for spaces, and a number on repeats."""
        titles = [
            "".join(child.content for child in title.children)
            for opening, title in pairwise(self._tokens)
            if opening.type == "heading_open"
        ]
        counts = Counter(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)
        return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}

    def blocks(self):
        return [
            Block(token.info.strip(), token.content, not re.match(r"\s*<!-- not run: \w", before))
            for before, token in zip(["", *(t.content for t in self._tokens)], self._tokens, strict=False)
            if token.type == "fence"
        ]

    def blocks_to_run(self):
        return [block for block in self.blocks() if block.runs and block.language in ("sh", "python")]


PAGES = [
    Page(path) for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
]
