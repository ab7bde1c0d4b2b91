"""Routes on the host, by which the tests dial pods and Services. The demo has none.

Nothing here removes them: they go with the cluster's bridge, so stopping the cluster needs no sudo.
"""

import json
import os
import shutil
import subprocess
from ipaddress import ip_network

from e2e.cluster.kind.configuration import BRIDGE
from e2e.cluster.layout import PODS, SERVICES
from e2e.cluster.programs import call, not_on_path

# A shorter prefix is that of a default route, or of the halves that a VPN puts in its place.
SHORTEST_PREFIX = 8


def missing():
    """Yield what keeps us from adding the routes. sudo may ask for a password here."""
    if not shutil.which("ip"):
        yield from not_on_path("ip")
        return
    routes = _routes()
    for network, device in routes:
        for ours in (PODS, SERVICES):
            if device != BRIDGE and network.overlaps(ip_network(ours)):
                yield f"{ours} for the tests' routes: this machine already routes {network} to {device}"
    # The route to the Services is the last to be added.
    if os.geteuid() and (ip_network(SERVICES), BRIDGE) not in routes and not _may_sudo():
        yield "the right to run `sudo ip`, which adds the tests' routes to the pods"


def add(gateways):
    """Route each network through its gateway, unless it is so already. `ip route add` replaces nothing."""
    routes, sudo = _routes(), ["sudo"] if os.geteuid() else []
    for network, gateway in gateways.items():
        if (ip_network(network), BRIDGE) not in routes:
            call(*sudo, "ip", "route", "add", network, "via", gateway, "dev", BRIDGE)


def _may_sudo():
    return shutil.which("sudo") and subprocess.run(["sudo", "ip", "-V"], capture_output=True).returncode == 0


def _routes():
    """The host's networks and their devices. A VPN may keep its own in a table other than the main one."""
    rows = json.loads(call("ip", "-4", "-json", "route", "show", "table", "all"))
    routes = [(ip_network(row["dst"]), row.get("dev", "nowhere")) for row in rows if row["dst"] != "default"]
    return [(network, device) for network, device in routes if network.prefixlen >= SHORTEST_PREFIX]
