"""From a file or standard input to its documents, as plain data."""

import codecs
import re
import sys
from pathlib import Path
from typing import Any, BinaryIO

from rlplacement.cli.files.json_reader import NotJson, read_json
from rlplacement.cli.files.yaml_reader import Malformed, Trim, YamlReader
from rlplacement.cli.messages import BadInput, note

MIB = 2**20
# The API server takes 3 MiB in one object.
MANIFEST_LIMIT = 4 * MIB
# Real nodes take up to 20 kB each.
NODES_LIMIT = 1024 * MIB

_JSON_START = re.compile(rb"\s*[{\[]")


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_bytes(path: str, limit: int) -> bytes:
    too_large = BadInput(f"{source_name(path)}: too large: the limit is {limit // MIB:,} MiB")
    try:
        if path == "-":
            content = _read_up_to(sys.stdin.buffer, limit)
        elif Path(path).stat().st_size > limit:
            raise too_large
        else:
            with Path(path).open("rb") as stream:
                content = _read_up_to(stream, limit)
    except (OSError, ValueError) as error:
        raise BadInput(f"{source_name(path)}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > limit:
        raise too_large
    return content


def parse_documents(
    content: bytes, source: str, *, as_text: bool = False, trim: Trim = lambda mapping: mapping
) -> list[Any]:
    """Empty documents are left out. `trim` sees each mapping as it ends, and may return a smaller one."""
    content = _as_utf8(content)
    if b"\0" in content[:4096] or content.startswith(b"\x1f"):
        raise BadInput(f"{source}: not a text file; expected YAML or JSON")
    reader = YamlReader(as_text, trim, lambda text: note(f"{source}: {text}"))
    try:
        documents = _json_or_yaml(content, reader) if _JSON_START.match(content) else reader.read(content)
    except Malformed as error:
        raise BadInput(f"{source}: {error}") from None
    return [document for document in documents if document is not None]


def _read_up_to(stream: BinaryIO, limit: int) -> bytes:
    chunks: list[bytes] = []
    while len(chunks) * MIB <= limit and (chunk := stream.read(MIB)):
        chunks.append(chunk)
    return b"".join(chunks)


def _as_utf8(content: bytes) -> bytes:
    if content.isascii():
        return content
    # PowerShell's `>` writes UTF-16. Like kubectl, we let a stray byte in a comment pass.
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    # Files that were joined with `cat` each bring their byte-order mark.
    return text.replace("\n\ufeff", "\n").encode()


def _json_or_yaml(content: bytes, reader: YamlReader) -> list[Any]:
    try:
        return read_json(content.decode(), reader.trim)
    except NotJson as error:
        json_error = error
    # YAML may start with a brace too: in flow style, or as JSON documents between `---` lines.
    if len(content) > MANIFEST_LIMIT and b"\n---" not in content:
        raise json_error
    try:
        return reader.read(content)
    except Malformed as error:
        raise (json_error if "not valid YAML" in str(error) else error) from None
