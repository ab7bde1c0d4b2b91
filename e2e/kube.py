"""kubectl for tests. Objects are plain dicts. Run under `python -m e2e.cluster run -- CMD...`."""

import contextlib
import json
import secrets

from e2e.cluster.layout import KUBECONFIG
from e2e.cluster.programs import CommandFailed, call
from tests import waiting

TOKEN_BINDING = "rlplacement-tokens"
GRANT_TOKENS = (
    *("create", "rolebinding", TOKEN_BINDING, "--clusterrole=rlplacement-controller-tokens"),
    "--serviceaccount=rlplacement-system:rlplacement-controller",
)
# The temporary namespaces that exist now, for the report of a failed test.
open_namespaces = []


def kubectl(*arguments, namespace=None, stdin=None, timeout=600):
    """Return kubectl's output, or raise CommandFailed with its error."""
    # The kubeconfig is named, so that a test can never act on the user's own cluster.
    scope = ["--kubeconfig", KUBECONFIG, *(["-n", namespace] if namespace else [])]
    return call("kubectl", *scope, *arguments, input=stdin or "", timeout=timeout)


def apply(*objects, namespace=None):
    kubectl("apply", "-f", "-", namespace=namespace, stdin=_as_list(objects))


def create(*objects, namespace=None):
    """Create objects and return them as stored. Quicker than `apply` for many, and takes `generateName`."""
    output = kubectl(
        "create", "-f", "-", "-o", "jsonpath={@}{'\\n'}", namespace=namespace, stdin=_as_list(objects)
    )
    return [json.loads(line) for line in output.splitlines()]


def owned_by(namespace):
    """Metadata with which an object outside the namespace is deleted along with it."""
    uid = get("namespace", namespace)["metadata"]["uid"]
    return {"ownerReferences": [{"apiVersion": "v1", "kind": "Namespace", "name": namespace, "uid": uid}]}


def create_for(namespace, *objects):
    """Create objects of the whole cluster, which last as long as the namespace does.

    One that an earlier namespace still owns is replaced, since it may be deleted at any moment.
    """
    owner = owned_by(namespace)
    kubectl("delete", "--ignore-not-found", "-f", "-", stdin=_as_list(objects))
    create(*({**each, "metadata": each["metadata"] | owner} for each in objects))


def get(kind, name, namespace=None):
    """Return an object, or None if there is none."""
    output = kubectl("get", kind, name, "-o", "json", "--ignore-not-found", namespace=namespace)
    return json.loads(output) if output else None


def items(kind, namespace=None, selector=""):
    return json.loads(kubectl("get", kind, "-l", selector, "-o", "json", namespace=namespace))["items"]


def patch(kind, name, change, namespace=None, *, subresource=None):
    """Apply a merge patch, or a JSON patch if `change` is a list."""
    flags = ["--type", "json" if isinstance(change, list) else "merge"]
    flags += ["--subresource", subresource] if subresource else []
    kubectl("patch", kind, name, *flags, "-p", json.dumps(change), namespace=namespace)


def delete(kind, name, namespace=None, *, wait=True, force=False):
    flags = ["--force", "--grace-period=0"] if force else []
    kubectl(
        "delete", kind, name, "--ignore-not-found", f"--wait={str(wait).lower()}", *flags, namespace=namespace
    )


def wait_until(check, what, *, timeout=240, interval=1, retry=CommandFailed):
    """Return the first true value of `check()`. A kubectl that fails counts as not yet."""
    return waiting.wait_until(check, what, timeout=timeout, interval=interval, retry=retry)


def condition(found, kind):
    """Return one of an object's conditions, or {}."""
    conditions = (found or {}).get("status", {}).get("conditions") or []
    return next((entry for entry in conditions if entry["type"] == kind), {})


def is_true(found, kind):
    return condition(found, kind).get("status") == "True"


def wait_for_condition(kind, name, namespace, type="Ready", *, status="True", reason=None, timeout=240):  # noqa: A002
    """Wait for a condition that is about the object's present spec, and return the object."""
    seen = {}

    def reached():
        found = get(kind, name, namespace)
        seen["condition"] = entry = condition(found, type)
        if entry.get("status") != status or reason not in (None, entry.get("reason")):
            return None
        generation = found["metadata"].get("generation")
        return found if entry.get("observedGeneration", generation) == generation else None

    try:
        return wait_until(reached, f"{kind}/{name} to have {type}={status} {reason or ''}", timeout=timeout)
    except TimeoutError as error:
        raise TimeoutError(f"{error}; the condition was {seen.get('condition')}") from None


def create_namespace(name):
    """Its owner lets the operator read its Ray tokens, with the command that the docs give."""
    kubectl("create", "namespace", name)
    kubectl(*GRANT_TOKENS, namespace=name)
    wait_until(lambda: get("serviceaccount", "default", name), f"namespace {name}", interval=0.2)


@contextlib.contextmanager
def temporary_namespace(prefix="test"):
    """A fresh namespace. Afterwards its pods are gone, so the GPUs are free for whoever is next."""
    name = f"{prefix}-{secrets.token_hex(3)}"
    create_namespace(name)
    open_namespaces.append(name)
    try:
        yield name
    finally:
        open_namespaces.remove(name)
        kubectl("delete", "namespace", name, "--wait=false")
        # The namespace controller would get to these too, but only after five seconds.
        kubectl("delete", "rayjobs,rayclusters", "--all", "--wait=false", namespace=name)
        kubectl("delete", "--raw", f"/api/v1/namespaces/{name}/pods?gracePeriodSeconds=1")
        wait_until(lambda: not kubectl("get", "pods", "-o", "name", namespace=name), f"{name} to empty")


def _as_list(objects):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
