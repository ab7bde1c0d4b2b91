# NeMo-RL with the rlplacement client. Build it from the root of the clone.
ARG BASE=nvcr.io/nvidia/nemo-rl:v0.7.0
FROM ${BASE}
COPY pyproject.toml README.md LICENSE /tmp/rlplacement/
COPY operator /tmp/rlplacement/operator
# Only the driver's environment needs it; those of the workers stay as they are.
RUN uv pip install --no-cache --python /opt/nemo_rl_venv/bin/python /tmp/rlplacement
