# NeMo-RL with the rlplacement client. Build it from the root of the clone.
ARG BASE=nvcr.io/nvidia/nemo-rl:v0.7.0
FROM ${BASE}
COPY pyproject.toml README.md LICENSE /tmp/rlplacement/
COPY operator /tmp/rlplacement/operator
# Only the driver's environment needs it; those of the workers stay as they are.
RUN uv pip install --no-cache --python /opt/nemo_rl_venv/bin/python /tmp/rlplacement
# The one change to NeMo-RL: after `init_ray()`, use the placement that RLPLACEMENT names.
RUN sed -i 's/^    init_ray()$/&\n    from rlplacement.frameworks import nemo_rl\n    nemo_rl.install(config, os.environ["RLPLACEMENT"])/' examples/run_grpo.py \
 && grep -q rlplacement examples/run_grpo.py
