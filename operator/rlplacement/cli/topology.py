"""`rlplacement topology`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.text import Text

from rlplacement.api.spelling import counted, extent, some
from rlplacement.cli.devices import devices_for_whole_nodes, with_devices
from rlplacement.cli.drawing.terminal import print_lines, table_lines
from rlplacement.cli.kubectl import Kubectl
from rlplacement.cli.messages import printable
from rlplacement.cli.output import write_data
from rlplacement.cli.site import Site, load_site
from rlplacement.topology.hosts import inventory_of_nodes
from rlplacement.topology.levels import domains_of

_LISTED = 8
_LOOKS_LIKE_TOPOLOGY = re.compile(
    r"rack|block|leaf|spine|switch|clique|nvl|fabric|tier|superpod|island|topology", re.I
)


def run(
    kubectl: Kubectl, *, nodes: str | None, levels: Sequence[str], gpu_resources: Sequence[str], output: str
) -> None:
    site = load_site(kubectl, nodes, levels, gpu_resources, with_pods=False)
    found = describe_topology(with_devices(site, devices_for_whole_nodes(site, kubectl)))
    if output in ("json", "yaml"):
        write_data(found, output)
    else:
        print_lines(list(_lines(found, wide=output == "wide")))


def describe_topology(site: Site) -> dict[str, Any]:
    labels = {node["metadata"]["name"]: node["metadata"].get("labels", {}) for node in site.nodes}
    places = {name: domains_of(each, site.levels) for name, each in labels.items()}
    inventory = inventory_of_nodes(site.nodes, site.levels, site.gpu_resources)
    gpus = {host.name: host.gpus for host in inventory.hosts}
    levels = []
    for depth, level in enumerate(site.levels):
        members: dict[str | None, list[str]] = defaultdict(list)
        for name in sorted(places):
            members[places[name][depth]].append(name)
        lacking = members.pop(None, [])
        domains = [
            {"id": domain, "nodes": len(nodes), "gpus": sum(gpus.get(name, 0) for name in nodes)}
            for domain, nodes in sorted(members.items(), key=lambda item: str(item[0]))
        ]
        keys = dict(Counter(filter(None, map(level.key_on, labels.values()))).most_common())
        levels.append(
            {"name": level.name, "nodeLabels": keys, "domains": domains, "unlabelledNodes": lacking}
        )
    in_use = {key for level in site.levels for key in level.node_labels}
    return {
        "nodes": len(site.nodes),
        "gpus": sum(gpus.values()),
        "leftOut": dict(inventory.left_out),
        "levels": levels,
        "otherLabels": sorted(
            filter(_LOOKS_LIKE_TOPOLOGY.search, {key for each in labels.values() for key in each} - in_use)
        ),
    }


def _lines(found: Mapping[str, Any], *, wide: bool) -> Iterator[Text]:
    left_out = "".join(f", {count:,} {cause}" for cause, count in sorted(found["leftOut"].items()))
    yield Text(f"{counted(found['nodes'], 'node')}{left_out}; {counted(found['gpus'], 'usable GPU')}", "bold")
    yield Text()
    table = [["level", "domains", "nodes each", "GPUs each", "unlabelled", "label"]]
    for level in found["levels"]:
        several = len(level["nodeLabels"]) > 1
        keys = ", ".join(
            f"{key} ({count:,})" if several else key for key, count in level["nodeLabels"].items()
        )
        spans = [extent([domain[field] for domain in level["domains"]]) for field in ("nodes", "gpus")]
        domains, unlabelled = f"{len(level['domains']):,}", f"{len(level['unlabelledNodes']):,}"
        table.append([level["name"], domains, *spans, unlabelled, printable(keys) or "none found"])
    yield from table_lines(table, range(1, 5))

    for level in found["levels"]:
        lacking = level["unlabelledNodes"]
        if lacking and level["domains"]:
            most = len(lacking) if wide else _LISTED
            hint = " (-o wide lists all)" if len(lacking) > most else ""
            yield Text()
            yield Text.assemble(
                (f"No {level['name']} label", "bold yellow"), f": {printable(some(lacking, most))}{hint}"
            )
        if wide and level["domains"]:
            rows = [[each["id"], f"{each['nodes']:,}", f"{each['gpus']:,}"] for each in level["domains"]]
            yield Text()
            yield from table_lines([[level["name"], "nodes", "GPUs"], *rows], range(1, 3))
    if found["otherLabels"] and not all(level["domains"] for level in found["levels"]):
        yield Text()
        keys = printable(", ".join(found["otherLabels"]))
        yield Text(f"Labels that may name a level (try --level NAME=KEY): {keys}")
