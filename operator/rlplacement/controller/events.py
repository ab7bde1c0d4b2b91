"""Posts Kubernetes Events. They are for people, so a failure to post one stops nothing."""

import logging
import time

from rlplacement.controller.objects import Object
from rlplacement.controller.status import Event, timestamp
from rlplacement.runtime.kube import EVENTS, Kube, KubeError

log = logging.getLogger(__name__)


async def post_event(kube: Kube, api_version: str, kind: str, about: Object, event: Event) -> None:
    now = timestamp(time.time())
    body = {
        "metadata": {"generateName": f"{about.name[:200].rstrip('.-')}-"},
        "involvedObject": {
            "apiVersion": api_version,
            "kind": kind,
            "namespace": about.namespace,
            "name": about.name,
            "uid": about.uid,
        },
        "type": event.type,
        "reason": event.reason,
        "message": event.message,
        "source": {"component": "rlplacement"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await kube.create(EVENTS.path(about.namespace), body)
    except KubeError as error:
        log.warning("could not post an Event: %s", error)
