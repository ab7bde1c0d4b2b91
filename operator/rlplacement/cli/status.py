"""`rlplacement status`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from rich.text import Text

from rlplacement.api import names
from rlplacement.api.errors import UnreadableFormat
from rlplacement.api.plan import Plan
from rlplacement.api.progress import Progress
from rlplacement.api.record import Record, decode_record
from rlplacement.api.spelling import counted, some
from rlplacement.cli import reports
from rlplacement.cli.drawing.picture import picture_of, ranks_in_words
from rlplacement.cli.drawing.terminal import print_lines
from rlplacement.cli.history import get_history, get_placement, progress_data, progress_line
from rlplacement.cli.kubectl import PLANS, Kubectl, KubectlFailed
from rlplacement.cli.messages import BadInput, note, printable
from rlplacement.cli.output import draw, write_data


def run(kubectl: Kubectl, name: str, output: str) -> None:
    placement = get_placement(kubectl, name)
    name, status = placement["metadata"]["name"], placement.get("status") or {}
    record = _get_record(kubectl, placement)
    plan = record.reservation.plan if record.reservation else None
    spares = record.reservation.spares if record.reservation else ()
    awaited = _unready_pods(kubectl, status["cluster"]) if status.get("cluster") else {}
    progress = _get_progress(kubectl, placement)

    if output in ("json", "yaml"):
        data = {
            "name": name,
            "namespace": placement["metadata"].get("namespace"),
            "generation": placement["metadata"].get("generation"),
            "cluster": status.get("cluster"),
            "conditions": status.get("conditions") or [],
            "awaitedPods": [{"reason": reason, "pods": pods} for reason, pods in awaited.items()],
        }
        data |= {"progress": progress_data(progress)} if progress else {}
        if plan and record.reservation:
            data |= {"planGeneration": record.reservation.generation, "revision": record.reservation.revision}
            data |= reports.plan_summary(plan)
            data |= {"spareHosts": [each.host.node for each in spares]} if spares else {}
        write_data(data, output, reports.rank_rows(plan, broken=record.broken_since) if plan else None)
        return
    lines = list(_state_lines(placement, record, awaited))
    lines += [progress_line(progress)] if progress else []
    picture = picture_of(name, plan, broken=record.broken_since, spares=spares) if plan else None
    if output == "svg":
        if picture is None:
            raise BadInput(" ".join([f"{name} has no plan to draw.", *(line.plain for line in lines[1:])]))
        draw(replace(picture, remarks=[*picture.remarks, *(line.plain[:160] for line in lines[1:])]), output)
        return
    print_lines([*lines, Text()] if picture else lines)
    if picture:
        draw(picture, output)


def _get_record(kubectl: Kubectl, placement: Mapping[str, Any]) -> Record:
    try:
        stored = kubectl.get(PLANS, placement["metadata"]["name"])
        owners = stored["metadata"].get("ownerReferences") or () if stored else ()
        # A deleted placement of the same name may have left an RLPlan that is not garbage-collected yet.
        if stored and any(owner["uid"] == placement["metadata"]["uid"] for owner in owners):
            return decode_record(stored["spec"])
    except (KubectlFailed, UnreadableFormat) as error:
        note(f"the plan is not shown: {error}")
    return Record()


def _get_progress(kubectl: Kubectl, placement: Mapping[str, Any]) -> Progress | None:
    try:
        history = get_history(kubectl, placement)
    except BadInput as error:
        note(f"the job's progress is not shown: {error.message}")
        return None
    return history.progress if history else None


def _unready_pods(kubectl: Kubectl, cluster: str) -> dict[str, list[str]]:
    """Returns the names of the cluster's pods that are not ready, by reason."""
    try:
        pods = kubectl.items("pods", f"--selector={names.KUBERAY_CLUSTER}={cluster}")
    except KubectlFailed as error:
        note(f"the cluster's pods are not shown: {error}")
        return {}
    unready = sorted((reason, pod["metadata"]["name"]) for pod in pods if (reason := _why_not_ready(pod)))
    return {reason: [name for _, name in same] for reason, same in groupby(unready, key=itemgetter(0))}


def _why_not_ready(pod: Mapping[str, Any]) -> str | None:
    status = pod.get("status") or {}
    conditions = {each["type"]: each for each in status.get("conditions") or ()}
    if pod["metadata"].get("deletionTimestamp"):
        return "being deleted"
    if conditions.get("Ready", {}).get("status") == "True":
        return None
    if gates := pod["spec"].get("schedulingGates"):
        return "held by " + ", ".join(gate["name"] for gate in gates)
    if not pod["spec"].get("nodeName"):
        return f"not scheduled: {conditions.get('PodScheduled', {}).get('message') or 'no reason yet'}"
    containers = [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]
    waits = (each.get("state", {}).get("waiting", {}).get("reason") for each in containers)
    return f"not ready: {next(filter(None, waits), status.get('phase', 'Unknown'))}"


def _broken_lines(plan: Plan, broken_keys: Collection[str]) -> Iterator[Text]:
    """Names the ranks that are in broken groups, by component."""
    groups = {index for index, group in enumerate(plan.groups) if group.key in broken_keys}
    for component in plan.components:
        if lost := [(worker.replica, worker.rank) for worker in component.workers if worker.group in groups]:
            ranks = ranks_in_words(lost, component)
            yield Text.assemble(("Broken", "bold red"), f": {component.name} {ranks}")


def _state_lines(
    placement: Mapping[str, Any], record: Record, awaited: Mapping[str, list[str]]
) -> Iterator[Text]:
    metadata, status = placement["metadata"], placement.get("status") or {}
    reference = placement["spec"]["clusterRef"]
    cluster = f"{reference.get('kind', 'RayCluster')} {reference['name']}"
    yield Text(f"{names.KIND} {metadata.get('namespace')}/{metadata['name']} on {cluster}", "bold")
    for condition in status.get("conditions") or ():
        healthy = (condition["status"] == "True") == (condition["type"] in ("Ready", "Sized"))
        if condition["type"] == "Ready" or not healthy:
            state = condition["type"] if condition["status"] == "True" else f"Not {condition['type']}"
            # The time is that of the status. The reason may have changed since.
            since = f" since {condition['lastTransitionTime']} ({condition['reason']})"
            message = f": {printable(condition['message'])}" if condition.get("message") else ""
            yield Text.assemble((state, "bold green" if healthy else "bold red"), since, message)
    if status.get("observedGeneration") != metadata.get("generation"):
        yield Text(
            f"The controller has not seen generation {metadata.get('generation')}; try `rlplacement doctor`."
        )
    elif record.reservation and record.reservation.generation != metadata.get("generation"):
        yield Text(
            f"The plan in force is that of generation {record.reservation.generation}, an earlier spec."
        )
    if metadata.get("deletionTimestamp"):
        yield Text("It is being deleted, and waits for its groups to be released.")
    if record.reservation:
        yield from _broken_lines(record.reservation.plan, record.broken_since)
    for reason, pods in awaited.items():
        detail = f": {counted(len(pods), 'pod')} {printable(reason)} ({some(pods)})"
        yield Text.assemble(("Awaited", "bold yellow"), detail)
