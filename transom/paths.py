"""Where Transom keeps files that it can make again."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "transom")


@cache
def cache_folder(name: str) -> Path:
    """A folder under the user's cache, or a temporary one where the home folder is read-only."""
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        pass
    else:
        if os.access(folder, os.W_OK):
            return folder
    temporary = tempfile.mkdtemp(prefix="transom-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)
