"""The manual's commands run. tests/system/cluster/test_docs.py runs those that call helm."""

from urllib.parse import urlsplit

import pytest

from benchmarks.stack import free_port
from tests.docs.pages import PAGES, Page
from tests.docs.running import run_blocks


def without_helm(page):
    return [block for block in page.blocks_to_run() if not block.needs_helm]


@pytest.mark.long
@pytest.mark.xdist_group("smollm_server")
@pytest.mark.parametrize("page", list(filter(without_helm, PAGES)), ids=str)
def test_a_pages_blocks_run(page, smollm_server, tmp_path):
    run_blocks(without_helm(page), tmp_path, urlsplit(smollm_server.url).port)


@pytest.mark.parametrize(
    ("language", "first", "failing", "report"),
    [
        ("sh", "url=host:8000", "ls $url/8000 | cat\ntrue", "cannot access 'host:{port}/8000'"),
        ("python", "url = 'host:8000'", "raise ValueError(url)", "ValueError: host:{port}"),
    ],
    ids=["sh", "python"],
)
def test_a_planted_failing_command_is_found(tmp_path, language, first, failing, report):
    (tmp_path / "page.md").write_text(f"```{language}\n{first}\n```\n\n```{language}\n{failing}\n```\n")
    port = free_port()
    with pytest.raises(AssertionError, match=report.format(port=port)):
        run_blocks(Page(tmp_path / "page.md").blocks_to_run(), tmp_path, port)
