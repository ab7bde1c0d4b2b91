"""A TLS context whose certificate can change under a listening server."""

import asyncio
import logging
import os
import ssl
from pathlib import Path

from cryptography import x509

from rlplacement.webhook import metrics

log = logging.getLogger(__name__)


class ServingCertificate:
    def __init__(self) -> None:
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # This is called at each handshake, whether or not the client names a server.
        self.context.sni_callback = self._use_current_context
        # True once the API server can trust our certificate. It stays true if the API server goes down.
        self.ready = False
        self._pem = b""
        self._current = self.context

    def use(self, certificate: bytes, key: bytes) -> None:
        """Raises ValueError or ssl.SSLError, and keeps the old pair, if these are not a pair."""
        pem = certificate + b"\n" + key
        if pem == self._pem:
            return
        expiry = x509.load_pem_x509_certificate(certificate).not_valid_after_utc
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # `ssl` reads only files. This one is in memory, so the key never reaches a disk.
        with os.fdopen(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(pem)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        self._pem, self._current = pem, context
        metrics.CERTIFICATE_EXPIRY.set(expiry.timestamp())
        log.info("serving a new certificate", extra={"expires": expiry.isoformat()})

    def _use_current_context(self, connection: ssl.SSLObject, _name: str | None, _context: object) -> None:
        connection.context = self._current


async def follow_files(directory: Path, serving: ServingCertificate, period: float = 5) -> None:
    """Serves the pair that another program, such as cert-manager, keeps in a mounted Secret."""
    while True:
        try:
            serving.use((directory / "tls.crt").read_bytes(), (directory / "tls.key").read_bytes())
            serving.ready = True
        except (OSError, ValueError) as error:
            metrics.ERRORS.labels("certificate").inc()
            log.warning("cannot load the certificate", extra={"path": str(directory), "error": str(error)})
        await asyncio.sleep(period)
