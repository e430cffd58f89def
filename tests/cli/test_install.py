"""The distribution, installed outside the checkout. Its dependencies are borrowed from this environment."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from benchmarks.stack import free_port, wait_for
from tests.services.server import is_ready

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=300, **options
    ).stdout


@pytest.mark.long
def test_a_transom_installed_from_git_serves_a_chat(tmp_path):
    """The cluster's images install a wheel."""
    pip, wanted = (sys.executable, "-m", "pip", "--quiet"), f"git+{ROOT.as_uri()}"
    venv.create(folder := tmp_path / "venv")
    call(*pip, "--python", folder / "bin/python", "install", "--no-deps", wanted)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # its own .pth files are not read
    where = call(folder / "bin/python", "-c", "import transom; print(transom.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))

    transom, port = folder / "bin/transom", free_port()
    call(transom, "checkpoint", "model", "--layout=pro", cwd=tmp_path)
    with (
        subprocess.Popen(
            [transom, "serve", "model", f"--port={port}", "--kv-memory=32MiB"], cwd=tmp_path
        ) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        try:
            wait_for(lambda: is_ready(http), 120)
            assert call(
                transom, "chat", "Hello", f"--port={port}", "--max-tokens=8", "--temperature=0"
            ).strip()
            assert "kv_report" in http.get("/page/chat.js").text
        finally:
            server.terminate()
