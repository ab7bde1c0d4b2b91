"""etcd, the API server, the controllers, the scheduler and DNS, in a network namespace of their own."""

import os
import signal

from e2e.cluster import layout, programs
from e2e.cluster.layout import KUBECONFIG, NODES, SERVICES, STATE, SYSTEM_NODE
from e2e.cluster.local.addresses import CONTROL_PLANE, node_ip, pod_subnet
from e2e.cluster.local.pki import PKI, kubeconfig
from e2e.cluster.local.processes import Process
from e2e.cluster.programs import CommandFailed, call
from tests.isolated import NEW_NETWORK, OUTER_NETWORK, libc
from tests.waiting import wait_until

NETWORK = Process("network")
API_SERVER = Process("kube-apiserver")
CONTROLLERS = Process("kube-controller-manager")
ETCD_URL = "http://127.0.0.1:2379"
# Memory is plentiful and cores are not.
GO_TUNING = {"GOGC": "300"}

API_SERVER_FLAGS = {
    "etcd-servers": ETCD_URL,
    "advertise-address": CONTROL_PLANE,
    "bind-address": CONTROL_PLANE,
    "service-cluster-ip-range": SERVICES,
    "tls-cert-file": PKI / "apiserver.crt",
    "tls-private-key-file": PKI / "apiserver.key",
    "client-ca-file": PKI / "ca.crt",
    "service-account-issuer": "https://kubernetes.default.svc",
    "service-account-key-file": PKI / "accounts.crt",
    "service-account-signing-key-file": PKI / "accounts.key",
    "kubelet-client-certificate": PKI / "admin.crt",
    "kubelet-client-key": PKI / "admin.key",
    "kubelet-certificate-authority": PKI / "ca.crt",
    "kubelet-preferred-address-types": "InternalIP",
    "authorization-mode": "Node,RBAC",
    **layout.ADMISSION_FLAGS,
    # Dial a webhook's pods, not its Service: no kube-proxy runs beside the API server.
    "enable-aggregator-routing": "true",
    "allow-privileged": "true",
    # Both need a newer etcd than conda-forge has, and fill the log without one.
    "feature-gates": "SizeBasedListCostEstimate=false,DetectCacheInconsistency=false",
}


def make_network():
    NETWORK.start("unshare", "--net", "sleep", "infinity")
    NETWORK.wait_for_own_network()
    commands = [
        "link set lo up",
        "link add br0 address 02:77:00:00:00:01 type bridge",
        f"address add {CONTROL_PLANE}/24 dev br0",
        "link set br0 up",
        f"route add {SERVICES} via {node_ip(SYSTEM_NODE)}",
        *(f"route add {pod_subnet(node)} via {node_ip(node)}" for node in NODES),
    ]
    call("nsenter", "-t", NETWORK.pid, "--net", "ip", "-batch", "-", input="\n".join(commands))


def enter():
    """Move this process to where the API server, pods and Services can be reached, and nothing else."""
    if OUTER_NETWORK not in os.environ:
        outer = os.open("/proc/self/ns/net", os.O_RDONLY)
        os.environ[OUTER_NETWORK] = f"/proc/{os.getpid()}/fd/{outer}"
    inner = os.open(f"/proc/{NETWORK.pid}/ns/net", os.O_RDONLY)
    libc("setns", inner, NEW_NETWORK)
    os.close(inner)


def start():
    urls = {"listen-client-urls": ETCD_URL, "advertise-client-urls": ETCD_URL}
    _start(Process("etcd"), {"data-dir": STATE / "etcd", **urls})
    set_api_server("running")
    _start_controllers("*")
    _start(Process("kube-scheduler"), _client_flags("kube-scheduler"))
    corefile = STATE / "Corefile"
    corefile.write_text(
        f".:53 {{\n bind {CONTROL_PLANE}\n kubernetes cluster.local in-addr.arpa {{\n"
        f"  kubeconfig {KUBECONFIG} test\n  pods insecure\n }}\n}}\n"
    )
    Process("coredns").start(programs.coredns(), "-conf", corefile)


def set_api_server(state):
    """`running`; `paused`, when it accepts connections and never answers; or `stopped`, when it refuses."""
    if state == "paused":
        API_SERVER.signal(signal.SIGSTOP)
    elif state == "stopped":
        API_SERVER.kill()
    else:
        API_SERVER.signal(signal.SIGCONT)
        _start(API_SERVER, API_SERVER_FLAGS)
        ready = [programs.client("kubectl"), "--kubeconfig", KUBECONFIG, "get", "--raw", "/readyz"]
        wait_until(lambda: call(*ready), "the API server", timeout=300, interval=1, retry=CommandFailed)


def set_node_monitoring(on):
    CONTROLLERS.kill()
    _start_controllers("*" if on else "*,-node-lifecycle-controller")


def _start_controllers(controllers):
    flags = {
        "controllers": controllers,
        "use-service-account-credentials": "true",
        "service-account-private-key-file": PKI / "accounts.key",
        "root-ca-file": PKI / "ca.crt",
        "flex-volume-plugin-dir": STATE / "flex",
        **layout.CONTROLLER_FLAGS,
    }
    _start(CONTROLLERS, _client_flags(CONTROLLERS.name) | flags)


def _client_flags(name):
    return {"kubeconfig": kubeconfig(name), **layout.NO_ELECTION, "secure-port": 0}


def _start(process, flags):
    words = (f"--{flag}={value}" for flag, value in flags.items())
    process.start(programs.servers() / "bin" / process.name, *words, env=GO_TUNING)
