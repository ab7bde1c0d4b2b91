"""JSON as compressed text, for values that travel in a Kubernetes object or on a command line."""

import base64
import json
import zlib
from typing import Any

from rlplacement.api.errors import UnreadableFormat

_MAX_UNPACKED = 256 * 2**20


def pack(value: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()


def unpack(text: str | bytes, most_bytes: int | None = None) -> Any:
    try:
        inflater = zlib.decompressobj()
        data = inflater.decompress(base64.b64decode(text, validate=True), most_bytes or _MAX_UNPACKED)
        if not inflater.eof:
            raise ValueError("it is cut short or too large")
        return json.loads(data)
    except (ValueError, zlib.error, RecursionError) as error:
        raise UnreadableFormat(f"a packed value cannot be read: {error}") from None
