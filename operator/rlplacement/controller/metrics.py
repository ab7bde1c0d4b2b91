"""The controller's Prometheus metrics."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rlplacement.api.record import Record
from rlplacement.api.status import condition_of
from rlplacement.controller.cache import Cache
from rlplacement.controller.history.metrics import history_metrics
from rlplacement.controller.targets import is_meant_to_run
from rlplacement.planner.replicas.shortfall import shortfall_of
from rlplacement.topology.kuberay import lacks_topology

PLANS = Counter("rlplacement_plans", "Plans that were reserved for a new or edited spec, or to add to one.")
REPAIRS = Counter("rlplacement_repairs", "Plans that were reserved in place of broken groups.")
EVACUATIONS = Counter("rlplacement_evacuations", "Plans that were reserved to leave nodes at risk.")
REFUSALS = Counter("rlplacement_refusals", "Times that no plan was found.")
ROLLBACKS = Counter("rlplacement_rollbacks", "Plans whose groups stayed pending and were removed.")
RAY_JOBS = Counter("rlplacement_ray_jobs", "Jobs submitted to Ray clusters.", ["action"])
ERRORS = Counter("rlplacement_errors", "Passes that failed and will be tried again.")
LEADER = Gauge("rlplacement_leader", "1 on the replica that holds the Lease.")
PLANNING_SECONDS = Histogram("rlplacement_planning_seconds", "Time in the planner.")
TIME_TO_READY = Histogram(
    "rlplacement_time_to_ready_seconds",
    "Time from a placement's creation, or from when it stopped being Ready, until it is Ready.",
    buckets=(2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600),
)
SENT_PODS = Counter("rlplacement_steering_sent_pods", "Pods whose gate was lifted, each for one node.")
DELETED_PODS = Counter(
    "rlplacement_steering_deleted_pods", "Steered pods that were deleted, to be sent elsewhere."
)
RESIZES = Counter("rlplacement_resizes", "Times that sizing changed the pods of a worker group.")
GATED_PODS = Gauge("rlplacement_steering_gated_pods", "Pods that stay gated for now.")


class CacheCollector(Collector):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        placements = GaugeMetricFamily(
            "rlplacement_placements", "Placements by Ready reason.", labels=["reason"]
        )
        conditions = (condition_of(each.status, "Ready") for each in self._cache.placements)
        for reason, count in Tally(each["reason"] for each in conditions if each).items():
            placements.add_metric([reason], count)
        yield placements
        at_risk = GaugeMetricFamily(
            "rlplacement_nodes_at_risk", "A plan's nodes that may go soon.", labels=["namespace", "placement"]
        )
        for each in self._cache.placements:
            if (nodes := each.status.get("nodesAtRisk")) is not None:
                at_risk.add_metric([each.namespace, each.name], nodes)
        yield at_risk
        yield from self._spares()
        yield self._readiness()
        yield from history_metrics(self._cache)
        yield GaugeMetricFamily(
            "rlplacement_unlabelled_pods",
            "Ray pods that were bound to a node without getting its topology.",
            value=sum(lacks_topology(pod.metadata) for pod in self._cache.pods if pod.node),
        )

    def _readiness(self) -> GaugeMetricFamily:
        ready = GaugeMetricFamily(
            "rlplacement_ready", "1 if a placement is Ready, else 0.", labels=["namespace", "placement"]
        )
        for each in self._cache.placements:
            if is_meant_to_run(each, self._cache):
                is_ready = condition_of(each.status, "Ready").get("status") == "True"
                ready.add_metric([each.namespace, each.name], int(is_ready))
        return ready

    def _spares(self) -> Iterator[GaugeMetricFamily]:
        labels = ["namespace", "placement"]
        held = GaugeMetricFamily(
            "rlplacement_spare_hosts", "Spare hosts that a placement holds.", labels=labels
        )
        missing = GaugeMetricFamily(
            "rlplacement_missing_spare_hosts",
            "Spare hosts that a placement asks for and lacks.",
            labels=labels,
        )
        for placement in self._cache.placements:
            record = self._cache.record_of(placement)
            reservation = record.reservation if isinstance(record, Record) else None
            if reservation and reservation.spec.repair.spare_hosts_per:
                key = [placement.namespace, placement.name]
                held.add_metric(key, len(reservation.spares))
                missing.add_metric(key, sum(shortfall_of(reservation).spares.values()))
        yield from (held, missing)
