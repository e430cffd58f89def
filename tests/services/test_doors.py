"""Who may read what from a router. These routers never get a worker."""

from contextlib import ExitStack, suppress

import httpx
import pytest

from benchmarks.stack import wait_for
from tests.services.server import Server
from transom.errors import SetupError
from transom.serving.http import bind
from transom_router.settings import RouterSettings

KEYS = {
    "both": ["--api-key=tenant", "--admin-key=admin"],
    "tenants": ["--api-key=tenant"],
    "admin": ["--admin-key=admin"],
}


def listens(http):
    with suppress(httpx.TransportError):
        return http.get("/health").is_success


@pytest.fixture(scope="module")
def routers(mimo_folder):
    with ExitStack() as stack:
        port = stack.enter_context(bind("127.0.0.1", 0)).getsockname()[1]  # it never listens
        start, absent = Server(mimo_folder).service, f"--decode-url=http://127.0.0.1:{port}"
        routers = {name: stack.enter_context(start("router", absent, *KEYS[name]))[1] for name in KEYS}
        wait_for(lambda: all(map(listens, routers.values())), 120)
        yield routers


@pytest.mark.parametrize(
    ("keys", "statuses"),
    [
        ("both", {"": 401, "wrong": 401, "tenant": 403, "admin": 200}),
        ("tenants", {"": 401, "wrong": 401, "tenant": 403, "admin": 401}),
        ("admin", {"": 403, "wrong": 403, "tenant": 403, "admin": 200}),
    ],
)
@pytest.mark.parametrize("header", ["authorization", "x-api-key", "api-key"])
def test_only_the_admin_key_reads_the_status(routers, keys, statuses, header):
    for key, status in statuses.items():
        given = {header: f"Bearer {key}" if header == "authorization" else key} if key else {}
        answer = routers[keys].get("/status", headers=given)
        assert answer.status_code == status and ("127.0.0.1" in answer.text) == (status == 200)


def test_the_admin_key_also_uses_the_api_and_alone_does_not_close_it(routers):
    assert routers["both"].get("/v1/models", headers={"x-api-key": "admin"}).is_success
    assert routers["admin"].get("/v1/models").is_success


@pytest.mark.parametrize("key", ["", " ", "two keys", "tenant"])
def test_an_admin_key_that_is_blank_or_a_tenants_is_refused(key):
    with pytest.raises(SetupError, match="--admin-key"):
        RouterSettings(api_key=("tenant",), admin_key=key)


def test_a_router_that_starts_before_its_workers_lets_clients_hear_when_to_retry(routers):
    http = routers["admin"]
    wait_for(lambda: http.get("/accepting").is_success)
    assert http.get("/ready").status_code == 503
    answer = http.post("/v1/completions", json={"prompt": "hello", "stream": True})
    assert answer.status_code == 503 and int(answer.headers["retry-after"]) > 0
