"""The programs that `.ci/install-cluster-tools` installs. It needs only the standard library."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]
TOOLS = Path(os.environ.get("CLUSTER_TOOLS", "/opt/transom-cluster"))
CONDA, DEBIAN = TOOLS / "conda", TOOLS / "debian/usr"
PROMETHEUS = CONDA / "bin/prometheus"  # Debian's has no Kubernetes discovery
PATH = f"{DEBIAN}/bin:{DEBIAN}/sbin:{CONDA}/bin:/usr/sbin:/usr/bin:/sbin:/bin"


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
