"""Runs a page's blocks as a reader would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.docs.pages import ROOT

# With -x, and Python's traceback, the output shows which line failed.
_INTERPRETERS = {"sh": ("bash", "-euxo", "pipefail"), "python": (sys.executable,)}


def run_blocks(blocks, folder, port, path=os.defpath):
    """Blocks of one language share a process, so each may continue the one before.

    `port` stands in for 8000. The blocks get no key, proxy or kubeconfig from the caller's environment.
    """
    shutil.copytree(ROOT / "charts", folder / "charts")
    (folder / ".curlrc").write_text("fail-with-body\n")  # or curl would succeed on an HTTP error
    variables = {
        "HOME": str(folder),
        "PATH": f"{Path(sys.executable).parent}:{path}",
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "TRANSOM_PORT": str(port),
        "KUBECONFIG": os.devnull,
        "HF_HUB_OFFLINE": "1",
    }
    for language in dict.fromkeys(block.language for block in blocks):
        text = "\n".join(block.text for block in blocks if block.language == language)
        script = folder / f"blocks.{language}"
        script.write_text(re.sub(r"(:|--port[ =]|\b(?:port|TRANSOM_PORT)=)8000\b", rf"\g<1>{port}", text))
        result = subprocess.run(
            ["timeout", "180", *_INTERPRETERS[language], script],  # which also ends the script's children
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode:
            raise AssertionError(f"a block ended with status {result.returncode}:\n{result.stdout[-6000:]}")
