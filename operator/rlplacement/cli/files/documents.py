"""Reads a file or standard input, and parses its YAML or JSON documents into plain data."""

import codecs
import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from rlplacement.api.yaml_reader import Malformed, Trim, YamlReader
from rlplacement.cli.messages import BadInput, note

MIB = 2**20
# The API server takes 3 MiB in one object.
MANIFEST_LIMIT = 4 * MIB
# Real nodes take up to 20 kB each.
NODES_LIMIT = 1024 * MIB

_JSON_START = re.compile(r"\s*[{\[]")
_NOT_SPACE = re.compile(r"\S")


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_text(path: str, limit: int) -> str:
    try:
        if path == "-":
            return _decoded(sys.stdin.buffer, limit)
        _check_size(Path(path).stat().st_size, limit)
        with Path(path).open("rb") as stream:
            return _decoded(stream, limit)
    except (OSError, ValueError) as error:
        raise BadInput(f"{source_name(path)}: {getattr(error, 'strerror', None) or error}") from None


def parse_documents(
    text: str, source: str, *, as_text: bool = False, trim: Trim = lambda mapping: mapping
) -> list[Any]:
    """Empty documents are left out. `trim` sees each mapping as it ends, and may return a smaller one."""
    reader = YamlReader(as_text, trim, lambda warning: note(f"{source}: {warning}"))
    try:
        documents = _json_or_yaml(text, reader) if _JSON_START.match(text) else reader.read(text.encode())
    except Malformed as error:
        raise BadInput(f"{source}: {error}") from None
    return [document for document in documents if document is not None]


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"too large: the limit is {limit // MIB:,} MiB")


def _decoded(stream: BinaryIO, limit: int) -> str:
    content = bytearray(stream.read(MIB))
    # PowerShell's `>` writes UTF-16.
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not wide and b"\0" in content:
        raise ValueError("not a text file; expected YAML or JSON")
    while chunk := stream.read(MIB):
        content += chunk
        _check_size(len(content), limit)
    # Like kubectl, we let a stray byte in a comment pass.
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    # Files that were joined with `cat` each bring their byte-order mark.
    return text.replace("\n\ufeff", "\n")


def _json_or_yaml(text: str, reader: YamlReader) -> list[Any]:
    try:
        return _read_json(text, reader.trim)
    except json.JSONDecodeError as error:
        json_error = Malformed(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}")
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    except ValueError as error:
        raise Malformed(str(error)) from None
    # YAML may start with a brace too: in flow style, or as JSON documents between `---` lines.
    if len(text) > MANIFEST_LIMIT and "\n---" not in text:
        raise json_error
    try:
        return reader.read(text.encode())
    except Malformed as error:
        raise (json_error if "not valid YAML" in str(error) else error) from None


def _read_json(text: str, trim: Trim) -> list[Any]:
    """Reads one or more JSON values, and refuses duplicate keys."""
    duplicates: list[tuple[dict[str, Any], str]] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            duplicates.append((result, Counter(key for key, _ in pairs).most_common(1)[0][0]))
        # After a duplicate nothing more is trimmed, so that the error can give the duplicate's path.
        return result if duplicates else trim(result)

    decoder = json.JSONDecoder(object_pairs_hook=mapping, parse_constant=_refuse_constant)
    documents = []
    position = 0
    while start := _NOT_SPACE.search(text, position):
        document, position = decoder.raw_decode(text, start.start())
        if duplicates:
            # The last duplicate is reported, since an earlier one may be in a value that was replaced.
            holder, key = duplicates[-1]
            path = f"{_path(document, holder)}.{key}".lstrip(".")
            raise ValueError(f"{path[:200]}: duplicate key: it is already set in this object")
        documents.append(document)
    return documents


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number that Kubernetes takes")


def _path(value: object, target: object) -> str | None:
    if value is target:
        return ""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (rest := _path(item, target)) is not None:
                return f"[{key}]{rest}" if isinstance(key, int) else f".{key}{rest}"
    return None
