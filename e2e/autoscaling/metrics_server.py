"""An external metrics API, run in a pod: every metric has the value that a file holds."""

import json
import ssl
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

GROUP, VERSION = "external.metrics.k8s.io", "v1beta1"
PORT = 8443
KEY_FOLDER = "/keys"
VALUE_FILE = "/tmp/value"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, root = self.path.partition("?")[0], f"/apis/{GROUP}/{VERSION}"
        if path == root:
            resource = {
                "name": "any",
                "namespaced": True,
                "kind": "ExternalMetricValueList",
                "verbs": ["get"],
            }
            body = {"kind": "APIResourceList", "groupVersion": f"{GROUP}/{VERSION}", "resources": [resource]}
        elif path.startswith(f"{root}/namespaces/"):
            item = {
                "metricName": path.rpartition("/")[2],
                "timestamp": datetime.now(UTC).isoformat(),
                "value": Path(VALUE_FILE).read_text().strip(),
            }
            body = {"apiVersion": f"{GROUP}/{VERSION}", "kind": "ExternalMetricValueList", "items": [item]}
        else:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


if __name__ == "__main__":
    Path(VALUE_FILE).write_text("0")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{KEY_FOLDER}/tls.crt", f"{KEY_FOLDER}/tls.key")
    server = ThreadingHTTPServer(("", PORT), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
