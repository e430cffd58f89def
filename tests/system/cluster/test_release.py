"""What a fresh install gives."""

import json

import pytest

from benchmarks.stack import wait_for
from tests.services.server import Server
from tests.system.cluster.load import picture
from tests.system.cluster.release import KEY, NAME, NAMESPACE, url_of
from tests.system.cluster.tools import Failed


def in_pod(release, role, *command):
    return release.kubectl("exec", f"deployment/{NAME}-{role}", "--", *command)


def test_a_chat_through_the_service_moves_kv_between_pods(release):
    messages = [{"role": "user", "content": "What is the capital of France? " * 8}]
    options = {"messages": messages, "temperature": 0, "max_tokens": 32, "extra_body": {"ignore_eos": True}}
    answer = release.client().chat.completions.create(model="/cache/mimo", **options)

    urls = {worker["id"]: worker["url"] for worker in release.workers()}
    for role in ("prefill", "decode"):
        assert [urls[answer.kv_report[f"{role}_worker"]]] == list(map(url_of, release.pods(role)))
    assert answer.kv_report["transferred_bytes"] > 0
    flags = ("--prefill=0", "--encoder=0", "--local-prefill-tokens=4096", "--kv-memory=64MiB", "--mtp=0")
    with Server(release.cluster.folder / "models/mimo", *flags) as alone:
        expected = alone.client.chat.completions.create(model=alone.model, **options)
    assert answer.choices[0].message.content == expected.choices[0].message.content != ""


def test_helm_test_passes_and_the_notes_name_real_objects(release):
    assert '"prefill_worker":"prefill-' in release.helm("test", NAME, "--logs")
    commands = [
        line.split()[1:] for line in release.notes.splitlines() if "kubectl" in line and "--replicas" in line
    ]
    assert len(commands) == 4
    for command in commands:
        release.cluster.kubectl(*command, "--dry-run=server")


def test_the_service_shows_a_tenant_neither_metrics_nor_workers(release):
    assert release.http.get("/metrics").status_code == 404
    assert release.http.get("/status", headers={"x-api-key": KEY}).status_code == 403


def test_one_id_follows_a_request_through_json_logs_that_hold_no_text(release):
    content = [{"type": "text", "text": "my secret recipe " * 5}, picture("logs")]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 24, "ignore_eos": True}
    answer = release.http.post("/v1/chat/completions", json=body)
    refusal = release.http.post("/v1/chat/completions", json=body | {"model": "my secret recipe"})
    assert "my secret recipe" in refusal.text
    wait_for(lambda: refusal.headers["x-request-id"] in "".join(release.logs("router")))

    for role in ("router", "encoder", "prefill", "decode"):
        events = list(map(json.loads, release.logs(role)))
        own = [event for event in events if event.get("request_id") == answer.headers["x-request-id"]]
        assert {event["service"] for event in own} == {role}
        assert "secret recipe" not in str(events)
        assert answer.json()["choices"][0]["message"]["content"][:12] not in str(events)


def test_pods_have_what_they_need_and_no_more(release):
    assert in_pod(release, "decode", "id", "-u").strip() == "10001"
    assert in_pod(release, "decode", "df", "--output=size", "-m", "/dev/shm").split()[-1] == "128"
    assert "TRANSOM_PORT" not in in_pod(release, "decode", "env")
    installed = in_pod(release, "router", "pip", "list")
    assert "tokenizers" in installed and "torch" not in installed and "nixl" not in installed
    with pytest.raises(Failed, match="No such file"):
        in_pod(release, "decode", "ls", "/var/run/secrets/kubernetes.io")
    rules = release.kubectl(
        "auth", "can-i", "--list", f"--as=system:serviceaccount:{NAMESPACE}:{NAME}-router"
    )
    granted = [
        line.split() for line in rules.splitlines()[1:] if line[0] != " " and "selfsubject" not in line
    ]
    assert granted == [["endpointslices.discovery.k8s.io", "[]", "[]", "[list", "watch]"]]


def test_nixl_listens_only_in_its_range(release):
    rows = [line.split() for line in in_pod(release, "prefill", "cat", "/proc/net/tcp").splitlines()[1:]]
    ports = {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"} - {8000}
    assert ports and all(20000 <= port < 21000 for port in ports)
