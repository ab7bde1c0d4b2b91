# The operator's image: webhook and controller. Any base with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.11-slim
FROM ${BASE}

LABEL org.opencontainers.image.title="rlplacement" \
      org.opencontainers.image.description="Topology-aware placement of reinforcement learning jobs on KubeRay" \
      org.opencontainers.image.licenses="Apache-2.0"
ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1

# Dependencies first, so that an edit of the source rebuilds only the last layers.
COPY requirements/operator.txt /opt/requirements.txt
RUN python3 -m venv /opt/venv \
 && pip install --quiet --no-cache-dir --require-hashes --requirement /opt/requirements.txt \
 && pip uninstall --quiet --yes pip setuptools

COPY operator /app
# The root file system is read-only at run time, so bytecode is written now.
RUN python -m compileall -q /app

USER 65532:65532
CMD ["python", "-m", "rlplacement.controller"]
