"""Two replicas share a stand-in API server, so that time can jump and writes can collide."""

import asyncio
import base64
import contextlib
import copy
import random
import ssl
from datetime import UTC, datetime, timedelta

import jsonpatch
import pytest

from rlplacement.api import names
from rlplacement.runtime.kube import SECRETS, KubeError
from rlplacement.webhook.certificates import KEEP_TRUSTING, LIFETIME, issue, keyring_in
from rlplacement.webhook.renewal import MUTATING, VALIDATING, Renewal
from rlplacement.webhook.tls import ServingCertificate, follow_files

HOST = "hook.system.svc"
SECRET = SECRETS.path("system", "hook")
CONFIGURATIONS = [kind.path(name="hook") for kind in (MUTATING, VALIDATING)]


class Api:
    def __init__(self, seed=0):
        self.rng = random.Random(seed)
        self.objects = {SECRET: {"metadata": {"resourceVersion": 0}}} | {
            path: {
                "metadata": {"resourceVersion": 0},
                "webhooks": [{"clientConfig": {}}, {"clientConfig": {}}],
            }
            for path in CONFIGURATIONS
        }
        self.writes = 0
        self.may_patch = True
        self.after_write = lambda: None
        # A certificate issued now is due for renewal when the clock reaches the present.
        self.now = datetime.now(UTC) - LIFETIME * 0.9

    async def get(self, path):
        await self._delay()
        return copy.deepcopy(self.objects.get(path))

    async def request(self, _method, path):
        return await self.get(path)

    async def replace(self, path, body):
        await self._delay()
        self._store(path, body)

    async def patch(self, path, patch):
        await self._delay()
        if not self.may_patch:
            raise KubeError(403, "forbidden")
        self._store(path, jsonpatch.apply_patch(self.objects[path], patch))

    def _store(self, path, body):
        if body["metadata"]["resourceVersion"] != self.objects[path]["metadata"]["resourceVersion"]:
            raise KubeError(409, "conflict")
        self.writes += 1
        self.objects[path] = body | {"metadata": body["metadata"] | {"resourceVersion": self.writes}}
        self.after_write()

    async def _delay(self):
        for _ in range(self.rng.choice([0, 1, 2, 40])):
            await asyncio.sleep(0)

    def keyring(self):
        return keyring_in(self.objects[SECRET]["data"])

    def bundles(self):
        webhooks = (each for path in CONFIGURATIONS for each in self.objects[path]["webhooks"])
        return {base64.b64decode(each["clientConfig"]["caBundle"]) for each in webhooks}


class Replica:
    def __init__(self, api, service="hook"):
        self.serving = ServingCertificate()
        names = {"namespace": "system", "service": service, "secret": "hook", "configuration": "hook"}
        self.renewal = Renewal(api, self.serving, **names, clock=lambda: api.now)

    async def steps(self, count):
        for _ in range(count):
            with contextlib.suppress(KubeError):
                await self.renewal.step()


async def run(api, replicas, rounds, seconds=5):
    for _ in range(rounds):
        await asyncio.gather(*(replica.steps(2) for replica in replicas))
        api.now += timedelta(seconds=seconds)


def handshake(serving, authorities, host=HOST):
    """The certificate that a client gets who trusts these authorities. Raises if it does not verify."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    context = ssl.create_default_context(cadata=authorities.decode())
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    client = context.wrap_bio(back, there, server_hostname=host)
    server = serving.context.wrap_bio(there, back, server_side=True)
    for side in (client, server) * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return ssl.DER_cert_to_PEM_cert(client.getpeercert(binary_form=True)).encode()


async def installed(seed=0):
    api = Api(seed)
    replicas = [Replica(api), Replica(api)]
    await run(api, replicas, 3)
    return api, replicas


def served(api, replicas, host=HOST):
    return {handshake(replica.serving, bundle, host) for replica in replicas for bundle in api.bundles()}


@pytest.mark.parametrize("seed", range(15))
async def test_at_every_moment_of_a_renewal_each_replica_is_trusted(seed):
    api, replicas = await installed(seed)
    old = api.keyring().serving
    assert served(api, replicas) == {old.certificate}

    api.after_write = lambda: served(api, replicas)
    api.now = datetime.now(UTC)
    await run(api, replicas, 8)
    new = api.keyring().serving
    assert new != old
    assert served(api, replicas) == {new.certificate}

    await run(api, replicas, 3, KEEP_TRUSTING.total_seconds())
    assert api.bundles() == {new.authority}


async def test_nothing_is_written_at_rest():
    api, replicas = await installed()
    writes = api.writes
    await run(api, [*replicas, Replica(api)], 10, seconds=86_400)
    assert api.writes == writes


async def test_a_certificate_is_not_served_until_its_authority_has_been_published_a_while():
    api, replicas = await installed()
    old = api.keyring().serving
    api.may_patch, api.now = False, datetime.now(UTC)
    await run(api, replicas, 10, seconds=60)
    api.may_patch = True
    await run(api, replicas, 2)

    assert api.keyring().upcoming
    assert served(api, replicas) == {old.certificate}


async def test_a_replica_is_ready_only_once_it_is_trusted():
    api = Api()
    replica = Replica(api)
    configuration = api.objects.pop(CONFIGURATIONS[0])
    await replica.steps(2)
    assert not replica.serving.ready

    api.objects[CONFIGURATIONS[0]], api.may_patch = configuration, False
    await replica.steps(2)
    assert not replica.serving.ready

    api.may_patch = True
    await replica.steps(1)
    assert replica.serving.ready


async def test_the_annotation_renews_once():
    api, replicas = await installed()
    old = api.keyring().serving
    api.objects[SECRET]["metadata"]["annotations"] = {names.RENEW_ANNOTATION: "", "other": "kept"}
    await run(api, replicas, 12)

    assert api.keyring().retired_authority == old.authority
    assert api.keyring().upcoming is None
    assert api.objects[SECRET]["metadata"]["annotations"] == {"other": "kept"}


async def test_a_renamed_service_gets_a_certificate_of_its_name():
    api, _ = await installed()
    replicas = [Replica(api, service="renamed")]
    await run(api, replicas, 8)
    assert served(api, replicas, "renamed.system.svc") == {api.keyring().serving.certificate}


@pytest.mark.parametrize("key", ["ca.crt", "tls.crt", "tls.key"])
@pytest.mark.parametrize("damage", ["junk", "another's"])
async def test_a_damaged_secret_is_put_back(key, damage):
    api, replicas = await installed()
    keyring = api.keyring()
    other = dict(zip(["ca.crt", "tls.crt", "tls.key"], issue(HOST, api.now), strict=True))
    api.objects[SECRET]["data"][key] = base64.b64encode(b"junk" if damage == "junk" else other[key]).decode()
    assert api.keyring() is None

    await run(api, replicas, 1)
    assert api.keyring() == keyring


async def test_files_are_reloaded_and_half_a_change_is_passed_over(tmp_path, caplog):
    first, second = (issue(HOST, datetime.now(UTC)) for _ in range(2))
    serving = ServingCertificate()
    task = asyncio.create_task(follow_files(tmp_path, serving, period=0))

    async def write(certificate, key):
        (tmp_path / "tls.crt").write_bytes(certificate)
        (tmp_path / "tls.key").write_bytes(key)
        await asyncio.sleep(0)
        return handshake(serving, first.authority + second.authority)

    await asyncio.sleep(0)
    assert not serving.ready
    assert await write(first.certificate, first.key) == first.certificate
    assert serving.ready
    assert await write(second.certificate, first.key) == first.certificate
    assert await write(second.certificate, second.key) == second.certificate
    assert "cannot load the certificate" in caplog.text
    task.cancel()
