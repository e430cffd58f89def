"""Downloads, from servers that the tests start on loopback."""

import asyncio
import gzip
import time
from ipaddress import ip_address, ip_network
from itertools import repeat

import pytest

from tests.encoder.web import site
from transom.errors import MediaError, SetupError
from transom_encoder.fetch import Fetcher, is_allowed
from transom_encoder.settings import MediaSettings


def fetch(url, **settings):
    fetcher = Fetcher(MediaSettings(**{"allow_private_media": "127.0.0.1"} | settings))
    return asyncio.run(fetcher.fetch(url)).open().read()


@pytest.fixture
def web():
    with site() as server:
        yield server


def test_redirects_names_passwords_and_compression_work_and_no_cookie_is_kept(web):
    target = web.add((200, {"content-encoding": "gzip"}, [gzip.compress(b"picture")]))
    web.files["/a%20b/%C3%A9?x=%2F"] = (302, {"location": f"/{target[-1]}", "set-cookie": "a=b"}, [])
    host = f"localhost:{web.server_port}"
    assert fetch(f"http://me:word@{host}/a b/é?x=%2F#top") == b"picture"
    for _, headers in web.seen:
        headers = {name.lower(): value for name, value in headers.items()}
        assert (headers["host"], headers["authorization"]) == (host, "Basic bWU6d29yZA==")
        assert "cookie" not in headers


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "127.1", "[::ffff:127.0.0.1]"])
def test_a_private_address_is_refused_however_it_is_spelled(web, host):
    with pytest.raises(MediaError, match="private address"):
        fetch(web.add(b"secret").replace("127.0.0.1", host), allow_private_media="")
    assert not web.seen


def test_a_redirect_to_a_private_address_is_refused_unless_that_is_allowed_too(web):
    with site("127.0.0.2") as inner:
        url = web.add((307, {"location": inner.add(b"secret")}, []))
        with pytest.raises(MediaError, match="private address"):
            fetch(url)
        assert not inner.seen
        assert (
            fetch(url, allow_private_media="127.0.0.0/30")
            == fetch(url, allow_private_media="all")
            == b"secret"
        )


def test_addresses_are_told_apart_without_any_connection():
    private = (
        "0.0.0.0 10.1.2.3 100.64.0.1 169.254.0.1 172.16.0.1 192.168.1.1 224.0.0.1 :: ::1 fc00::1 fe80::1"
    )
    hidden = "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::a00:1 fec0::1"
    assert not any(is_allowed(ip_address(address), []) for address in f"{private} {hidden}".split())
    assert all(is_allowed(ip_address(address), []) for address in ("1.2.3.4", "2a00::1", "64:ff9b::102:304"))
    assert is_allowed(ip_address("10.1.2.3"), [ip_network("10.0.0.0/8")])
    with pytest.raises(SetupError, match="--allow-private-media"):
        MediaSettings(allow_private_media="yes")


def dripping():
    for _ in range(100):
        time.sleep(0.05)
        yield b"x"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, {}, []), "status 404"),
        ((200, {"content-length": "2000000"}, []), "over the limit of 1,000,000 bytes"),
        ((200, {}, repeat(bytes(1 << 16))), "over the limit"),
        ((200, {"content-encoding": "gzip"}, [gzip.compress(bytes(3 << 20))]), "over the limit"),
        ((200, {"content-length": "9"}, [b"cut"]), "the download failed"),
        ((200, {}, dripping()), "took over 2 s"),
        ((302, {"location": "/0"}, []), "redirected over 10 times"),
        ((302, {"location": "file:///nothing"}, []), "must be http, https or data"),
        ((302, {"location": "http://127.0.0.1:port"}, []), "not valid"),
    ],
)
def test_a_bad_download_names_its_cause(web, answer, cause):
    with pytest.raises(MediaError, match=cause):
        fetch(web.add(answer), max_media_bytes="1MB", download_timeout=2)
