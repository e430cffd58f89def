"""The manual's helm commands run, after the blocks that may write files for them. tests/docs has the rest."""

import pytest

from benchmarks.stack import free_port
from tests.docs.pages import PAGES
from tests.docs.running import run_blocks
from tests.system.cluster.tools import PATH

WITH_HELM = [page for page in PAGES if any(block.needs_helm for block in page.blocks_to_run())]


@pytest.mark.parametrize("page", WITH_HELM, ids=str)
def test_a_pages_helm_blocks_run(page, tmp_path):
    blocks = [block for block in page.blocks_to_run() if not block.needs_transom]
    run_blocks(blocks, tmp_path, free_port(), PATH)
