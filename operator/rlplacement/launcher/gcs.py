"""The calls to Ray's GCS for which Ray has no public function."""

from collections.abc import Iterable
from typing import Any

import grpc
import ray
from ray.core.generated import common_pb2, gcs_service_pb2, gcs_service_pb2_grpc

from rlplacement.client import ray_state
from rlplacement.client.errors import PlacementError
from rlplacement.reservation.script import GROUP_PREFIX

try:
    from ray._private.grpc_utils import init_grpc_channel
except ImportError:
    from ray._private.utils import init_grpc_channel

# The command's Ray jobs have the token of its start under this key of their metadata.
JOB_METADATA_KEY = "rlplacement.io/run"

# Ray's own clients wait this long for a GCS that restarts.
_TIMEOUT_SECONDS = 60


class Gcs:
    def __init__(self) -> None:
        self._client = ray._private.worker.global_worker.gcs_client
        self._channel = init_grpc_channel(self._client.address, [("grpc.max_receive_message_length", -1)])

    def job_ids(self, token: str) -> list[bytes]:
        jobs = self._call(
            "JobInfo", "GetAllJobInfo", skip_submission_job_info_field=True, skip_is_running_tasks_field=True
        )
        return [
            job.job_id for job in jobs.job_info_list if job.config.metadata.get(JOB_METADATA_KEY) == token
        ]

    def actors(self, job_ids: Iterable[bytes]) -> list[Any]:
        """Returns the `ActorTableData` of the jobs' actors, dead ones included."""
        replies = (
            self._call("ActorInfo", "GetAllActorInfo", show_dead_jobs=True, filters={"job_id": job_id})
            for job_id in job_ids
        )
        return [actor for reply in replies for actor in reply.actor_table_data]

    def nodes_with_actors(self) -> set[str]:
        """The ids of the nodes on which an actor of any job is alive."""
        actors = self._call("ActorInfo", "GetAllActorInfo", filters={"state": "ALIVE"}).actor_table_data
        return {actor.node_id.hex() for actor in actors}

    def kill_actor(self, actor_id: bytes) -> None:
        self._call("ActorInfo", "KillActorViaGcs", actor_id=actor_id, force_kill=True, no_restart=True)

    def remove_detached_groups(self, job_ids: list[bytes]) -> None:
        """Ray removes a job's other groups. A placement that the job has reserved or repaired stays."""
        for group in self._call("PlacementGroupInfo", "GetAllPlacementGroup").placement_group_table_data:
            is_the_jobs = group.creator_job_id in job_ids and not group.name.startswith(GROUP_PREFIX)
            if is_the_jobs and group.is_detached and group.state != group.REMOVED:
                ray.util.remove_placement_group(ray_state.group_handle(group.placement_group_id.hex()))

    def declare_dead(self, node_id: str, why: str) -> None:
        """Does now what Ray's health checks would do within a minute. If the raylet comes back, it exits."""
        death = common_pb2.NodeDeathInfo(reason="UNEXPECTED_TERMINATION", reason_message=why)
        self._call("NodeInfo", "UnregisterNode", node_id=bytes.fromhex(node_id), node_death_info=death)

    def _call(self, service: str, method: str, **fields: Any) -> Any:
        stub = getattr(gcs_service_pb2_grpc, f"{service}GcsServiceStub")(self._channel)
        request = getattr(gcs_service_pb2, f"{method}Request")(**fields)
        metadata = [("ray_cluster_id", self._client.cluster_id.hex())]
        try:
            return getattr(stub, method)(request, _TIMEOUT_SECONDS, metadata, wait_for_ready=True)
        except grpc.RpcError as error:
            raise PlacementError(f"Ray's head did not answer {method}: {error.details()}") from None
