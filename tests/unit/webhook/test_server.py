"""The handlers over HTTP, with a stand-in API server whose watch lags or fails."""

import asyncio
import base64
import json
import threading
from collections import defaultdict

import pytest
from aiohttp.http_exceptions import LineTooLong
from aiohttp.test_utils import TestClient, TestServer

from rlplacement.api import names
from rlplacement.runtime.kube import NODES, PODS, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.webhook import admission, lookup
from rlplacement.webhook.admission import Hooks
from rlplacement.webhook.lookup import Lookup
from rlplacement.webhook.server import admission_app, health_app
from tests.unit.webhook.pods import NODE, admitted, annotated, ray_pod
from tests.unit.webhook.specs import BAD_ANNOTATIONS, job

SETTINGS = Settings(excluded_namespaces=("kube-system",))
BAD_SPEC = job(topology={"required": "row"})


class Api:
    def __init__(self):
        self.objects, self.reads, self.down = {}, [], False
        self.events, self.watched_since = defaultdict(asyncio.Queue), defaultdict(list)

    async def request(self, _method, path, headers):
        self.reads.append(path)
        if self.down or path not in self.objects:
            raise KubeError(0 if self.down else 404, "no")
        return self.objects[path]

    async def watch(self, path, since, *_, **__):
        self.watched_since[path].append(since)
        while isinstance(event := await self.events[path].get(), dict):
            yield event
        if event:
            raise event

    async def put(self, kind, name, metadata, *, namespace=None, event="ADDED"):
        """With no event, only a direct read finds it."""
        item = {
            "metadata": {"name": name, "namespace": namespace, "uid": "1", "resourceVersion": "2", **metadata}
        }
        self.objects[kind.path(namespace, name)] = item
        if event:
            await self.send(kind, {"type": event, "object": item})

    async def send(self, kind, event):
        self.events[kind.path()].put_nowait(event)
        while not self.events[kind.path()].empty():
            await asyncio.sleep(0)


class Webhook:
    def __init__(self, api, client, stopping):
        self.api, self.client, self.stopping = api, client, stopping

    async def ask(self, path, kind, item, **fields):
        request = {
            "uid": "u",
            "operation": "CREATE",
            "kind": {"kind": kind},
            "namespace": "ns",
            "object": item,
        }
        reply = await self.client.post(path, json={"request": request | fields})
        response = (await reply.json())["response"]
        assert response["uid"] == "u"
        return response

    async def add_pod(self, pod, **options):
        await self.api.put(PODS, "pod", pod["metadata"], namespace="ns", **options)

    async def bind(self, uid="1"):
        """The labels that a binding of the pod gets, or None."""
        binding = {"metadata": {"name": "pod", "uid": uid}, "target": {"name": NODE.name}}
        response = await self.ask("/mutate-bindings", "Binding", binding)
        assert response["allowed"]
        if "patch" not in response:
            return None
        return json.loads(base64.b64decode(response["patch"]))[0]["value"][names.RAY_LABELS_ANNOTATION]


@pytest.fixture
async def webhook():
    api, stopping = Api(), asyncio.Event()
    hooks = Hooks(SETTINGS, Lookup(api, SETTINGS))
    watches = asyncio.create_task(hooks.lookup.run())
    await api.put(NODES, NODE.name, {"labels": NODE.labels})
    async with TestClient(TestServer(admission_app(hooks, stopping))) as client:
        yield Webhook(api, client, stopping)
    assert not watches.done(), "the process would have exited"
    watches.cancel()


async def test_what_the_watches_have_costs_no_read(webhook):
    await webhook.add_pod(admitted(ray_pod()))
    assert "rack-id=z1__c1" in await webhook.bind()
    assert webhook.api.reads == []


async def test_a_pod_that_the_watch_has_not_brought_yet_is_read(webhook):
    await webhook.add_pod(admitted(ray_pod()), event=None)
    assert "host-id=gpu-1" in await webhook.bind()


async def test_an_earlier_pod_of_the_same_name_is_not_mistaken_for_this_one(webhook):
    await webhook.add_pod(admitted(ray_pod(labels={names.KUBERAY_REPLICA_INDEX: "0"})))
    await webhook.add_pod(admitted(ray_pod(labels={names.KUBERAY_REPLICA_INDEX: "1"})), event=None)
    assert "replica-index=1" in await webhook.bind(uid="2")


async def test_a_binding_that_overtakes_the_lifting_of_the_gate_still_gets_the_slot(webhook):
    gated = admitted(ray_pod(annotations={names.STEER: "grpo"}))
    await webhook.add_pod(gated)
    await webhook.add_pod(annotated(gated, {names.SLOT_ANNOTATION: "s1"}), event=None)
    assert "slot-id=s1" in await webhook.bind()


# aiohttp raises LineTooLong for an event of over 4 MiB, which a tenant's pod can cause.
@pytest.mark.parametrize("error", [KubeError(0, "cut"), KubeError(410, "gone"), LineTooLong(b"{", 2**22)])
async def test_a_failed_watch_forgets_what_it_knew(webhook, error):
    await webhook.add_pod(admitted(ray_pod()))
    await webhook.api.send(NODES, error)
    await webhook.api.put(NODES, NODE.name, {"labels": {"rlplacement.io/rack": "new"}}, event=None)
    assert "rack-id=new" in await webhook.bind()


async def test_a_watch_goes_on_from_its_last_bookmark_or_else_starts_afresh(webhook):
    await webhook.add_pod(admitted(ray_pod()))
    await webhook.api.send(PODS, None)
    assert await webhook.bind()
    assert webhook.api.reads == [PODS.path("ns", "pod")]

    await webhook.api.send(PODS, {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "7"}}})
    await webhook.add_pod(admitted(ray_pod()))
    await webhook.api.send(PODS, None)
    assert await webhook.bind()
    assert len(webhook.api.reads) == 1
    await webhook.api.send(PODS, KubeError(410, "gone"))
    assert webhook.api.watched_since[PODS.path()] == ["", "", "7", ""]


@pytest.mark.parametrize(
    "bulk",
    [{"annotations": {"rlplacement.io/x": "x" * 5000}}, {"labels": {f"key-{n}": "x" for n in range(500)}}],
    ids=["annotation", "labels"],
)
async def test_a_pod_that_grows_large_leaves_the_cache_and_still_gets_its_labels(webhook, bulk):
    await webhook.add_pod(admitted(ray_pod()))
    await webhook.add_pod(admitted(ray_pod(**bulk)), event="MODIFIED")
    assert "host-id=gpu-1" in await webhook.bind()
    assert webhook.api.reads == [PODS.path("ns", "pod")]


async def test_a_pod_that_finds_the_cache_full_still_gets_its_labels(webhook, monkeypatch):
    monkeypatch.setattr(lookup, "MAX_CACHED_PODS", 1)
    await webhook.api.put(PODS, "other", {}, namespace="other")
    await webhook.add_pod(admitted(ray_pod()))
    assert "host-id=gpu-1" in await webhook.bind()
    assert webhook.api.reads == [PODS.path("ns", "pod")]


async def test_a_burst_from_one_namespace_does_not_go_before_another():
    hooks, served = Hooks(SETTINGS, Lookup(Api(), SETTINGS)), []

    async def create(namespace):
        await hooks.pods(
            {"operation": "CREATE", "kind": {"kind": "Pod"}, "namespace": namespace, "object": ray_pod()}
        )
        served.append(namespace)

    await asyncio.gather(*map(create, ["busy"] * 50 + ["quiet"]))
    assert served.index("quiet") == 1


async def test_large_specs_are_parsed_one_at_a_time_while_pods_are_served(webhook, monkeypatch):
    parse_spec, started, proceed = admission.parse_spec, [], threading.Event()

    def slow_parse(spec):
        started.append(threading.current_thread())
        proceed.wait(10)
        return parse_spec(spec)

    monkeypatch.setattr(admission, "parse_spec", slow_parse)
    large = {"metadata": {"annotations": {"a": "x" * 70_000}}, "spec": job()}
    calls = asyncio.gather(
        *(webhook.ask("/validate-placements", names.KIND, large, namespace=each) for each in "abc")
    )
    while not started:
        await asyncio.sleep(0.01)
    assert "patch" in await webhook.ask("/mutate-pods", "Pod", ray_pod())
    assert len(started) == 1
    proceed.set()
    assert [response["allowed"] for response in await calls] == [True] * 3
    assert threading.current_thread() not in started


async def test_a_long_name_does_not_flood_the_log(webhook, caplog):
    pod = ray_pod(annotations={names.NODE_RANK_VARIABLE: "not a name"})
    pod["metadata"]["generateName"] = "x" * 100_000
    await webhook.ask("/mutate-pods", "Pod", pod)
    assert [record.object for record in caplog.records if record.levelname == "WARNING"] == ["x" * 253]


async def test_a_deleted_node_is_forgotten(webhook):
    await webhook.add_pod(admitted(ray_pod()))
    await webhook.api.put(NODES, NODE.name, {}, event="DELETED")
    webhook.api.objects.clear()
    assert await webhook.bind() is None


async def test_with_the_api_server_down_pods_are_still_allowed(webhook):
    webhook.api.down = True
    assert await webhook.bind() is None
    response = await webhook.ask("/mutate-pods", "Pod", ray_pod(nodeName="unseen"))
    assert names.TOPOLOGY_UNKNOWN in base64.b64decode(response["patch"]).decode()


@pytest.mark.parametrize(
    "item", [None, 7, {}, {"metadata": 1, "spec": 2}, ray_pod() | {"spec": {"containers": []}}]
)
@pytest.mark.parametrize(("path", "kind"), [("/mutate-pods", "Pod"), ("/mutate-bindings", "Binding")])
async def test_an_error_of_ours_allows_the_object_unchanged(webhook, path, kind, item, caplog):
    assert await webhook.ask(path, kind, item) == {"uid": "u", "allowed": True}
    assert "allowed a request unchanged" in caplog.text


@pytest.mark.parametrize("fields", [{"operation": "UPDATE"}, {"namespace": "kube-system"}])
async def test_updates_and_other_namespaces_are_left_alone(webhook, fields):
    pod = ray_pod(annotations={names.STEER: "grpo"})
    assert await webhook.ask("/mutate-pods", "Pod", pod, **fields) == {"uid": "u", "allowed": True}


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b'{"request": {"uid": 1}}', b"[" * 100_000], ids=len)
async def test_what_is_not_a_review_is_a_bad_request(webhook, body):
    assert (await webhook.client.post("/mutate-pods", data=body)).status == 400


@pytest.mark.parametrize(
    ("metadata", "spec", "old_spec", "allowed"),
    [
        ({}, job(), None, True),
        ({}, BAD_SPEC, None, False),
        ({}, BAD_SPEC, job(), False),
        ({"finalizers": []}, BAD_SPEC, BAD_SPEC, True),
        ({"deletionTimestamp": "now"}, BAD_SPEC, job(), True),
    ],
)
async def test_only_a_new_bad_spec_is_refused(webhook, metadata, spec, old_spec, allowed):
    old = old_spec and {"metadata": {}, "spec": old_spec}
    item = {"metadata": metadata, "spec": spec}
    response = await webhook.ask("/validate-placements", names.KIND, item, oldObject=old)

    assert response["allowed"] == allowed
    if not allowed:
        assert response["status"]["message"].startswith("spec.topology.required: ")


async def test_the_name_of_a_slot_table_is_refused(webhook):
    item = {"metadata": {"name": "slots-6f1c2a52-3b0e-4c7d-9a11-0123456789ab"}, "spec": job()}
    response = await webhook.ask("/validate-placements", names.KIND, item, oldObject=None)
    assert response["status"]["message"].startswith("metadata.name: slots-<UID> is kept for")


def carrying(text, **metadata):
    annotations = {} if text is None else {names.PLACEMENT_ANNOTATION: text}
    return {"metadata": {"name": "job", "annotations": annotations, **metadata}}


@pytest.mark.parametrize(("text", "named"), BAD_ANNOTATIONS.values(), ids=BAD_ANNOTATIONS)
async def test_a_bad_annotation_is_refused_with_the_fields_name(webhook, text, named):
    status = (await webhook.ask("/validate-annotations", "RayJob", carrying(text)))["status"]
    assert status["message"].startswith(f"metadata.annotations[rlplacement.io/placement]: {named}")
    assert status["details"]["kind"] == "RayJob"


@pytest.mark.parametrize(
    ("new", "old", "allowed", "warned"),
    [
        (carrying('{"components": [{"name": "a"}]}'), carrying("["), True, False),
        (carrying("components: [{name: a, <<: {name: b}}]"), None, True, True),
        (carrying("["), carrying("components: [{name: a}]"), False, False),
        (carrying("[", finalizers=[]), carrying("["), True, False),
        (carrying(None), carrying("["), True, False),
        (carrying("[", labels={names.KUBERAY_ORIGIN: "RayJob"}), None, True, False),
        (carrying("[", labels={names.KUBERAY_ORIGIN: "RayJob"}), carrying("]"), True, True),
    ],
    ids=["mended", "a surprise", "broken", "unchanged", "removed", "KubeRay's copy", "an edit of the copy"],
)
async def test_only_a_new_bad_annotation_is_refused(webhook, new, old, allowed, warned):
    response = await webhook.ask("/validate-annotations", "RayCluster", new, oldObject=old)
    assert (response["allowed"], "warnings" in response) == (allowed, warned)


async def test_a_stopping_replica_answers_and_closes_the_connection(webhook):
    webhook.stopping.set()
    reply = await webhook.client.post("/validate-placements", json={"request": {"uid": "u"}})
    assert (reply.status, reply.headers["Connection"]) == (200, "close")


async def test_probes_and_metrics(webhook):
    await webhook.ask("/mutate-pods", "Pod", ray_pod())
    answers = iter([False, True])
    async with TestClient(TestServer(health_app(lambda: next(answers)))) as client:
        assert [(await client.get(path)).status for path in ("/healthz", "/readyz", "/readyz")] == [
            200,
            503,
            200,
        ]
        text = await (await client.get("/metrics")).text()

    assert 'rlplacement_webhook_requests_total{hook="pods",outcome="override"}' in text
    assert 'rlplacement_webhook_duration_seconds_count{hook="pods"}' in text
