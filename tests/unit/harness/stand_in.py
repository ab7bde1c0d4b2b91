"""Stands in for the program that it is named after: docker, ip, sudo, kubectl, helm, go or micromamba.

The real kind runs against this `docker`. It starts nothing, and keeps its containers, networks and routes in
the file that $MACHINE names. It follows Docker 20.10 and Linux in what the back end depends on:

- A container starts at the lowest free address, unless one was chosen, which needs a named subnet.
- A container that has stopped cannot be killed, and a network that has containers cannot be removed.
- A route that exists cannot be added, and the routes through a bridge go with it.
"""

import fcntl
import json
import os
import sys
from pathlib import Path

KUBECONFIG = """
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: u, user: {}}]
contexts: [{name: x, context: {cluster: c, user: u}}]
"""


def flags(words):
    return dict(word.rsplit("=", 1) for word in words if "=" in word)


def start(machine, name):
    container = machine["containers"][name]
    taken = {each["address"] for each in machine["containers"].values()}
    lowest = next(address for host in range(2, 99) if (address := f"172.30.0.{host}") not in taken)
    container["address"] = container.get("chosen") or lowest


def docker(machine, words):
    containers = machine["containers"]
    match words:
        case ["context", "inspect"]:
            return [{"Endpoints": {"docker": {"Host": machine["endpoint"]}}}]
        case ["info", "--format", "{{json .}}"]:
            return machine["engine"]
        case ["ps", *_, "{{.Names}}" | "--format={{.Names}}"]:
            every = "-a" in words or "--all" in words
            return "\n".join(name for name, each in containers.items() if every or each["address"])
        case ["network", *rest]:
            return docker_network(machine, rest)
        case ["run", "--name", name, *_]:
            containers[name] = {"network": words[words.index("--net") + 1], "address": ""}
            start(machine, name)
        case ["rm", "-f" | "--force", "-v" | "--volumes", *names]:
            machine["containers"] = {name: each for name, each in containers.items() if name not in names}
        case ["start", name]:
            start(machine, name)
        case ["kill", name]:
            assert containers[name]["address"], "the container is not running"
            containers[name]["address"] = ""
        case ["container", "inspect", name]:
            networks = {containers[name]["network"]: {"IPAddress": containers[name]["address"]}}
            return [{"NetworkSettings": {"Networks": networks}}]
        case ["exec", *rest]:
            return docker_exec(machine, rest)
        case _:
            return docker_images(machine, words) or docker_for_kind(machine, words)
    return ""


def docker_network(machine, words):
    networks, containers = machine["networks"], machine["containers"]
    match words:
        case ["ls", "--format={{.Name}}"]:
            return "\n".join(networks)
        case ["ls", pattern, _]:
            return "\n".join(name for name in networks if f"^{name}$" in pattern)
        case ["create", *options, name]:
            assert name not in networks
            networks[name] = flags(options)
        case ["inspect", _]:
            mtu = {"com.docker.network.driver.mtu": "1400"}
            return [{"IPAM": {"Config": [{"Subnet": "172.30.0.0/16"}]}, "Options": mtu}]
        case ["rm", name]:
            assert all(each["network"] != name for each in containers.values())
            bridge = networks.pop(name).get("--opt=com.docker.network.bridge.name", "br-unnamed")
            machine["routes"] = [route for route in machine["routes"] if route.get("dev") != bridge]
        case ["disconnect", network, name]:
            assert containers[name]["network"] == network
            containers[name]["network"] = ""
        case ["connect", address, network, name]:
            assert "--subnet" in networks[network]
            assert not containers[name]["network"]
            containers[name] |= {"network": network, "chosen": flags([address])["--ip"]}
        case _:
            raise AssertionError(f"unknown command: {words}")
    return ""


def docker_images(machine, words):
    match words:
        case ["build", "--tag", image, _]:
            machine["images"].append(image)
        case ["save", "--output", path, image]:
            Path(path).write_text(image)
        case ["rmi", image]:
            machine["images"].remove(image)
        case _:
            return None
    return "done"


def docker_exec(machine, words):
    name, *command = [word for word in words if word not in ("--privileged", "-i")]
    container = machine["containers"][name]
    match command:
        case ["cp", "/dev/stdin", "/kind/kubeadm.conf"]:
            container["kubeadm"] = sys.stdin.read()
        case ["ctr", _, "images", "import", *_]:
            container.setdefault("images", []).append(sys.stdin.read())
        case ["cat", "/kind/version"]:
            return machine["kubernetes"]
        case ["cat", "/etc/kubernetes/admin.conf"]:
            return KUBECONFIG
        case ["containerd", "config", "dump"]:
            return 'version = 2\n[plugins."io.containerd.grpc.v1.cri".containerd]\nsnapshotter = "overlayfs"'
    return ""


def docker_for_kind(machine, words):
    match words:
        case ["logs", *_]:
            return "Reached target Multi-User System"
        case ["inspect", _, template, name] if "kind.role" in template:
            return "control-plane" if name.endswith("control-plane") else "worker"
        case ["inspect", _, template, name] if "IPAddress" in template:
            return machine["containers"][name]["address"] + ","
        case ["inspect", _, template, _] if "ports" in template:
            return "127.0.0.1:1"
        case ["inspect" | "info" | "ps" | "update", *_]:
            return ""
    raise AssertionError(f"unknown command: {words}")


def ip(machine, words):
    match words:
        case ["-4", "-json", "route", "show", "table", "all"]:
            return machine["routes"]
        case ["route", "add", network, "via", gateway, "dev", device]:
            assert all(route["dst"] != network for route in machine["routes"]), "the route exists"
            machine["routes"].append({"dst": network, "gateway": gateway, "dev": device})
        case _:
            assert words == ["-V"]
    return ""


def kubectl(_, words):
    match words[2:]:
        case ["get", "node", node, "-o", "jsonpath={.spec.podCIDR}"]:
            return f"10.244.{node[-1] if node != 'system' else 0}.0/24"
        case ["get", "node", *_]:
            return {"spec": {}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    return "ok"


def answer(machine, program, words):
    match program:
        case "sudo":
            return answer(machine, words[0], words[1:])
        case "go":
            return "go version go1.19.8 linux/amd64" if words == ["version"] else {"Dir": "/module"}
        case "micromamba":
            prefix = Path(words[words.index("-p") + 1])
            prefix.mkdir()
            (prefix / "bin").symlink_to(Path(os.environ["MACHINE"]).with_name("bin"))
            return ""
        case "helm":
            sys.exit("This is as far as the stand-ins go.")
    return {"docker": docker, "ip": ip, "kubectl": kubectl}[program](machine, words)


def main(program, words):
    line = " ".join([program, *words])
    with Path(os.environ["MACHINE"]).open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        machine = json.load(file)
        machine["calls"].append(line)
        fails = machine["fails"] and machine["fails"] in line
        try:
            output = None if fails else answer(machine, program, words)
        finally:
            file.seek(0)
            file.truncate()
            json.dump(machine, file)
    if fails:
        # The parent kills this process when it gets the signal, so the file must be whole by then.
        if machine["signal"]:
            os.kill(os.getppid(), machine["signal"])
        sys.exit("the injected fault")
    sys.stdout.write(output if isinstance(output, str) else json.dumps(output))


if __name__ == "__main__":
    main(Path(sys.argv[0]).name, sys.argv[1:])
