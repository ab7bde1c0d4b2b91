"""The nodes and the trainer that the tests of `rlplacement plan` share."""

from tests.clusters import component
from tests.command_line import (
    kube_node,
)

TRAIN = component("train", workers=8, gpu=1, topology={"required": "rack"})
# r0: a b    r1: c d    r2: e
NODES = [kube_node(name, f"r{index // 2}") for index, name in enumerate("abcde")]


def hosts_of(found):
    return sorted({rank["host"] for rank in found["ranks"]})
