# RLlib with the rlplacement client. Build it from the root of the clone.
FROM rayproject/ray:2.61.0
COPY --chown=ray pyproject.toml README.md LICENSE /tmp/rlplacement/
COPY --chown=ray operator /tmp/rlplacement/operator
RUN pip install --no-cache-dir /tmp/rlplacement "ray[rllib]==2.61.0" torch
