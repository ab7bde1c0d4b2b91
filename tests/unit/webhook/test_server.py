"""The handlers over HTTP, with a stand-in API server whose watch lags or fails."""

import asyncio
import base64
import json
from collections import defaultdict

import pytest
from aiohttp.test_utils import TestClient, TestServer

from rlplacement.api import names
from rlplacement.runtime.kube import NODES, PODS, KubeError
from rlplacement.runtime.settings import Settings
from rlplacement.webhook.admission import Hooks
from rlplacement.webhook.lookup import Lookup
from rlplacement.webhook.server import admission_app, health_app
from tests.unit.webhook.pods import NODE, admitted, annotated, ray_pod
from tests.unit.webhook.specs import job

SETTINGS = Settings(excluded_namespaces=("kube-system",))
BAD_SPEC = job(topology={"required": "row"})


class Api:
    def __init__(self):
        self.objects, self.reads, self.down = {}, [], False
        self.events = defaultdict(asyncio.Queue)

    async def request(self, _method, path, headers):
        self.reads.append(path)
        if self.down or path not in self.objects:
            raise KubeError(0 if self.down else 404, "no")
        return self.objects[path]

    async def pages(self, *_, **__):
        yield {"metadata": {"resourceVersion": "1"}, "items": None}

    async def watch(self, path, *_, **__):
        while not isinstance(event := await self.events[path].get(), KubeError):
            yield event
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
    lookup = Lookup(api, SETTINGS)
    watches = asyncio.create_task(lookup.run())
    await api.put(NODES, NODE.name, {"labels": NODE.labels})
    async with TestClient(TestServer(admission_app(Hooks(SETTINGS, lookup), stopping))) as client:
        yield Webhook(api, client, stopping)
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


@pytest.mark.parametrize("status", [0, 410])
async def test_a_failed_watch_forgets_what_it_knew(webhook, status):
    await webhook.add_pod(admitted(ray_pod()))
    await webhook.api.send(NODES, KubeError(status, "cut"))
    await webhook.api.put(NODES, NODE.name, {"labels": {"rlplacement.io/rack": "new"}}, event=None)
    assert "rack-id=new" in await webhook.bind()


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

    assert 'rlplacement_webhook_requests_total{hook="pods",outcome="flag"}' in text
    assert 'rlplacement_webhook_duration_seconds_count{hook="pods"}' in text
