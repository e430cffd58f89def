"""The manual's links, paths and commands, and its generated pages."""

import re

import pytest

from docs import generate
from tests.docs.checks import broken_links, missing_paths, repository_paths, wrong_commands
from tests.docs.pages import PAGES, ROOT, Page


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_a_page_names_only_what_exists(page):
    problems = [*broken_links(page), *missing_paths(page), *wrong_commands(page)]
    assert not problems, "\n".join(problems)


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    linked = {path for path, _ in readme.links()}
    assert [str(page) for page in others if page.path.resolve() not in linked] == []


def test_the_pages_that_the_code_names_exist():
    missing = [
        f"{path.relative_to(ROOT)} names {name}"
        for path in repository_paths()
        if path.is_file() and path.suffix != ".md"
        for name in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", path.read_text(errors="ignore"))
        if not (ROOT / name).exists()
    ]
    assert not missing, "\n".join(missing)


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in generate.pages().items() if path.read_text() != text]
    assert not stale, "Run `make docs`, and commit the pages that it writes."


def test_planted_mistakes_are_found(tmp_path):
    (tmp_path / "page.md").write_text("""
# The `--tp` flag, again
# The `--tp` flag, again
[good](#the---tp-flag-again-1) [bad](page.md#absent) ![bad](absent.png) [outside](https://example.com/a.md)
`transom/settings/` `settings/engine.py` `settings/absent.py` `transom plan` `make absent-target`

<!-- not run: starts a server -->
```sh
transom serve --tp 2 > log   # it's fine
cat <<END
transom is no command here
END
A=b transom serve \\
  --absent-flag 1 && transom decode --page-size 48
make serve ARGS="--port 1"; python -m benchmarks.absent
```
""")
    page = Page(tmp_path / "page.md")
    problems = [*broken_links(page), *missing_paths(page), *wrong_commands(page)]
    planted = (
        "#absent",
        "absent.png",
        "absent.py",
        "--absent-flag",
        "--page-size",
        "benchmarks.absent",
        "absent-target",
    )
    assert len(problems) == len(planted), problems
    assert all(word in problem for word, problem in zip(planted, problems, strict=True)), problems
    assert page.blocks_to_run() == []
