"""A kubelet plugin for fake devices: `python dra_plugin.py DRIVER...`, in a pod on each node.

The kubelet starts a pod only after the driver of each claim has prepared it. This driver says yes to every
claim, and puts no device into the container. The tests write the ResourceSlices.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

REGISTRY = "/var/lib/kubelet/plugins_registry"
# Field numbers of the kubelet's `pluginregistration` and `dra/v1` APIs, which have no Python package.
PLUGIN_TYPE, PLUGIN_NAME, PLUGIN_VERSIONS = 1, 2, 4
CLAIMS, CLAIM_UID, MAP_KEY, MAP_VALUE = 1, 2, 1, 2


def field(number, value):
    """Encodes a string or a message that is shorter than 128 bytes."""
    return bytes([number << 3 | 2, len(value)]) + value


def fields(message, number):
    return [each.data for each in UnknownFieldSet(Empty.FromString(message)) if each.field_number == number]


def accept_claims(request, _context):
    uids = [uid for claim in fields(request, CLAIMS) for uid in fields(claim, CLAIM_UID)]
    return b"".join(field(CLAIMS, field(MAP_KEY, uid) + field(MAP_VALUE, b"")) for uid in uids)


def serve(driver):
    info = {PLUGIN_TYPE: "DRAPlugin", PLUGIN_NAME: driver, PLUGIN_VERSIONS: "v1.DRAPlugin"}
    services = {
        "pluginregistration.Registration": {
            "GetInfo": lambda *_: b"".join(field(number, text.encode()) for number, text in info.items()),
            "NotifyRegistrationStatus": lambda *_: b"",
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": accept_claims,
            "NodeUnprepareResources": accept_claims,
        },
    }
    server = grpc.server(ThreadPoolExecutor(2))
    for service, methods in services.items():
        handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    server.add_insecure_port(f"unix://{REGISTRY}/{driver}.sock")
    server.start()
    return server


if __name__ == "__main__":
    for running in [serve(driver) for driver in sys.argv[1:]]:
        running.wait_for_termination()
