"""Which spots share a group under the PerReplica layout."""

from rlplacement.planner.footprint import Footprint
from rlplacement.planner.joining import leaders


def replica_groups(footprint: Footprint) -> list[int]:
    """For each spot, the first spot of its group. Replicas that share a GPU share a group."""
    runs = (
        run
        for member in footprint.members.values()
        if member.component.workers * member.width > 1
        for run in member.runs(member.component.workers)
    )
    return leaders(len(footprint.is_gpu), runs)
