"""Mixed traffic while one service after another is killed, frozen or restarted."""

import os
import random
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.stack import wait_for
from tests.services.server import frozen, uses_of
from tests.system.soak.fleet import LINK_TIMEOUT, WORKER_ROLES, Fleet
from tests.system.soak.traffic import Traffic
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.write import write_checkpoint

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", 20))
ROLES = ("router", *WORKER_ROLES, "store")
_CLIENTS, _REQUESTS = 8, 60
_MOST_GROWTH = 1.1  # over the second half


def disturb(fleet, traffic, role, fault, rng):
    """The first service of each role is only ever frozen, so that a leak has time to show."""
    if fault == "freeze":
        with frozen(rng.choice(rng.choice(fleet.of(role)).processes())):
            time.sleep(rng.uniform(0.25, 2) * LINK_TIMEOUT)
        time.sleep(1)  # routers that were frozen have yet to find their links dead
    else:
        victim = fleet.of(role)[-1]
        traffic.routers = [router for router in fleet.of("router") if router is not victim]
        time.sleep(0.5)  # a load balancer's notice, which streams outlast
        fleet.restart(victim, gracefully=fault == "restart")
    fleet.await_whole()
    traffic.routers = fleet.of("router")


def memory(fleet):
    """In MiB, by role, with the id of the process that had it."""
    survivors = {role: fleet.of(role)[0] for role in ROLES if role != "store"}
    return {
        role: (service.process.pid, sum(p.memory_info().rss for p in service.processes()) >> 20)
        for role, service in survivors.items()
    }


def is_idle(worker):
    held = [use["pinned"] for use in uses_of(worker, "", "host_")]
    # Mooncake may keep host pages in quarantine for good.
    held += [use["quarantined"] for use in uses_of(worker, "")]
    return not (worker["running"] or worker["waiting"] or any(held))


def was_aborted_by_ucx(service):
    """The one crash that is known, over TCP, when a reader is killed."""
    return service.role in ("prefill", "decode") and "libuct" in service.log.read_text(errors="replace")


def test_no_wrong_token_no_hang_and_no_leak(tmp_path):
    write_checkpoint(model := tmp_path / "model", CheckpointSettings())
    rng, stop, faults, samples = random.Random(0), threading.Event(), Counter(), []
    with Fleet(model, tmp_path) as fleet, ThreadPoolExecutor(_CLIENTS) as threads:
        fleet.await_whole()
        traffic = Traffic(fleet.of("router"), _REQUESTS)
        clients = [threads.submit(traffic.keep_asking, seed, stop) for seed in range(_CLIENTS)]
        try:
            began, deck = time.monotonic(), []
            while time.monotonic() - began < SECONDS:
                deck = deck or rng.sample([(r, f) for r in ROLES for f in ("kill", "freeze", "restart")], 15)
                role, fault = deck.pop()
                print(time.strftime("%X"), fault, role, *traffic.faults[-1:], flush=True)
                disturb(fleet, traffic, role, fault, rng)
                faults[fault] += 1
                time.sleep(rng.uniform(1, 5))
                samples.append(memory(fleet))
        finally:
            stop.set()
        for client in clients:
            client.result()
        crashes = {service.log.stem: service.crashes for service in fleet.services if service.crashes}
        print(f"\n{dict(faults)}\nrequests: {dict(traffic.outcomes)}\nended by themselves: {crashes}")
        for role, (pid, last) in samples[-1].items():
            sizes = [sample[role][1] for sample in samples[len(samples) // 2 :] if sample[role][0] == pid]
            print(f"{role}: {sizes[0]} MiB half way, {last} at the end, over {len(sizes)} samples")
            traffic.faults += [f"the {role}'s memory grew"] * (last > _MOST_GROWTH * sizes[0])
            traffic.faults += [f"the {role} was watched too briefly"] * (len(sizes) < len(samples) // 4)
        metrics = fleet.http.get(f"{fleet.of('decode')[0].url}/metrics").text
        drafts = dict(
            re.findall(r"^transom_(drafted|accepted)_tokens_total\S* (\S+)$", metrics, re.MULTILINE)
        )
        print(f"drafts on the first decoder: {drafts}")
        assert 0 < float(drafts["accepted"]) < float(drafts["drafted"])
        stored = [worker["store"] for worker in fleet.statuses() if worker.get("store")]
        assert any(use["read_bytes"] for use in stored) and any(use["written_bytes"] for use in stored)
        assert [s.log.name for s in fleet.services if s.crashes and not was_aborted_by_ucx(s)] == []
        assert traffic.faults == [] and traffic.outcomes["whole"] > 0
        assert [s.log.name for s in fleet.services if "Traceback" in s.log.read_text(errors="replace")] == []
        wait_for(lambda: all(map(is_idle, fleet.statuses())))
