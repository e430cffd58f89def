"""The programs that `.ci/install-cluster-tools` installs."""

import os
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[3]
CHART = ROOT / "charts/transom"
PRESETS = sorted((CHART / "presets").iterdir())
TOOLS = Path(os.environ.get("CLUSTER_TOOLS", "/opt/transom-cluster"))
CONDA, DEBIAN = TOOLS / "conda", TOOLS / "debian/usr"
PROMETHEUS = CONDA / "bin/prometheus"  # Debian's has no Kubernetes discovery
PATH = f"{DEBIAN}/bin:{DEBIAN}/sbin:{CONDA}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OPTIONAL = (
    "encoder",
    "mooncake",
    "ingress",
    "pods.autoscaling",
    "monitoring.alerts",
    "monitoring.podMonitor",
)
EVERYTHING = (
    *(f"--set={name}.enabled=true" for name in _OPTIONAL),
    "--set=auth.open=true",
    "--set=keda.prometheusUrl=http://prometheus",
)


class Failed(Exception):
    pass


def run(*command, input=None, timeout=300, **variables):
    """No kubeconfig is in reach but one that the caller names."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("KUBE", "HELM_"))}
    result = subprocess.run(
        list(map(str, command)),
        input=input,
        env=inherited | {"PATH": PATH, "KUBECONFIG": os.devnull} | {k: str(v) for k, v in variables.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if result.returncode:
        raise Failed(f"{' '.join(map(str, command))}:\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}")
    return result.stdout


def render(*options, name="demo", namespace="serving"):
    """The chart's objects."""
    text = run("helm", "template", name, CHART, f"--namespace={namespace}", *options)
    return [manifest for manifest in yaml.safe_load_all(text) if manifest]


def of_kind(manifests, *kinds):
    return [manifest for manifest in manifests if manifest["kind"] in kinds]


def templates(*options):
    """Each workload's pod template, by its group."""
    workloads = of_kind(render(*options), "Deployment", "LeaderWorkerSet")
    return {
        w["metadata"]["name"].removeprefix("demo-transom-"): w["spec"].get("template")
        or w["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        for w in workloads
    }


def containers(*options):
    return {group: template["spec"]["containers"][0] for group, template in templates(*options).items()}
