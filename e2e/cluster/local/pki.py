"""A throwaway certificate authority, and a kubeconfig for each client of the API server."""

import json

from e2e.cluster.layout import NODES, STATE
from e2e.cluster.local.addresses import API_SERVICE, CONTROL_PLANE, node_ip
from e2e.cluster.programs import call

PKI = STATE / "pki"


def kubeconfig(name):
    return STATE / f"{name}.kubeconfig"


def write_all():
    PKI.mkdir(parents=True, mode=0o700)
    _certificate("ca", "/CN=rlplacement-test")
    _certificate("accounts", "/CN=service-accounts")
    names = f"IP:{CONTROL_PLANE},IP:{API_SERVICE},DNS:kubernetes.default.svc"
    _client("apiserver", "/CN=apiserver", f"{names},DNS:kubernetes.default.svc.cluster.local")
    _client("admin", "/O=system:masters/CN=admin")
    for name in ("kube-controller-manager", "kube-scheduler", "kube-proxy"):
        _client(name, f"/CN=system:{name}")
    for node in NODES:
        _client(node, f"/O=system:nodes/CN=system:node:{node}", f"IP:{node_ip(node)}")


def _certificate(name, subject, *options):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", f"{name}.key"]
    call(
        "openssl",
        "req",
        "-x509",
        *key,
        "-subj",
        subject,
        "-days",
        365,
        "-out",
        f"{name}.crt",
        *options,
        cwd=PKI,
    )


def _client(name, subject, alternative_names=None):
    extensions = ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
    if alternative_names:
        extensions.append(f"subjectAltName={alternative_names}")
    options = [word for extension in extensions for word in ("-addext", extension)]
    _certificate(name, subject, "-CA", "ca.crt", "-CAkey", "ca.key", *options)
    server = {"server": f"https://{CONTROL_PLANE}:6443", "certificate-authority": f"{PKI}/ca.crt"}
    user = {"client-certificate": f"{PKI}/{name}.crt", "client-key": f"{PKI}/{name}.key"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
        "current-context": "test",
    }
    kubeconfig(name).touch(0o600)
    kubeconfig(name).write_text(json.dumps(config))
