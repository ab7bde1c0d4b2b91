"""Brings the client into a pod whose image lacks it.

An init container of the operator's image runs `python -m rlplacement.client_copy FOLDER`, and the Ray
container sources `FOLDER/activate.sh` before it starts Ray. Users store manifests that name both.

Only this package is copied. It is pure Python, so it suits any image's interpreter. The libraries that a job
needs are the image's own, since `ray[default]` depends on each of them.

`in-ray-job.sh` and `submit` let a launch script that starts Ray and submits a job to it run unedited there.
"""

ACTIVATE = "activate.sh"
IN_RAY_JOB = "in-ray-job.sh"
