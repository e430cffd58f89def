import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.system.cluster.cluster import Cluster
from tests.system.cluster.images import export_images
from tests.system.cluster.release import Release
from tests.system.cluster.sandbox import Sandbox
from tests.system.cluster.tools import TOOLS


@pytest.fixture(scope="session", autouse=True)
def tools():
    if not (TOOLS / "complete").exists():
        pytest.exit("These tests need the programs that .ci/install-cluster-tools installs.", 1)


@pytest.fixture(scope="session")
def cluster():
    """From here on, tests can reach the cluster's network and nothing else."""
    if os.geteuid():
        pytest.exit("These tests need root, to build images and to map the cluster's unprivileged ids.", 1)
    folder = Path(tempfile.mkdtemp(prefix="transom-cluster-"))
    folder.chmod(0o755)
    try:
        with Sandbox(folder) as sandbox:
            archives = export_images(folder)
            with sandbox.open().network():
                cluster = Cluster(sandbox)
                cluster.start_control_plane()
                cluster.start_node(archives)
                yield cluster
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def release(cluster):
    release = Release(cluster)
    release.install()
    return release


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (release := getattr(item, "funcargs", {}).get("release")):
        report.sections.append(("the release", release.describe()))
    return report
