"""Finds the Kubernetes objects in a file, including the items of a List."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlplacement.api.errors import InvalidSpec
from rlplacement.api.parsing import described
from rlplacement.cli.files.documents import MANIFEST_LIMIT, parse_documents, read_text, source_name
from rlplacement.cli.files.schemas import SCHEMAS, prune
from rlplacement.cli.messages import BadInput

_MAX_LIST_DEPTH = 8


class Found(NamedTuple):
    """A Kubernetes object, with its place in a file for error messages."""

    kind: str
    data: dict[str, Any]
    # The file, with the document's number if there are several.
    source: str
    # The object's path in its document, such as `items[3].`. It is empty at the top.
    prefix: str

    @property
    def metadata(self) -> dict[str, Any]:
        metadata = self.data.get("metadata")
        return metadata if isinstance(metadata, dict) else {}

    def mistake(self, path: str, problem: str) -> BadInput:
        return BadInput(f"{self.source}: {self.prefix}{path}: {problem}")

    def checked(self) -> dict[str, Any]:
        """Returns the fields in the schema of its kind. Raises BadInput if one is invalid."""
        try:
            fields: dict[str, Any] = prune(self.data, SCHEMAS[self.kind])
        except InvalidSpec as error:
            raise self.mistake(error.path.lstrip("."), error.problem) from None
        return fields


def read_manifests(paths: Iterable[str]) -> list[Found]:
    found: list[Found] = []
    for given in paths:
        before = len(found)
        for path in _files(given):
            documents = parse_documents(read_text(path, MANIFEST_LIMIT), source_name(path))
            found += objects_in(documents, source_name(path))
        # A command that failed leaves an empty file, and a plan without its objects is for another job.
        if len(found) == before:
            raise BadInput(f"{source_name(given)}: is empty; expected Kubernetes objects in YAML or JSON")
    return found


def objects_in(documents: list[Any], source: str, default_kind: str = "") -> Iterator[Found]:
    for number, document in enumerate(documents, 1):
        place = f"{source}, document {number}" if len(documents) > 1 else source
        yield from _flatten_lists(document, place, "", default_kind, 0)


def _files(path: str) -> list[str]:
    try:
        entries = sorted(Path(path).iterdir()) if path not in ("-", "") else None
    except (OSError, ValueError):
        entries = None
    if entries is None:
        return [path]
    return [str(file) for file in entries if file.suffix in (".yaml", ".yml", ".json")]


def _flatten_lists(value: object, source: str, path: str, default_kind: str, depth: int) -> Iterator[Found]:
    if isinstance(value, list) and depth < _MAX_LIST_DEPTH:
        for index, item in enumerate(value):
            yield from _flatten_lists(item, source, f"{path}[{index}]", default_kind, depth + 1)
        return
    if not isinstance(value, dict):
        place = f"{source}: {path}" if path else source
        raise BadInput(f"{place}: expected a Kubernetes object in YAML or JSON, not {described(value)}")
    kind = str(value.get("kind") or "")
    prefix = f"{path}." if path else ""
    if "items" in value and (kind.endswith("List") or not kind):
        # The API server's own lists, such as a NodeList, leave the kind off their items.
        item_kind = kind.removesuffix("List") or default_kind
        yield from _flatten_lists(value["items"] or [], source, f"{prefix}items", item_kind, depth + 1)
    else:
        yield Found(kind or default_kind, value, source, prefix)
