"""`rlplacement import --image` writes a job that runs."""

import pytest
import yaml

from e2e import install, kube, kuberay
from e2e.cluster import layout
from tests.command_line import run

SCRIPT = """#!/bin/bash
export PYTHONPATH=/nowhere
python3 "$(dirname "$0")/main.py" actor_rollout_ref.rollout.tensor_model_parallel_size=2 \\
  trainer.nnodes=2 trainer.n_gpus_per_node=4 "$@"
"""
# It takes verl's arguments. The cluster ends with the job, so the checks are made inside.
MAIN = """
import os, sys, ray, rlplacement
assert sys.argv[-1] == "note=$(a) 'b'", sys.argv
assert os.path.exists("/opt/rlplacement/activate.sh")
ray.init()
ranks = rlplacement.connect()["train"]
client = ray.remote(lambda: __import__("rlplacement").__file__)
paths = ray.get([client.options(**each.options()).remote() for each in ranks[::4]])
assert paths == ["/opt/rlplacement/rlplacement/__init__.py"] * 2, paths
"""


@pytest.mark.long
def test_an_imported_script_runs_to_its_end(operator, namespace, tmp_path):
    install.give_image_to_workers()
    (tmp_path / "small.sh").write_text(SCRIPT)
    (tmp_path / "main.py").write_text(MAIN)
    flags = "--image", layout.ray_image(), "--kubeconfig", layout.KUBECONFIG, "-n", namespace
    written = run("import", tmp_path / "small.sh", *flags, "note=$(a) 'b'").stdout
    kube.apply(*map(kuberay.adapt, yaml.safe_load_all(written)), namespace=namespace)

    def ended():
        status = kube.get("rayjob", "small", namespace).get("status", {})
        return status if status.get("succeeded") or status.get("failed") or status.get("reason") else None

    status = kube.wait_until(ended, "the job to end", timeout=600)
    assert status.get("jobStatus") == "SUCCEEDED", status
    kube.wait_until(lambda: not kube.items("rayclusters", namespace), "the cluster to be shut down")
