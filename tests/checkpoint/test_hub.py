"""Which files come from the hub, and what is asked of it once they are cached."""

import json
from pathlib import Path

import pytest

from tests.seeded.published_mimo import REAL_CONFIGS
from tests.services.hub import MODEL, Hub

ROUTER, WORKER = (f"fetch_model('{MODEL}', weights={weights})" for weights in (False, True))
TEXT = {"tokenizer.json": b"{}", "chat_template.jinja": b"hi"}
BPE = {"vocab.json": b"{}", "merges.txt": b"a b"}
WEIGHTS = {"model.safetensors": b"weights", "model_mtp.safetensors": b"drafts"}
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(next(iter(REAL_CONFIGS.values()))))
    return folder


def fetched(result):
    assert result.returncode == 0, result.stderr
    return {path.name for path in Path(result.stdout.strip()).iterdir()} - {"config.json"}


def test_each_service_fetches_only_its_files_and_then_asks_only_for_the_commit_and_its_list(hub, folder):
    hub.push(folder, TEXT | BPE | WEIGHTS | {"pytorch_model.bin": b"pickle"})
    assert fetched(hub.fetch(ROUTER)) == {*TEXT}
    assert "fetching its model" in hub.fetch(WORKER, **OFFLINE).stderr
    assert fetched(hub.fetch(WORKER)) == {*TEXT, *WEIGHTS}
    hub.requests.clear()
    assert fetched(hub.fetch(WORKER)) == {*TEXT, *WEIGHTS}
    assert len(hub.requests) == 2


def test_offline_a_cache_that_lacks_only_extras_will_do(hub, folder):
    hub.push(folder, BPE | WEIGHTS)
    snapshot = Path(hub.fetch(WORKER).stdout.strip())
    (snapshot / "model_mtp.safetensors").unlink()
    assert fetched(hub.fetch(WORKER, **OFFLINE)) == {*BPE, "model.safetensors"}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": b"pickle"}, "only pickled weights"),
        ({"model.safetensors": None, "model_mtp.safetensors": None}, "fetching its model.safetensors"),
        ({"config.json": None}, "fetching its config.json"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_before_any_weights_come(hub, folder, files, reason):
    held = hub.commits[hub.push(folder, TEXT | WEIGHTS | files)]
    assert reason in hub.fetch(WORKER).stderr
    weights = tuple(name for name in held if name.endswith((".safetensors", ".bin")))
    assert not [path for path in hub.requests if path.endswith(weights)]
