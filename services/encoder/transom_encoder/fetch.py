"""Downloads a user's URL. It connects only to addresses that it has checked, at every redirect."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from importlib.metadata import version
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

import httpx

from transom.errors import MediaError
from transom_encoder.files.blob import Blob
from transom_encoder.settings import MediaSettings

_MOST_REDIRECTS, _MOST_DOWNLOADS = 10, 64
_CONNECT_SECONDS = 10
_CARRY_IPV4 = (IPv6Network("64:ff9b::/96"), IPv6Network("::ffff:0:0/96"))


def is_allowed(address: IPv4Address | IPv6Address, networks: Sequence[IPv4Network | IPv6Network]) -> bool:
    if isinstance(address, IPv6Address):
        carries = any(address in network for network in _CARRY_IPV4)
        address = IPv4Address(address.packed[-4:]) if carries else address.sixtofour or address
    special = address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
    return (address.is_global and not special) or any(address in network for network in networks)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise MediaError(f"the file is over the limit of {limit:,} bytes (--max-media-bytes)")


async def spool(chunks: AsyncIterator[bytes], limit: int) -> Blob:
    blob = Blob()
    async for chunk in chunks:
        check_size(blob.size + len(chunk), limit)
        blob.append(chunk)
    return blob


class Fetcher:
    """It keeps no connection and no cookie, so nothing passes from one user's download to another's."""

    def __init__(self, settings: MediaSettings) -> None:
        self._networks, self._limit = settings.allowed_networks(), settings.size("max_media_bytes")
        self._seconds = settings.download_timeout
        self._places = asyncio.Semaphore(_MOST_DOWNLOADS)
        self._resolvers = ThreadPoolExecutor(_MOST_DOWNLOADS, "resolve")  # a lookup cannot be cancelled
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
        self._headers = {"user-agent": f"Transom/{version('transom')}", "accept": "*/*"}

    async def fetch(self, text: str) -> Blob:
        try:
            async with self._places, asyncio.timeout(self._seconds):
                return await self._follow(httpx.URL(text))
        except TimeoutError:
            raise MediaError(f"the download took over {self._seconds:g} s (--download-timeout)") from None
        except (httpx.InvalidURL, UnicodeError) as error:
            raise MediaError(f"the URL is not valid: {error}") from error
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise MediaError(f"the download failed: {str(error) or type(error).__name__}") from error

    async def _follow(self, url: httpx.URL) -> Blob:
        for _ in range(1 + _MOST_REDIRECTS):
            async with aclosing(await self._get(url)) as response:
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if not response.is_success:
                    raise MediaError(f"the download failed with status {response.status_code}")
                if (length := response.headers.get("content-length", "")).isdecimal():
                    check_size(int(length), self._limit)
                # Other encodings, and nested ones, can expand a chunk without bound.
                if response.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
                    return await spool(response.aiter_bytes(), self._limit)
                return await spool(response.aiter_raw(), self._limit)
        raise MediaError(f"the download was redirected over {_MOST_REDIRECTS} times")

    async def _get(self, url: httpx.URL) -> httpx.Response:
        """A name is resolved once, so it cannot lead elsewhere after the check."""
        if url.scheme not in ("http", "https") or not url.raw_host or not 0 <= (url.port or 0) < 65536:
            raise MediaError("a URL must be http, https or data, with a valid host and port")
        host = url.raw_host.decode()
        headers = self._headers | {"host": url.netloc.decode()}
        extensions = {"sni_hostname": host, "timeout": {"connect": _CONNECT_SECONDS}}
        for address in (addresses := await self._resolve(host)):
            request = httpx.Request(
                "GET", url.copy_with(host=address), headers=headers, extensions=extensions
            )
            if url.userinfo:
                next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
            try:
                response = await self._transport.handle_async_request(request)
                break
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if address == addresses[-1]:
                    raise
        response.request = request
        return response

    async def _resolve(self, host: str) -> list[str]:
        try:
            found = await asyncio.get_running_loop().run_in_executor(
                self._resolvers, socket.getaddrinfo, host, None, socket.AF_UNSPEC, socket.SOCK_STREAM
            )
        except OSError as error:
            raise MediaError(f"the host {host[:100]!r} cannot be found: {error.strerror}") from error
        addresses = dict.fromkeys(str(entry[4][0]) for entry in found)
        if not (allowed := [each for each in addresses if is_allowed(ip_address(each), self._networks)]):
            raise MediaError(f"the host {host[:100]!r} has a private address (--allow-private-media)")
        return allowed
