"""The rendered chart's counts, budgets and waits let a node be drained without cutting a stream."""

import pytest

from tests.router.fleet.simulation import World
from tests.system.cluster.chart import PRESETS, containers, of_kind, render, templates
from transom_router.settings import RouterSettings

_SHUTDOWN_SECONDS = 5  # to tell the streams that remain, and to exit
SETTINGS = {
    "defaults": [],
    "a slow group": ["--set=prefill.groups.long.startupSeconds=9000,router.drainSeconds=4000"],
    **{preset.stem: [f"--values={preset}"] for preset in PRESETS},
}
each_install = pytest.mark.parametrize("options", SETTINGS.values(), ids=SETTINGS)


def seconds(container, flag, default=None):
    flags = dict(argument.split("=", 1) for argument in container["args"][2:])
    return float(flags.get(f"--{flag}", default))


def wait_for_a_worker(router):
    return seconds(router, "migration-timeout", RouterSettings().migration_timeout)


def start_up_seconds(container):
    return container["startupProbe"]["periodSeconds"] * container["startupProbe"]["failureThreshold"]


@each_install
def test_the_waits_add_up(options):
    pods = {group: t["spec"] for group, t in templates(*options).items() if group != "mooncake"}
    [router] = pods["router"]["containers"]
    streams_get = seconds(router, "drain-delay") + seconds(router, "drain-timeout")
    assert pods.pop("router")["terminationGracePeriodSeconds"] >= streams_get + _SHUTDOWN_SECONDS
    for pod in pods.values():
        [worker] = pod["containers"]
        assert streams_get <= seconds(worker, "drain-timeout")  # one drain may stop both
        assert pod["terminationGracePeriodSeconds"] >= seconds(worker, "drain-timeout") + _SHUTDOWN_SECONDS
        assert wait_for_a_worker(router) > start_up_seconds(worker)


@each_install
def test_a_drain_leaves_a_router_and_waits_for_no_spare_gpu(options):
    manifests = render(*options)
    workloads = [
        w
        for w in of_kind(manifests, "Deployment", "LeaderWorkerSet")
        if "mooncake" not in w["metadata"]["name"]
    ]
    budgets = {b["metadata"]["name"]: b["spec"] for b in of_kind(manifests, "PodDisruptionBudget")}
    for workload in workloads:
        name = workload["metadata"]["name"]
        assert workload["spec"].get("replicas", 1) == (2 if name.endswith("-router") else 1)
        assert budgets[name]["maxUnavailable"] == 1


def test_a_router_is_probed_where_neither_lost_workers_nor_its_drain_fail_it():
    router = containers()["router"]
    assert router["readinessProbe"]["httpGet"] == {"port": "api", "path": "/accepting"}
    assert router["livenessProbe"]["httpGet"]["port"] != "api"  # a drain closes that one


def test_a_wait_that_the_user_chose_stands():
    assert wait_for_a_worker(containers("--set=router.args.migration-timeout=7")["router"]) == 7
    assert "migration-timeout" not in str(containers("--set=pods.env.TRANSOM_MIGRATION_TIMEOUT=7")["router"])


def test_a_stream_outlasts_the_slowest_start_of_the_only_decoder():
    found = containers()
    world = World(decode=1, router=RouterSettings(migration_timeout=wait_for_a_worker(found["router"])))
    call = world.send([1, 2, 3], 1000)
    world.wait(1)
    world.drain(leaving := world.decoders[0])
    world.wait(1)
    world.kill(leaving)
    world.wait(start_up_seconds(found["decode"]))
    assert 0 < len(call.arrivals) < 1000
    world.start("decode")
    world.finish(call)
    assert call.error is None and len(call.arrivals) == 1000
