"""An in-memory Kubernetes API server, with its garbage collector. Kinds are named by their plurals.

A stored object is never changed, only replaced, so readers share it and must not change it either.
There is no schema validation and no RBAC.
"""

import json
import re
import uuid
from collections import defaultdict
from urllib.parse import unquote

import jsonpatch

from tests.simulation.selectors import matches

_PATH = re.compile(
    r"/(?:api|apis/[^/]+)/[^/]+(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?(?:/(status|eviction))?"
)
_WITH_STATUS_SUBRESOURCE = ("pods", "nodes", "rayclusters", "rayjobs", "rlplacements")
_SET_BY_THE_SERVER = (
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
)
_GARBAGE_COLLECTION_SECONDS = 1


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def copy(body):
    return json.loads(json.dumps(body))


def merged(old, patch):
    """Applies a JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    new = old | {key: merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in new.items() if value is not None}


def key_of(body):
    return body["metadata"].get("namespace", ""), body["metadata"]["name"]


class ApiServer:
    def __init__(self, clock, random):
        self._clock, self._random, self._version = clock, random, 0
        self._objects = defaultdict(dict)
        # Each is called with the kind, "ADDED", "MODIFIED" or "DELETED", and the object.
        self.watchers = []
        # The HTTP status with which every request for a kind is refused.
        self.refused_kinds = {}
        # A PodDisruptionBudget's `maxUnavailable` for all Ray workers, or None for no budget.
        self.max_unavailable = None
        self._collect_garbage_soon = clock.debounced(_GARBAGE_COLLECTION_SECONDS, self._collect_garbage)

    def serve(self, method, path, body=None, params=None, headers=None):
        """Answers an HTTP request, or raises ApiError."""
        parts = _PATH.fullmatch(path).groups("")
        namespace, kind, name, subresource = map(unquote, parts)
        if status := self.refused_kinds.get(kind):
            raise ApiError(status, f"{kind} cannot be served")
        match method:
            case "GET" if name:
                answer = self._existing(kind, namespace, name)
            case "GET":
                answer = self._page(kind, namespace, params or {}, (headers or {}).get("Accept", ""))
            case "POST" if subresource == "eviction":
                answer = self.evict(namespace, name, body["deleteOptions"])
            case "POST":
                answer = self.create(kind, namespace, body)
            case "PUT":
                answer = self.replace(kind, namespace, name, copy(body), subresource)
            case "PATCH":
                answer = self.patch(kind, namespace, name, body, subresource)
            case "DELETE":
                answer = self.delete(kind, namespace, name, body)
        return copy(answer)

    def evict(self, namespace, name, options):
        pod = self._existing("pods", namespace, name)
        if self.max_unavailable is not None and pod["status"]["phase"] == "Running":
            workers = [p for p in self.items("pods", namespace) if matches(p, "ray.io/node-type=worker")]
            down = sum(
                p["status"]["phase"] != "Running" or "deletionTimestamp" in p["metadata"] for p in workers
            )
            if down >= self.max_unavailable:
                raise ApiError(429, "Cannot evict pod as it would violate the pod's disruption budget.")
        if not options.get("dryRun"):
            self.delete("pods", namespace, name, options)
        return {"metadata": {}}

    def get(self, kind, namespace, name):
        return self._objects[kind].get((namespace, name))

    def items(self, kind, namespace=None):
        """Oldest first."""
        return [body for key, body in self._objects[kind].items() if not namespace or key[0] == namespace]

    def create(self, kind, namespace, body):
        body = copy(body)
        metadata = body["metadata"]
        if "name" not in metadata:
            metadata["name"] = metadata["generateName"] + self.random_suffix()
        if self.get(kind, namespace, metadata["name"]):
            raise ApiError(409, f'{kind} "{metadata["name"]}" already exists')
        metadata["uid"] = str(uuid.UUID(int=self._random.getrandbits(128), version=4))
        metadata |= {"creationTimestamp": self._clock.timestamp(), "generation": 1}
        metadata |= {"namespace": namespace} if namespace else {}
        if kind == "pods":
            body.setdefault("status", {"phase": "Pending"})
        if metadata.get("ownerReferences"):
            self._collect_garbage_soon()
        return self._store(kind, "ADDED", body)

    def replace(self, kind, namespace, name, new, subresource=""):
        old = self._existing(kind, namespace, name)
        before = old["metadata"]
        for field in ("resourceVersion", "uid"):
            if new["metadata"].get(field, before[field]) != before[field]:
                raise ApiError(409, f'{kind} "{name}": the object has been modified')
        if subresource:
            new = old | {"status": new.get("status")}
        elif kind in _WITH_STATUS_SUBRESOURCE:
            new = new | {"status": old.get("status")}
        new = {key: value for key, value in new.items() if value is not None}
        metadata = new["metadata"] = {
            **{key: value for key, value in new["metadata"].items() if value},
            **{key: before[key] for key in _SET_BY_THE_SERVER if key in before},
        }
        if new == old:
            return old
        _check_update(kind, old, new)
        metadata["generation"] += new.get("spec") != old.get("spec")
        finalized = "deletionTimestamp" in metadata and not metadata.get("finalizers") and kind != "pods"
        return self._store(kind, "DELETED" if finalized else "MODIFIED", new)

    def patch(self, kind, namespace, name, patch, subresource=""):
        """A dict is a merge patch, and a list is a JSON patch."""
        old, patch = self._existing(kind, namespace, name), copy(patch)
        try:
            new = (
                merged(old, patch)
                if isinstance(patch, dict)
                else jsonpatch.apply_patch(copy(old), patch, True)
            )
        except (jsonpatch.JsonPatchException, jsonpatch.JsonPointerException):
            raise ApiError(422, "the server rejected our request due to an error in our request") from None
        return self.replace(kind, namespace, name, new, subresource)

    def delete(self, kind, namespace, name, options=None):
        old, options = self._existing(kind, namespace, name), options or {}
        metadata = old["metadata"]
        if any(metadata[field] != value for field, value in options.get("preconditions", {}).items()):
            raise ApiError(409, f'{kind} "{name}": the precondition failed')
        grace = options.get("gracePeriodSeconds", 30) if kind == "pods" and _awaits_kubelet(old) else 0
        if not grace and not metadata.get("finalizers"):
            return self._store(kind, "DELETED", old)
        if "deletionTimestamp" in metadata:
            return old
        marks = {"deletionTimestamp": self._clock.timestamp(grace), "generation": metadata["generation"] + 1}
        return self._store(kind, "MODIFIED", old | {"metadata": metadata | marks})

    def bind(self, pod, node, annotations):
        """As with a Binding, the annotations land on the pod together with its node."""
        change = {"metadata": {"annotations": annotations or None}, "spec": {"nodeName": node}}
        bound = merged(pod, change if annotations else {"spec": change["spec"]})
        scheduled = {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "True"}]}
        return self._store("pods", "MODIFIED", bound | {"status": scheduled})

    def random_suffix(self):
        return "".join(self._random.choices("bcdfghjklmnpqrstvwxz2456789", k=5))

    def _existing(self, kind, namespace, name):
        if found := self.get(kind, namespace, name):
            return found
        raise ApiError(404, f'{kind} "{name}" not found')

    def _page(self, kind, namespace, params, accept):
        selectors = params.get("labelSelector", ""), params.get("fieldSelector", "")
        after = tuple(params.get("continue", "").split("/"))
        items = [
            each for each in self.items(kind, namespace) if key_of(each) > after and matches(each, *selectors)
        ]
        page = sorted(items, key=key_of)[: int(params.get("limit", len(items)))]
        metadata = {"resourceVersion": str(self._version)}
        if len(page) < len(items):
            metadata["continue"] = "/".join(key_of(page[-1]))
        if "PartialObjectMetadata" in accept:
            page = [{"metadata": each["metadata"]} for each in page]
        return {"metadata": metadata, "items": page}

    def _store(self, kind, change, body):
        self._version += 1
        body = body | {"metadata": body["metadata"] | {"resourceVersion": str(self._version)}}
        if change == "DELETED":
            del self._objects[kind][key_of(body)]
            self._collect_garbage_soon()
        else:
            self._objects[kind][key_of(body)] = body
        for watcher in list(self.watchers):
            watcher(kind, change, body)
        return body

    def _collect_garbage(self):
        objects = [
            (kind, body) for kind in list(self._objects) if kind != "events" for body in self.items(kind)
        ]
        uids = {body["metadata"]["uid"] for _, body in objects}
        for kind, body in objects:
            owners = body["metadata"].get("ownerReferences")
            if owners and not any(owner["uid"] in uids for owner in owners):
                self.delete(kind, *key_of(body))


def _awaits_kubelet(pod):
    return pod["spec"].get("nodeName") and pod["status"]["phase"] not in ("Succeeded", "Failed")


def _check_update(kind, old, new):
    added = set(new["metadata"].get("finalizers", ())) - set(old["metadata"].get("finalizers", ()))
    if added and "deletionTimestamp" in old["metadata"]:
        raise ApiError(422, "no new finalizers can be added if the object is being deleted")
    if kind == "pods":
        before, after = old["spec"], new["spec"]
        gates = before.get("schedulingGates", ())
        if any(gate not in gates for gate in after.get("schedulingGates", ())):
            raise ApiError(422, "spec.schedulingGates: only deletion is allowed")
        mutable = {"tolerations", *(("schedulingGates", "affinity", "nodeSelector") if gates else ())}
        if any(before.get(key) != after.get(key) for key in (before.keys() | after.keys()) - mutable):
            raise ApiError(422, "spec: pod updates may not change these fields")
