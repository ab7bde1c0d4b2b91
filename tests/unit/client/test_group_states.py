"""The short way to read a group gives what Ray's public call does, from the same reply of the GCS."""

from types import SimpleNamespace

import pytest
import ray
from ray.core.generated.gcs_pb2 import PlacementGroupTableData

from rlplacement.client import ray_state

GROUP_ID, NODE_ID = "1a" * 18, "2b" * 28


@pytest.mark.parametrize("state", [None, *PlacementGroupTableData.PlacementGroupState.keys()])
@pytest.mark.parametrize("is_direct", [True, False])
def test_both_ways_agree(monkeypatch, state, is_direct):
    bundles = [
        {"bundle_id": {"bundle_index": index}, "node_id": node_id, "unit_resources": {"CPU": 1}}
        for index, node_id in ((1, bytes.fromhex(NODE_ID)), (0, b""))
    ]
    reply = state and PlacementGroupTableData(name="g", state=state, bundles=bundles).SerializeToString()
    tables = ray._private.state.state
    accessor = SimpleNamespace(get_placement_group_info=lambda group_id: reply)
    monkeypatch.setattr(tables, "_connect_and_get_accessor", lambda: accessor)
    monkeypatch.setattr(tables, "gcs_options", is_direct)
    # This is the public call, less its check that Ray has been started.
    monkeypatch.setattr(
        ray.util, "placement_group_table", lambda group: tables.placement_group_table(group.id)
    )

    expected = ("REMOVED", ()) if state in (None, "REMOVED") else (state, (None, NODE_ID))
    assert ray_state.group_states([GROUP_ID]) == {GROUP_ID: expected}
