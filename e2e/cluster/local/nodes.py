"""A node: containerd, kubelet and kube-proxy in namespaces and cgroups of their own (see node.sh)."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from e2e.cluster import programs
from e2e.cluster.layout import (
    GPU_NODES,
    KEEP_FILE,
    KUBELET_SETTINGS,
    NODES,
    PODS,
    SERVICES,
    STATE,
    SYSTEM_NODE,
)
from e2e.cluster.local import addresses, buildah
from e2e.cluster.local.pki import PKI, kubeconfig
from e2e.cluster.local.processes import Process
from e2e.cluster.programs import call
from tests.waiting import wait_until

CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "systemd")
NAMESPACES = ("--net", "--mount", "--uts", "--ipc", "--cgroup", "--pid")
JOIN_CGROUPS = 'while read -r group; do echo $$ >"$group/cgroup.procs"; done <"$0"; exec "$@"'


def start_node(node):
    """Boot a node unless it runs. Its disk is kept from the last time, as in a reboot."""
    process, home = Process(node), STATE / "nodes" / node
    if process.pid:
        return
    if not home.exists():
        _make_disk(node, home)
    _make_cgroups(node, home / "cgroups")
    routes = [f"{addresses.pod_subnet(n)} via {addresses.node_ip(n)}" for n in NODES if n != node]
    variables = {
        "PATH": f"{programs.servers()}/bin:{os.environ['PATH']}",
        "NODE": node,
        "NODE_HOME": str(home),
        "NODE_IP": addresses.node_ip(node),
        "NODE_ROUTES": "\n".join([f"{SERVICES} dev eth0", *routes]),
        "NODE_KUBECONFIG": str(kubeconfig(node)),
        "PROXY_KUBECONFIG": str(kubeconfig("kube-proxy")),
        "PODS": PODS,
        "CONTROLLERS": " ".join(CONTROLLERS),
    }
    unshare = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    boot = ["catatonit", "--", "bash", Path(__file__).with_name("node.sh")]
    process.start("sh", "-ec", JOIN_CGROUPS, home / "cgroups", *unshare, *boot, env=variables)
    process.wait_for_own_network()
    # The kernel may not have cleared away the last boot's link yet.
    subprocess.run(["ip", "link", "delete", node], capture_output=True)
    peer = ["name", "eth0", "address", f"02:77:00:00:00:{addresses.number(node)}", "netns", process.pid]
    call("ip", "link", "add", node, "up", "master", "br0", "type", "veth", "peer", *peer)


def unplug(node):
    """Cut a node's network until its next boot. Without this, a killed node may still refuse connections."""
    call("ip", "link", "set", node, "down")


def kill_node(node):
    """Cut the power: when a namespace's first process ends, the kernel ends all the others."""
    if init := _init(node):
        os.kill(init, signal.SIGKILL)
        Process(node).wait()
    Process(node).kill()
    record = STATE / "nodes" / node / "cgroups"
    for group in record.read_text().splitlines() if record.exists() else []:
        wait_until(lambda group=group: _remove_cgroup(group), f"{group} to empty", retry=OSError)


def ctr(*arguments, node=SYSTEM_NODE):
    return call("nsenter", "-t", _init(node), "--mount", "--pid", "ctr", "-n", "k8s.io", *arguments)


def _init(node):
    with contextlib.suppress(OSError, ValueError):
        pid = Process(node).pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
    return None


def _make_cgroups(node, record):
    # Children of our own, so that any limit on us covers the node too.
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {name.removeprefix("name="): path for _, names, path in rows for name in names.split(",")}
    # A cluster with another cache folder may run beside this one.
    child = f"rlplacement-{programs.digest(str(STATE))}-{node}"
    groups = [Path(f"/sys/fs/cgroup/{name}{own[name]}") / child for name in CONTROLLERS]
    record.write_text("".join(f"{group}\n" for group in groups))
    for group in groups:
        group.mkdir(exist_ok=True)
        if node == SYSTEM_NODE and (group / "cpu.shares").exists():
            # Every worker waits for its head, so this node weighs as much as the others together.
            (group / "cpu.shares").write_text(str(1024 * len(GPU_NODES)))
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (group / setting).exists():
                (group / setting).write_text((group.parent / setting).read_text())


def _remove_cgroup(group):
    for folder, _, _ in os.walk(group, topdown=False):
        Path(folder).rmdir()
    return True


def _make_disk(node, home):
    for folder in ("lib/kubelet/device-plugins", "log", "cni"):
        (home / folder).mkdir(parents=True)
    (home / KEEP_FILE).touch()
    # Hard links share the unpacked images between nodes; databases are written to, so they are copied.
    call("cp", "-al", buildah.SEED, home / "lib/containerd")
    for database in buildah.SEED.glob("*/*.db"):
        copy = home / "lib/containerd" / database.relative_to(buildah.SEED)
        copy.unlink()
        shutil.copy(database, copy)
    (home / "cni/10-pods.conflist").write_text(json.dumps(_pod_network(node)))
    (home / "kubelet.json").write_text(json.dumps(_kubelet(node)))
    (home / "containerd.toml").write_text(_containerd(home))


def _pod_network(node):
    # Named routes only: a pod has no default route either.
    routes = [{"dst": network} for network in (PODS, SERVICES, addresses.MACHINES)]
    ipam = {"type": "host-local", "subnet": addresses.pod_subnet(node), "routes": routes}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": ipam}
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}


def _containerd(home):
    return f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{buildah.PAUSE_IMAGE}"
# Root in a sandbox may lack CAP_SYS_RESOURCE.
restrict_oom_score_adj = true
disable_apparmor = true
stats_collect_period = 600
cni = {{ bin_dir = "{programs.servers()}/lib/cni", conf_dir = "{home}/cni" }}
"""


def _kubelet(node):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": f"{PKI}/ca.crt"}},
        "tlsCertFile": f"{PKI}/{node}.crt",
        "tlsPrivateKeyFile": f"{PKI}/{node}.key",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "clusterDNS": [addresses.CONTROL_PLANE],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volumeplugins",
        # An image that was collected could not be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
        "localStorageCapacityIsolation": False,
        **KUBELET_SETTINGS,
    }
