import logging
import os
import threading
from types import SimpleNamespace

import pytest
import torch

from transom.engine.hardware import numa

GPU = torch.device("cuda", 0)


@pytest.fixture
def bind(tmp_path, monkeypatch):
    """Binds a process that may use `allowed` to a card near `mask`. Returns each thread's new CPUs."""
    card = SimpleNamespace(pci_domain_id=0, pci_bus_id=27, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(numa, "_PCI_DEVICES", tmp_path)

    def bind(mask, allowed, device=GPU):
        if mask:
            (folder := tmp_path / "0000:1b:00.0").mkdir()
            (folder / "local_cpus").write_text(f"{mask}\n")
        bound = {}
        monkeypatch.setattr(os, "sched_getaffinity", lambda thread: allowed)
        monkeypatch.setattr(os, "sched_setaffinity", bound.__setitem__)
        numa.bind_to_gpu(device)
        return bound

    return bind


def test_every_thread_is_bound_within_the_existing_affinity(bind):
    done = threading.Event()
    (older := threading.Thread(target=done.wait, args=(60,), daemon=True)).start()
    bound = bind("00000003,000000f0", {0, 4, 5, 32, 40})
    done.set()
    assert bound[older.native_id] == bound[threading.get_native_id()] == {4, 5, 32}


@pytest.mark.parametrize(
    ("mask", "warns"),
    [("f", False), ("c", True), (None, True)],
    ids=["one node or an unknown one", "node outside the cpuset", "no such card"],
)
def test_nothing_is_bound_without_a_usable_node(bind, caplog, mask, warns):
    assert bind(mask, {0, 1}) == {}
    assert ("not bound" in caplog.text) == warns


def test_a_cpu_is_left_alone(bind, caplog):
    with caplog.at_level(logging.INFO):
        assert bind("1", {0, 1}, torch.device("cpu")) == {}
    assert not caplog.text
