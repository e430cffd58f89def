import json
import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from transom.engine.hardware import numa

GPU = "0000:1b:00.0"
CPUS = sorted(os.sched_getaffinity(0))
FOREIGN_CPU = CPUS[-1] + 1

BIND_AND_REPORT = """
import json, logging, os, sys, threading
from pathlib import Path
from transom.engine.hardware.numa import bind_to_pci_device

logging.basicConfig(level=logging.INFO)
older = threading.Thread(target=threading.Event().wait, args=(60,), daemon=True)
older.start()
bind_to_pci_device(sys.argv[1], Path(sys.argv[2]))
maps = Path("/proc/self/numa_maps")
policy = maps.read_text().split()[1] if maps.exists() else None
print(json.dumps([[sorted(os.sched_getaffinity(thread)) for thread in (0, older.native_id)], policy]))
"""


def make_tree(root, gpu_node, *cpu_lists):
    files = {f"sys/devices/system/node/node{node}/cpulist": cpus for node, cpus in enumerate(cpu_lists)}
    files["sys/devices/system/node/online"] = ",".join(map(str, range(len(cpu_lists))))
    files[f"sys/bus/pci/devices/{GPU}/numa_node"] = gpu_node
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


@pytest.fixture
def calls(monkeypatch):
    """What would have been asked of the kernel."""
    made = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread, cpus: made.append(cpus))
    monkeypatch.setattr(numa, "_system_call", lambda name, *arguments: made.append(name))
    return made


def test_a_gpus_node_and_its_cpus_are_read(tmp_path):
    root = make_tree(tmp_path, 1, "0-3", "4-5,9,12-13", "")
    assert numa.online_nodes(root) == {0, 1, 2}
    assert numa.cpus_of(numa.node_of(GPU, root), root) == {4, 5, 9, 12, 13}
    assert numa.cpus_of(2, root) == set()


@pytest.mark.parametrize(
    "tree",
    [(0, CPUS[0]), (-1, CPUS[0], FOREIGN_CPU), (1, CPUS[0], FOREIGN_CPU), None],
    ids=["one node", "unknown node", "node outside the cpuset", "no NUMA"],
)
def test_nothing_is_bound_without_a_usable_node(tmp_path, calls, tree):
    numa.bind_to_pci_device(GPU, make_tree(tmp_path, *tree) if tree else tmp_path)
    assert calls == []


def test_a_refused_memory_policy_leaves_the_threads_bound(tmp_path, calls, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(numa, "_system_call", refuse)
    numa.bind_to_pci_device(GPU, make_tree(tmp_path, 1, FOREIGN_CPU, CPUS[0]))
    assert calls and all(cpus == {CPUS[0]} for cpus in calls)


def test_the_pci_address_is_spelt_as_in_sysfs(monkeypatch):
    card = SimpleNamespace(pci_domain_id=0, pci_bus_id=27, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert numa.pci_address(torch.device("cuda", 0)) == GPU


def test_a_cpu_is_left_alone_and_a_failure_is_only_logged(calls, caplog):
    with caplog.at_level(logging.INFO):
        numa.bind_to_gpu(torch.device("cpu"))
        assert not caplog.text
        numa.bind_to_gpu(torch.device("cuda", 99))
    assert "not bound" in caplog.text and calls == []


@pytest.mark.skipif(len(CPUS) < 2, reason="one CPU cannot show a binding")
def test_every_thread_is_bound_within_the_existing_affinity(tmp_path):
    root = make_tree(tmp_path, 0, f"{CPUS[-1]}-{FOREIGN_CPU}", CPUS[0])
    command = [sys.executable, "-c", BIND_AND_REPORT, GPU, root]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    affinities, policy = json.loads(result.stdout)
    assert affinities == [[CPUS[-1]], [CPUS[-1]]]
    assert policy == "prefer:0" or "memory policy left as it is" in result.stderr
