# Ray for the test cluster. rlplacement itself comes from the checkout, which pods mount at /checkout.
ARG BASE=python:3.11-slim
FROM ${BASE}
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin
# KubeRay's probes call wget.
RUN command -v wget || { apt-get update && apt-get install -y --no-install-recommends wget procps; }
COPY uv requirements.txt /opt/
RUN python3 -m venv --without-pip /opt/venv \
 && SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt /opt/uv pip install -q --no-cache --compile-bytecode \
      --python /opt/venv/bin/python -r /opt/requirements.txt \
 && echo /checkout/operator >/opt/venv/lib/python3.11/site-packages/checkout.pth \
 && echo 'PATH=/opt/venv/bin:$PATH' >/etc/profile.d/venv.sh
# With this file in its home, the dashboard does not probe cloud metadata addresses.
RUN echo '{}' >/root/ray_bootstrap_config.yaml
