"""Builds the real Dockerfile with buildah, on a base made with debootstrap, so that no registry is needed."""

import os
import shutil
import ssl
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.system.cluster.tools import CONDA, DEBIAN, ROOT, TOOLS, Failed, run

STORE = TOOLS / "images"  # kept, so that a later run rebuilds only what changed
BASE, PAUSE = "localhost/base:test", "localhost/pause:test"
_LIMITS = ("--ulimit", "nofile=4096:4096", "--ulimit", "nproc=4096:4096")
_POLICY = (f"--signature-policy={CONDA}/etc/containers/policy.json",)
# buildah also writes outside its --root.
_PRIVATELY = 'mount -t tmpfs tmpfs /run && mount --bind "$0" /var/lib && exec "$@"'


def buildah(*arguments):
    (STORE / "lib").mkdir(parents=True, exist_ok=True)
    (settings := STORE / "containers.conf").write_text(
        f'[engine]\nhelper_binaries_dir = ["{DEBIAN}/lib/podman"]\n'
    )
    return run(
        *("unshare", "--mount", "sh", "-c", _PRIVATELY, STORE / "lib"),
        *(
            "buildah",
            "--storage-driver=overlay",
            f"--root={STORE}/root",
            f"--runroot={STORE}/run",
            *arguments,
        ),
        timeout=1200,
        CONTAINERS_CONF=settings,
    )


def build(dockerfile, context, name, *arguments):
    buildah(
        *("build", "--isolation=chroot", "--pull=never", "--layers", *_LIMITS, *_POLICY),
        *(f"--file={dockerfile}", f"--tag={name}", *arguments, context),
    )


def build_base(scratch):
    """It trusts what this machine trusts, so that a package mirror works inside too."""
    try:
        buildah("inspect", "--type=image", BASE)
    except Failed:
        packages = "--include=python3,python3-venv,ca-certificates"
        run("unshare", "--mount", "debootstrap", "--variant=minbase", packages, "bookworm", scratch / "root")
        shutil.rmtree(scratch / "root/var/cache/apt/archives")
        shutil.copy(ssl.get_default_verify_paths().cafile, scratch / "root/etc/ssl/trusted.pem")
        (scratch / "Dockerfile").write_text(
            "FROM scratch\nCOPY root /\nENV PATH=/usr/sbin:/usr/bin PIP_CERT=/etc/ssl/trusted.pem\n"
        )
        build(scratch / "Dockerfile", scratch, BASE)


def build_images(folder):
    """Return the names of the images that the cluster needs."""
    (scratch := folder / "base").mkdir()
    build_base(scratch)
    shutil.rmtree(scratch)

    (scratch := folder / "pause").mkdir()
    shutil.copy(DEBIAN / "bin/catatonit", scratch)
    (scratch / "Dockerfile").write_text('FROM scratch\nCOPY catatonit /\nENTRYPOINT ["/catatonit", "-P"]\n')
    build(scratch / "Dockerfile", scratch, PAUSE)

    names, options = [PAUSE], [f"--build-arg=BASE_IMAGE={BASE}"]
    if (wheels := os.environ.get("PIP_FIND_LINKS")) and any(Path(wheels).glob("torch-*+cpu-*")):
        options += [f"--volume={wheels}:/wheels:ro", "--build-arg=CPU_TORCH=--find-links=/wheels"]
    for target in ("router", "cpu"):
        names.append(f"localhost/transom:test-{target}")
        build(ROOT / "docker/Dockerfile", ROOT, names[-1], f"--target={target}", *options)
    return names


def export_images(folder):
    def export(name):
        archive = folder / f"{name.replace('/', '-').replace(':', '-')}.tar"
        buildah("push", *_POLICY, name, f"docker-archive:{archive}:{name}")
        return archive

    with ThreadPoolExecutor() as threads:
        return list(threads.map(export, build_images(folder)))


if __name__ == "__main__":  # to have the layers ready for the tests
    with tempfile.TemporaryDirectory() as temporary:
        build_images(Path(temporary))
