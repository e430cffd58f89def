"""A real Kubernetes of one node, in a sandbox."""

import json
import secrets
from contextlib import contextmanager, suppress

import psutil

from benchmarks.stack import wait_for
from tests.system.cluster.images import PAUSE
from tests.system.cluster.sandbox import NODE_IP, POD_NETWORK, SERVICE_NETWORK
from tests.system.cluster.tools import DEBIAN, Failed, run

_ETCD = "http://127.0.0.1:2379"


class Cluster:
    """Use it from inside the sandbox's network."""

    def __init__(self, sandbox):
        self.sandbox, self.folder = sandbox, sandbox.folder
        self.kubeconfig = self.folder / "kubeconfig"

    def kubectl(self, *arguments, **options):
        return run(
            "kubectl", f"--cache-dir={self.folder}/cache", *arguments, KUBECONFIG=self.kubeconfig, **options
        )

    def helm(self, *arguments, **options):
        return run("helm", *arguments, KUBECONFIG=self.kubeconfig, HOME=self.folder, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def add_namespace(self, name):
        self.kubectl("create", "namespace", name)
        levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        self.kubectl("label", "namespace", name, *levels)
        self.await_success("get", f"-n{name}", "serviceaccount/default")

    def await_success(self, *arguments):
        def succeeds():
            with suppress(Failed):
                return self.kubectl(*arguments) is not None

        wait_for(succeeds)

    def start_control_plane(self):
        folder, token, start = self.folder, secrets.token_hex(16), self.sandbox.start
        certificate, key = folder / "api.crt", folder / "api.key"
        self.sandbox.run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"),
            *("-addext", f"subjectAltName=IP:10.96.0.1,IP:{NODE_IP}", "-out", certificate, "-keyout", key),
        )
        self.write("tokens.csv", f"{token},admin,admin,system:masters")
        server = {"server": f"https://{NODE_IP}:6443", "certificate-authority": str(certificate)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.write("kubeconfig", kubeconfig)
        start(
            *("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync", "--enable-v2=false"),
            *(f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"),
            "--listen-peer-urls=http://127.0.0.1:2380",
        )
        self._start_api_server()
        shared = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        start("kube-scheduler", *shared)
        start(
            *("kube-controller-manager", *shared, f"--flex-volume-plugin-dir={folder}/plugins"),
            *(f"--service-account-private-key-file={key}", f"--root-ca-file={certificate}"),
        )
        self.await_success("get", "serviceaccount/default")

    def start_node(self, archives):
        start, socket = self.sandbox.start, "/run/containerd/containerd.sock"
        (self.folder / "cni").mkdir()
        addresses = {"type": "host-local", "subnet": POD_NETWORK, "routes": [{"dst": SERVICE_NETWORK}]}
        bridge = {
            "type": "bridge",
            "bridge": "cni0",
            "isGateway": True,
            "hairpinMode": True,
            "ipam": addresses,
        }
        self.write("cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
        start("containerd", "--config", self.write("containerd.toml", self._containerd_settings()))
        for archive in archives:
            self.sandbox.run("ctr", f"--address={socket}", "-n", "k8s.io", "images", "import", archive)
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "featureGates": {"KubeletInUserNamespace": True},
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "resolvConf": "",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
            "volumePluginDir": str(self.folder / "plugins"),
            "containerRuntimeEndpoint": f"unix://{socket}",
            "address": NODE_IP,
            "clusterDNS": [NODE_IP],
            "clusterDomain": "cluster.local",
            # Only because nothing outside the sandbox can reach it.
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
        }
        start(
            *("kubelet", "--config", self.write("kubelet.json", kubelet), f"--kubeconfig={self.kubeconfig}"),
            *(f"--node-ip={NODE_IP}", "--hostname-override=node"),
        )
        proxy = {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": "nftables",
            "hostnameOverride": "node",
            "clusterCIDR": POD_NETWORK,
            "clientConnection": {"kubeconfig": str(self.kubeconfig)},
            "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        }
        start("kube-proxy", "--config", self.write("proxy.json", proxy))
        zone = f"kubernetes cluster.local {{\nkubeconfig {self.kubeconfig} test\n}}"
        names = f".:53 {{\nbind {NODE_IP}\n{zone}\n}}\n"
        start("coredns", "-conf", self.write("Corefile", names))
        self.await_success("wait", "--for=condition=Ready", "node/node")

    @contextmanager
    def without_api_server(self):
        for process in psutil.Process(self._api_server.pid).children():
            process.kill()
        self._api_server.wait(30)
        try:
            yield
        finally:
            self._start_api_server()

    def write(self, name, content):
        (path := self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def _start_api_server(self):
        folder = self.folder
        self._api_server = self.sandbox.start(
            *("kube-apiserver", f"--etcd-servers={_ETCD}", f"--advertise-address={NODE_IP}"),
            *(f"--tls-cert-file={folder}/api.crt", f"--tls-private-key-file={folder}/api.key"),
            *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
            *("--service-account-issuer=https://test", f"--service-account-key-file={folder}/api.key"),
            f"--service-account-signing-key-file={folder}/api.key",
            f"--service-cluster-ip-range={SERVICE_NETWORK}",
            "--kubelet-preferred-address-types=InternalIP",
        )
        self.await_success("get", "--raw=/readyz")

    def _containerd_settings(self):
        unused = ("io.containerd.snapshotter.v1." + name for name in ("aufs", "btrfs", "zfs", "devmapper"))
        return f"""
            version = 2
            disabled_plugins = {json.dumps(["io.containerd.internal.v1.opt", *unused])}
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{PAUSE}"
            disable_cgroup = true
            disable_apparmor = true
            disable_hugetlb_controller = true
            restrict_oom_score_adj = true
            cni = {{ bin_dir = "{DEBIAN}/lib/cni", conf_dir = "{self.folder}/cni" }}
        """
