"""Tells the controller how the launcher's job is doing.

The controller reaches Ray only over the dashboard's HTTP API, which cannot read arbitrary keys of Ray's
key-value store. It does serve the record of a job from there. So the report is stored as the record of a job
that has already ended, which Ray neither runs nor monitors, and which any node can write.
"""

import json
import time

from ray.experimental import internal_kv

from rlplacement.api.progress import METADATA_KEY, Progress, report_id

# Ray's `JobInfoStorageClient` keeps its records here.
_JOB_NAMESPACE = b"job"
_JOB_KEY_PREFIX = "_ray_internal_job_info_"


def publish_progress(placement_name: str, progress: Progress) -> None:
    """Replaces the last report, with one write to Ray's GCS. The process must be connected to Ray."""
    record = {
        "status": "SUCCEEDED",
        "entrypoint": "rlplacement run",
        "message": f"This is not a job. It tells the operator how placement {placement_name} is doing.",
        "start_time": int(progress.launched_at * 1000),
        "end_time": int(time.time() * 1000),
        "metadata": {METADATA_KEY: progress.model_dump_json()},
    }
    key = _JOB_KEY_PREFIX + report_id(placement_name)
    internal_kv._internal_kv_put(key, json.dumps(record), overwrite=True, namespace=_JOB_NAMESPACE)
