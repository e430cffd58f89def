"""Where workers are: URLs from flags, and from a file that may change while the router runs."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from transom.errors import SetupError
from transom.text import decode_text
from transom.wire.status import Role
from transom_router.discovery.links import Listing

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_MOST_FILE_BYTES = 1 << 20
_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode", "encoder": "encoder"}


def listing(role: Role, url: str) -> Listing:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or set(url) & set(" ,;\"'#?"):
        raise SetupError(f"a worker's URL must look like http://HOST:PORT, not {url!r}")
    return Listing(role, parts.geturl().rstrip("/"))


def read_workers_file(path: Path) -> list[Listing]:
    """Each line is a role and a URL. `#` starts a comment."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read --workers-file {path}: {error.strerror}") from error
    if len(raw) > _MOST_FILE_BYTES:
        raise SetupError(f"{path} is over {_MOST_FILE_BYTES >> 20} MiB, so it is no list of workers")
    listings = []
    for number, line in enumerate(decode_text(raw).splitlines(), 1):
        try:
            match line.partition("#")[0].split():
                case [role, url] if role.lower() in _ROLES:
                    listings.append(listing(_ROLES[role.lower()], url))
                case [_, *_]:
                    raise SetupError(
                        f"expected 'prefill URL', 'decode URL' or 'encoder URL', not {line[:100]!r}"
                    )
        except SetupError as error:
            raise SetupError(f"{path}, line {number}: {error}") from None
    return listings


async def watch_workers_file(path: Path, apply: Callable[[list[Listing]], None]) -> None:
    """A change counts once two reads agree, so a half-written file does no harm. Nor does a bad one."""
    previous: list[Listing] | str | None = None
    reported = None
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            current: list[Listing] | str = await asyncio.to_thread(read_workers_file, path)
        except SetupError as error:
            current = str(error)
        if current == previous != reported:
            reported = current
            if isinstance(current, str):
                logger.error("keeping the workers that are known: %s", current)
            else:
                apply(current)
        previous = current
