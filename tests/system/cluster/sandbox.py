"""Namespaces in which a kubelet can run without touching this machine."""

import ctypes
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.stack import wait_for
from tests.system.cluster.tools import PATH, run

NODE_IP, POD_NETWORK, SERVICE_NETWORK = "10.244.0.1", "10.244.0.0/24", "10.96.0.0/24"
OUTSIDE_ID = 100000  # what the sandbox's root is to the machine
# A kubelet that may write these does, and no namespace contains them.
_HOST_SETTINGS = ("vm/overcommit_memory", "kernel/panic", "kernel/panic_on_oops")
_SET_UP = f"""
set -e
mount -t tmpfs tmpfs /run
for name in lib log; do mkdir "$0/$name"; mount --bind "$0/$name" /var/$name; done
mount --make-rshared /
ip link set lo up
ip link add cni0 address 02:00:00:00:00:01 type bridge
ip address add {NODE_IP}/24 dev cni0
ip link set cni0 up
ip route add {SERVICE_NETWORK} dev cni0
echo 1 > /proc/sys/net/ipv4/ip_forward
for name in {" ".join(_HOST_SETTINGS)}; do
  if test -w /proc/sys/$name; then echo "$name is writable" >&2; exit 1; fi
done
"""
_CLONE_NEWNET = 0x40000000


class Sandbox(ExitStack):
    """Its root is an unprivileged user, and its network has no way out. Everything in it ends with it."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def open(self):
        os.chown(self.folder, OUTSIDE_ID, OUTSIDE_ID)
        holder = self._keep(["unshare", "--user", "cat"])
        own = os.readlink("/proc/self/ns/user")
        wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/user") != own)
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {OUTSIDE_ID} 65536")
        # The first process reads a pipe from this one, so that it ends even if this one is killed.
        inner = ("--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc")
        parent = self._keep(["nsenter", f"-t{holder.pid}", "-U", "unshare", *inner, "catatonit", "--", "cat"])
        [self._init] = wait_for(psutil.Process(parent.pid).children)
        self.callback(self._init.send_signal, signal.SIGKILL)
        wait_for(self._init.children)
        self.run("sh", "-c", _SET_UP, self.folder)
        return self

    def run(self, *command, **options):
        return run(*self._entering(), *command, **options)

    def start(self, *command):
        with (self.folder / f"{Path(command[0]).name}.log").open("a") as log:
            return self._keep([*self._entering(), *map(str, command)], stdout=log, stderr=log)

    def process_with(self, argument):
        found = []
        for process in self._init.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [process] * (argument in process.cmdline())
        [process] = found
        return process

    @contextmanager
    def network(self):
        """Move this thread, and the threads and processes that it starts, into the sandbox's network."""
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self._init.pid}/ns/net") as inner:
            _enter_network(inner)
            try:
                yield
            finally:
                _enter_network(own)

    def _entering(self):
        return ["nsenter", f"-t{self._init.pid}", "-U", "-n", "-m", "-u", "-i", "-p"]

    def _keep(self, command, **options):
        variables = {"PATH": PATH, "HOME": str(self.folder)}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, cwd="/", **options)
        self.enter_context(process)
        self.callback(process.kill)
        return process


def _enter_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
