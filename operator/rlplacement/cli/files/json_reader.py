"""Reads one or more JSON values, and refuses duplicate keys."""

import json
import re
from collections import Counter
from typing import Any, NoReturn

from rlplacement.api.yaml_reader import Malformed, Trim

_NOT_SPACE = re.compile(r"\S")


class NotJson(Malformed):
    """The text is not JSON, but it may still be YAML."""


def read_json(text: str, trim: Trim) -> list[Any]:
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
    try:
        while start := _NOT_SPACE.search(text, position):
            document, position = decoder.raw_decode(text, start.start())
            if duplicates:
                # The last duplicate is reported, since an earlier one may be in a value that was replaced.
                holder, key = duplicates[-1]
                path = f"{_path(document, holder)}.{key}".lstrip(".")
                raise ValueError(f"{path[:200]}: duplicate key: it is already set in this object")
            documents.append(document)
    except json.JSONDecodeError as error:
        raise NotJson(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise Malformed("it is nested too deeply") from None
    except ValueError as error:
        raise Malformed(str(error)) from None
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
